//! Conversations that take many records.

use serde_json::{Value, json};

use super::{Reading, read, transcripts};
use crate::prompts::Selection;

/// A line of Claude Code's. Its parent is none if it is 0.
fn line(uuid: u32, parent: u32, message: &Value) -> Value {
    let parent = (parent > 0).then(|| parent.to_string());
    json!({"parentUuid": parent, "uuid": uuid.to_string(), "type": message["role"], "message": message})
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn answer(text: &str) -> Value {
    json!({"role": "assistant", "content": [{"type": "text", "text": text}]})
}

fn call(id: &str, input: &Value) -> Value {
    json!({"id": "turn", "role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "Read", "input": input}]})
}

fn result(id: &str, content: &Value) -> Value {
    json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": content}]})
}

#[test]
fn claude_codes_parallel_calls_are_one_turn_and_their_tool_is_declared() {
    let reading = read(&[
        json!({"type": "queue-operation", "sessionId": "s", "content": "Q"}),
        line(1, 0, &user("Q")),
        line(2, 1, &call("a", &json!({"path": "a"}))),
        line(3, 2, &call("b", &json!({"path": "b", "limit": 9}))),
        line(4, 3, &result("b", &json!("2"))),
        line(5, 2, &result("a", &json!("1"))),
        line(6, 5, &answer("X")),
        line(7, 6, &user("<command-name>/exit</command-name>")),
    ]);
    let expected = r#"U: Q | A: Read{"path": "a"} Read{"path": "b", "limit": 9} | T: 1 | T: 2 | A: X"#;
    assert_eq!(reading.transcripts(), [expected]);
    assert_eq!(reading.bad_rows, [""; 0]);
    let schema = json!({"type": "object", "required": ["path"], "properties": {
        "path": {"type": "string"}, "limit": {"type": "number"}}});
    assert_eq!(reading.parameters(0), &schema);
}

#[test]
fn claude_codes_own_system_text_tools_and_reminders_are_used_where_it_logs_them() {
    let schema = json!({"type": "object", "properties": {}});
    let shape = json!({"system": [{"type": "text", "text": "S"}], "tools": [{"name": "Bash", "input_schema": schema}]});
    let reminder = "<system-reminder>\nIt is May.\n</system-reminder>";
    let mut answered = line(3, 2, &answer("X"));
    answered["requestRef"] = "r".into();
    let reading = read(&[
        line(1, 0, &user("Q")),
        json!({"type": "attachment", "uuid": "2", "parentUuid": "1", "renderedRole": "system", "rendered": [{"content": reminder}]}),
        json!({"type": "api-request-shape", "shapeHash": "h", "shape": shape}),
        json!({"type": "api-request-blob", "message": user("Q")}),
        json!({"type": "api-request", "id": "r", "shapeHash": "h"}),
        answered,
    ]);
    assert_eq!(reading.transcripts(), [format!("S: S | U: Q\n\n{reminder} | A: X")]);
    assert_eq!(reading.parameters(0), &schema);
}

#[test]
fn each_root_of_a_claude_code_log_gives_its_last_branch() {
    let mut error = answer("API Error");
    error["model"] = "<synthetic>".into();
    let reading = read(&[
        line(1, 0, &user("Q")),
        line(2, 1, &answer("X")),
        line(3, 2, &user("Mistyped")),
        line(4, 0, &user("A subagent's task")),
        line(5, 2, &user("R")),
        line(6, 5, &error),
        json!({"type": "system", "subtype": "compact_boundary", "uuid": "7", "parentUuid": null}),
        line(8, 7, &user("A summary")),
        line(9, 8, &answer("Y")),
    ]);
    assert_eq!(reading.transcripts(), ["U: A subagent's task", "U: Q | A: X | U: R", "U: A summary | A: Y"]);
    assert_eq!(reading.bad_rows.len(), 1);
    assert!(reading.bad_rows[0].contains("a.jsonl:3: the user went back"));
}

#[test]
fn a_session_survives_half_an_emoji_and_ends_at_a_screenshot() {
    let image = json!([{"type": "image", "source": {"type": "url", "url": "a.png"}}]);
    let lines =
        [line(1, 0, &user("Q HALF")), line(2, 1, &call("a", &json!({}))), line(3, 2, &result("a", &image))];
    let text = lines.map(|line| line.to_string()).join("\n").replace("HALF", "\\ud83d");
    let reading = Reading::of_text("a.jsonl", &text, &Selection::default()).unwrap();
    assert_eq!(reading.transcripts(), ["U: Q \u{fffd} | A: Read{}"]);
    assert!(reading.recordings[0].notes[0].contains("ends early"));
}

#[test]
fn codex_starts_again_after_compacting_and_forgets_what_was_rolled_back() {
    let item = |payload: Value| json!({"type": "response_item", "payload": payload});
    let reading = read(&[
        json!({"type": "session_meta", "payload": {"base_instructions": {"text": "S"}}}),
        item(user("Q")),
        item(json!({"type": "custom_tool_call", "call_id": "1", "name": "apply_patch", "input": "+x"})),
        item(json!({"type": "custom_tool_call_output", "call_id": "1", "output": "Done"})),
        item(answer("X")),
        item(user("Mistyped")),
        item(answer("Y")),
        json!({"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}),
        json!({"type": "compacted", "payload": {"replacement_history": [user("A summary")]}}),
        json!({"type": "world_state", "payload": {}}),
        item(user("R")),
        item(user("<turn_aborted>")),
    ]);
    let first = r#"S: S | U: Q | A: apply_patch{"input": "+x"} | T: Done | A: X"#;
    assert_eq!(reading.transcripts(), [first, "S: S | U: A summary\n\nR"]);
    assert_eq!(reading.parameters(0)["required"], json!(["input"]));
}

#[test]
fn a_sessions_requests_are_one_conversation() {
    let request = |messages: &[Value]| json!({"request": {"model": "m", "messages": messages}});
    let reading = read(&[
        request(&[user("Q")]),
        request(&[user("Other")]),
        request(&[user("Q"), answer("X"), user("R")]),
        json!({"input": [{"type": "message", "role": "user", "content": "Q"}], "previous_response_id": "1"}),
    ]);
    assert_eq!(reading.transcripts(), ["U: Other", "U: Q | A: X | U: R"]);
    assert_eq!(reading.repeated, 1);
    assert!(reading.bad_rows[0].contains("previous_response_id"));
}

#[test]
fn a_tree_gives_a_conversation_for_each_last_question_in_any_order() {
    let message = |id: u32, parent: Option<u32>, role: &str, text: &str| json!({"message_id": id, "parent_id": parent, "role": role, "text": text});
    let reading = read(&[
        message(4, Some(2), "prompter", "R"),
        message(1, None, "prompter", "Q"),
        message(2, Some(1), "assistant", "X"),
        message(3, Some(1), "assistant", "Y"),
        message(5, Some(3), "prompter", "S"),
        message(6, Some(5), "assistant", "Z"),
        message(7, Some(7), "prompter", "Its own parent"),
    ]);
    assert_eq!(reading.transcripts(), ["U: Q | A: X | U: R", "U: Q | A: Y | U: S"]);
    assert!(reading.bad_rows[0].contains("a.jsonl:7: the message that it follows is missing"));

    let follow_up = json!({"role": "prompter", "text": "R", "replies": []});
    let root = json!({"role": "prompter", "text": "Q", "replies": [{"role": "assistant", "text": "X", "replies": [follow_up]}]});
    assert_eq!(transcripts(&[json!({"message_tree_id": "1", "prompt": root})]), ["U: Q | A: X | U: R"]);
}

#[test]
fn rows_with_one_conversation_id_are_one_conversation() {
    let table = "Conversation ID,Role,Content\n1,user,Q\n2,user,Other\n1,assistant,X\n1,user,R\n";
    let reading = Reading::of_text("a.csv", table, &Selection::default()).unwrap();
    assert_eq!(reading.transcripts(), ["U: Other", "U: Q | A: X | U: R"]);
}
