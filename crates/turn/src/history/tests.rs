use serde_json::{Value, json};
use truetoken_codec::ToolCall;

use super::*;

fn needs(model: &str) -> Needs {
    Needs {
        family: Family::of_model_name(model),
        mode: Mode::Tokens,
        form: HistoryForm::Chat,
        user_message: Some(false),
        result_for_each_call: false,
        text_only_results: false,
        tools_at_the_top: false,
    }
}

fn said(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

fn calls(ids: &[&str], arguments: &str) -> Value {
    let function = json!({"name": "glob", "arguments": arguments});
    let calls: Vec<_> = ids.iter().map(|id| json!({"id": id, "function": function})).collect();
    json!({"role": "assistant", "tool_calls": calls})
}

fn result(id: &str, text: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": text})
}

fn conversation(messages: &[Value]) -> Conversation {
    let messages = messages.iter().map(|json| Message::from_json(json.as_object().unwrap().clone()).unwrap());
    Conversation { messages: messages.collect(), ..Conversation::default() }
}

/// Each repaired message on a line, and the kinds of repair.
fn repaired(messages: &[Value], needs: &Needs) -> (Vec<String>, Vec<FaultKind>) {
    let mut conversation = conversation(messages);
    let mut repairs = Faults::default();
    repair(&mut conversation, needs, None, &mut repairs).unwrap();
    (conversation.messages.iter().map(as_line).collect(), repairs.iter().map(|fault| fault.kind).collect())
}

fn as_line(message: &Message) -> String {
    let mut words = vec![format!("{:?}:", message.role)];
    words.extend(message.tool_calls.iter().map(|call| format!("{}{}", call.id, call.arguments)));
    words.extend(message.tool_call_id.clone());
    words.extend(Some(message.text().replace('\n', " ")).filter(|text| !text.is_empty()));
    words.join(" ")
}

#[test]
fn a_result_whose_call_is_gone_is_told_by_the_user() {
    let history = [said("user", "Go."), result("a", "a.rs"), said("user", "And?")];
    let (lines, repairs) = repaired(&history, &needs("gpt-oss-120b"));
    assert_eq!(lines, ["User: Go.", "User: The result of an earlier call: a.rs", "User: And?"]);
    assert_eq!(repairs, [FaultKind::RequestRejected]);
}

#[test]
fn a_user_is_added_only_for_a_template_that_needs_one() {
    let history = [said("system", "Be brief."), calls(&["a"], "{}"), result("a", "a.rs")];
    let (lines, repairs) = repaired(&history, &needs("GLM-5"));
    assert_eq!(lines, ["System: Be brief.", "Assistant: a{}", "Tool: a a.rs"]);
    assert_eq!(repairs, []);

    let (lines, _) = repaired(&history, &Needs { user_message: Some(true), ..needs("GLM-5") });
    assert_eq!(
        lines[..3],
        ["System: Be brief.", "User: (Earlier messages are not shown.)", "Assistant: a{}"]
    );
}

#[test]
fn cut_arguments_are_wrapped_for_a_server_that_would_parse_them() {
    let history = [said("user", "Go."), calls(&["a"], r#"{"path": "a"#), result("a", "Interrupted.")];
    let (lines, _) = repaired(&history, &Needs { mode: Mode::Chat, ..needs("GLM-5") });
    assert_eq!(lines[1], r#"Assistant: a{"arguments":"{\"path\": \"a"}"#);
}

#[test]
fn a_host_gets_a_result_for_every_call_straight_after_it() {
    let history = [said("user", "Go."), calls(&["a", "b"], "{}"), said("user", "Stop!"), result("b", "b.rs")];
    let (lines, _) = repaired(&history, &Needs { result_for_each_call: true, ..needs("GLM-5") });
    let interrupted = "Tool: a The call was interrupted, and has no result.";
    assert_eq!(lines[2..], [interrupted, "Tool: b b.rs", "User: Stop!"]);
}

#[test]
fn a_turn_that_a_client_split_by_call_is_joined_again() {
    let history =
        [said("user", "Go."), calls(&["a"], "{}"), calls(&["b"], "{}"), result("a", "1"), result("b", "2")];
    let (lines, _) = repaired(&history, &needs("GLM-5"));
    assert_eq!(lines[1..], ["Assistant: a{} b{}", "Tool: a 1", "Tool: b 2"]);
}

#[test]
fn renaming_our_own_ids_is_no_repair() {
    for (id, expected) in [(crate::fresh_id("call_"), vec![]), ("toolu_01".into(), vec![FaultKind::ToolId])] {
        let history = [said("user", "Go."), calls(&[&id], "{}"), result(&id, "a.rs")];
        let (lines, repairs) = repaired(&history, &needs("Kimi-K2.5"));
        assert_eq!(lines[1..], ["Assistant: functions.glob:0{}", "Tool: functions.glob:0 a.rs"]);
        assert_eq!(repairs, expected);
    }
}

#[test]
fn tools_in_messages_move_to_the_top_for_a_template_that_would_overlook_them() {
    let declaration =
        json!({"role": "system", "tools": [{"type": "function", "function": {"name": "glob"}}]});
    let mut conversation = conversation(&[said("user", "Go."), declaration]);
    let needs = Needs { tools_at_the_top: true, ..needs("Kimi-K2.5") };
    repair(&mut conversation, &needs, None, &mut Faults::default()).unwrap();
    assert_eq!(conversation.tools[0].name(), "glob");
    assert_eq!(conversation.messages.len(), 1);
}

/// Every history of up to five messages, for a template and for a host.
#[test]
fn no_repair_loses_text_or_leaves_a_result_without_its_call() {
    const KINDS: usize = 6;
    let strictest = Needs {
        mode: Mode::Chat,
        form: HistoryForm::Blocks,
        user_message: None,
        result_for_each_call: true,
        ..needs("Qwen3.5-27B")
    };
    for needs in [needs("Kimi-K2.5"), strictest] {
        for code in 0..KINDS.pow(5) {
            let history: Vec<_> =
                (0..5).map(|place| sample(code / KINDS.pow(place) % KINDS, place)).collect();
            let mut conversation = conversation(&history);
            repair(&mut conversation, &needs, None, &mut Faults::default()).unwrap();

            let lines: Vec<_> = conversation.messages.iter().map(as_line).collect();
            for place in 0..5 {
                assert!(lines.concat().contains(&format!("text {place}")), "{history:?} became {lines:?}");
            }
            let mut open_calls = &Vec::new();
            for message in &conversation.messages {
                match &message.tool_call_id {
                    Some(id) => assert!(open_calls.iter().any(|call: &ToolCall| call.id == *id), "{lines:?}"),
                    None => open_calls = &message.tool_calls,
                }
            }
        }
    }
}

fn sample(kind: usize, place: u32) -> Value {
    let text = format!("text {place}");
    match kind {
        0 => said("system", &text),
        1 => said("user", &text),
        2 => said("assistant", &text),
        3 => calls(&["a"], &json!({"pattern": text}).to_string()),
        4 => result("a", &text),
        _ => result("gone", &text),
    }
}
