//! What only an API's maker can serve: hosted tools, their items, and parts other than text.

use serde_json::{Value, json};
use truetoken_testkit::Server;

use super::{MESSAGES, PDF, QUESTION, RESPONSES, glob_schema, json_of, post, sent, tool_names, user};
use crate::serve::rig::{CHAT_ROUTE, Mode, Rig};
use crate::serve::script::{GREETING, writes};

/// The parts other than text that the upstream is sent.
fn media_sent(rig: &Rig, route: &str, body: &Value) -> Value {
    let request = sent(rig, route, body);
    let parts = request.messages().iter().filter_map(|message| message["content"].as_array()).flatten();
    parts.filter(|part| part["type"] != "text").cloned().collect()
}

#[test]
fn hosted_tools_are_left_out_and_counted() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let mut served = 0.0;
    for kind in ["image_generation", "code_interpreter", "mcp", "local_shell", "bash_20250124", "next_years"]
    {
        let hosted = json!({"type": kind, "name": "hosted"});
        for (route, own) in [
            (CHAT_ROUTE, json!({"type": "function", "function": {"name": "glob"}})),
            (MESSAGES, json!({"name": "glob", "input_schema": glob_schema()})),
            (RESPONSES, json!({"type": "function", "name": "glob"})),
        ] {
            let history = if route == RESPONSES { "input" } else { "messages" };
            let both = json!({history: [user(QUESTION)], "tools": [hosted, own]});
            assert_eq!(tool_names(&sent(&rig, route, &both)), ["glob"]);
            let alone = json!({history: [user(QUESTION)], "tools": [hosted]});
            assert!(tool_names(&sent(&rig, route, &alone)).is_empty());
            served += 2.0;
        }
    }
    assert_eq!(rig.repairs("request-rejected"), served);
}

#[test]
fn a_choice_of_a_hosted_tool_is_refused() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let tools = json!([{"type": "code_interpreter", "name": "code"}]);
    for (route, choice) in [
        (CHAT_ROUTE, json!({"type": "code_interpreter"})),
        (MESSAGES, json!({"type": "tool", "name": "code"})),
        (RESPONSES, json!({"type": "code_interpreter"})),
        (RESPONSES, json!("required")),
    ] {
        let body = json!({"messages": [user("Hi")], "input": "Hi", "tools": tools, "tool_choice": choice});
        let error = json_of(&post(&rig, route, &body, writes(GREETING)), 400);
        assert!(error["error"]["message"].as_str().unwrap().starts_with("`tool_choice"));
    }
}

#[test]
fn items_without_text_leave_the_prompt_alone() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let answer = json!({"role": "assistant", "content": "None."});
    let plain = sent(&rig, RESPONSES, &json!({"input": [user(QUESTION), answer, user("Sure?")]})).prompt;
    assert_eq!(rig.repairs("request-rejected"), 0.0);
    for item in [
        json!({"type": "web_search_call", "action": {"type": "search", "query": "files"}}),
        json!({"type": "image_generation_call", "status": "completed", "result": "AAAA"}),
        json!({"type": "item_reference", "id": "rs_1"}),
        json!({"type": "next_years", "content": 7}),
    ] {
        let body = json!({"input": [user(QUESTION), item, answer, user("Sure?")]});
        assert_eq!(sent(&rig, RESPONSES, &body).prompt, plain);
    }
    let blocks = json!([
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "next_years"},
        {"type": "text", "text": "None."},
    ]);
    let messages = json!([user(QUESTION), {"role": "assistant", "content": blocks}, user("Sure?")]);
    assert_eq!(
        sent(&rig, MESSAGES, &json!({"messages": messages, "mcp_servers": [{"name": "a"}]})).prompt,
        plain
    );
    assert_eq!(rig.repairs("request-rejected"), 5.0);
}

#[test]
fn the_text_of_hosted_items_reaches_the_model() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let report = json!([{"type": "input_text", "text": "Tests pass."}, {"type": "encrypted_content", "encrypted_content": "SEALED"}]);
    let input = json!([
        {"type": "compaction", "encrypted_content": "SEALED"},
        user(QUESTION),
        {"type": "local_shell_call", "call_id": "1", "action": {"type": "exec", "command": ["ls"]}},
        {"type": "function_call_output", "call_id": "1", "output": "a.rs"},
        {"type": "mcp_call", "id": "mcp_1", "name": "lookup", "arguments": "{}", "output": "b.rs"},
        {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": report},
        {"type": "next_years", "content": [{"type": "input_text", "text": "Hurry."}]},
    ]);
    let prompt = sent(&rig, RESPONSES, &json!({"input": input})).prompt;
    for text in ["compacted", r#"["ls"]"#, "a.rs", "b.rs", "from /root/a", "Tests pass.", "Hurry."] {
        assert!(prompt.contains(text), "{text} in {prompt}");
    }
    assert!(!prompt.contains("SEALED"));

    let summary =
        json!({"role": "assistant", "content": [{"type": "compaction", "content": "We found a.rs."}]});
    let prompt = sent(&rig, MESSAGES, &json!({"messages": [summary, user(QUESTION)]})).prompt;
    assert!(prompt.contains("We found a.rs."));
}

#[test]
fn the_last_configuration_update_sets_the_effort() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let mut body = json!({"reasoning": {"effort": "none"}, "input": [
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        user(QUESTION),
    ]});
    let request = sent(&rig, RESPONSES, &body);
    assert!(request.thinks());
    assert_eq!(request.body["chat_template_kwargs"]["reasoning_effort"], "low");

    body["reasoning"]["effort"] = "high".into();
    body["input"][1]["reasoning"]["effort"] = "none".into();
    assert!(!sent(&rig, RESPONSES, &body).thinks());
}

#[test]
fn files_and_audio_reach_a_host_in_the_chat_apis_form() {
    let rig = Rig::new(Mode::Chat, Server::OpenRouter, &[]);
    let pdf = json!({"type": "file", "file": {"filename": "document.pdf", "file_data": PDF}});
    let uploaded = json!({"type": "file", "file": {"file_id": "file_1"}});
    let audio = json!({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}});
    let unknown = json!({"type": "hologram", "url": "a"});

    let document = json!({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}});
    let blocks =
        json!([document, {"type": "image", "source": {"type": "file", "file_id": "file_1"}}, unknown]);
    assert_eq!(
        media_sent(&rig, MESSAGES, &json!({"messages": [user(blocks)]})),
        json!([pdf, uploaded, unknown])
    );

    let history = json!([
        user(QUESTION),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
        user([json!({"type": "tool_result", "tool_use_id": "1", "content": [document]})]),
    ]);
    assert_eq!(media_sent(&rig, MESSAGES, &json!({"messages": history})), json!([pdf]));

    let parts = json!([
        {"type": "input_file", "filename": "document.pdf", "file_data": PDF},
        {"type": "input_file", "file_id": "file_1"},
        {"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AAAA"},
        audio,
        unknown,
    ]);
    let expected = json!([pdf, uploaded, audio, audio, unknown]);
    assert_eq!(media_sent(&rig, RESPONSES, &json!({"input": [user(parts)]})), expected);
}
