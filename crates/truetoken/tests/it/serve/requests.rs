//! Bad input is refused by name, before the upstream hears of it.

use serde_json::{Value, json};
use truetoken_testkit::Server;

use super::rig::{CHAT_ROUTE, Mode, Rig, fetch, serve};
use super::script::*;

#[test]
fn a_bad_field_is_named() {
    let tool = |function| json!({"tools": [{"type": "function", "function": function}]});
    let message = |message| json!({"messages": [{"role": "user", "content": "Hi."}, message]});
    let nameless_call = json!({"id": "a", "type": "function", "function": {"arguments": "{}"}});
    for rig in Rig::each_mode(&[]) {
        for (fields, named) in [
            (json!({"messages": null}), "messages"),
            (json!({"messages": []}), "messages"),
            (json!({"messages": "Hi."}), "messages"),
            (message(json!(7)), "messages[1]"),
            (message(json!({"content": "Hi."})), "role"),
            (message(json!({"role": "wizard", "content": "Hi."})), "role"),
            (message(json!({"role": "user", "content": 7})), "content"),
            (message(json!({"role": "assistant", "tool_calls": [nameless_call]})), "tool_calls"),
            (json!({"tools": {}}), "tools"),
            (tool(json!({})), "tools[0]"),
            (json!({"tool_choice": "always"}), "tool_choice"),
            (json!({"tool_choice": {"type": "function", "function": {"name": "undeclared"}}}), "tool_choice"),
            (json!({"tool_choice": "required", "tools": null}), "tool_choice"),
            (json!({"parallel_tool_calls": "no"}), "parallel_tool_calls"),
            (json!({"n": 2}), "n"),
            (json!({"max_tokens": 0}), "max_tokens"),
            (json!({"max_tokens": -5}), "max_tokens"),
            (json!({"max_completion_tokens": "many"}), "max_completion_tokens"),
            (json!({"temperature": "hot"}), "temperature"),
            (json!({"temperature": -1}), "temperature"),
            (json!({"top_p": 1.5}), "top_p"),
            (json!({"seed": 0.5}), "seed"),
            (json!({"stop": [7]}), "stop"),
            (json!({"stream": "yes"}), "stream"),
            (message(json!({"role": "tool", "content": "a.rs"})), "messages[1].tool_call_id"),
            (json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema"),
            (
                json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "strict": "yes"}}}),
                "response_format.json_schema.strict",
            ),
        ] {
            let answer = rig.ask(&with(&task(), fields), writes(GREETING));
            answer.assert_fails(400, named);
            assert!(
                answer.error["param"].as_str().is_some_and(|param| param.contains(named)),
                "{}",
                answer.error
            );
            assert!(answer.sent.is_empty());
        }
        assert_eq!(rig.ask(&task(), writes(CALL)).status, 200);
    }
}

fn function(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

fn declaring(tools: Value) -> Value {
    json!({"role": "system", "content": "", "tools": tools})
}

#[test]
fn tools_in_a_message_follow_moonshots_rules() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let sound = declaring(json!([function("read")]));
    let mut cases = vec![
        (with(&sound, json!({"role": "user"})), "tools"),
        (with(&sound, json!({"role": "assistant"})), "tools"),
        (with(&sound, json!({"content": "Be brief."})), "content"),
        (declaring(function("read")), "tools"),
        (declaring(json!([null])), "tools[0].type"),
        (declaring(json!([{"function": {"name": "read"}}])), "tools[0].type"),
        (declaring(json!([with(&function("read"), json!({"type": "web_search"}))])), "tools[0].type"),
        (declaring(json!([{"type": "function"}])), "tools[0].function.name"),
        (declaring(json!([function("read"), function("read")])), "tools[1].function.name"),
    ];
    // The last two are declared by the request, and by the message before.
    for name in ["", "2nd", "a@b", &"a".repeat(257), "glob", "earlier"] {
        cases.push((declaring(json!([function(name)])), "tools[0].function.name"));
    }
    for (message, field) in cases {
        let answer =
            rig.ask(&task_after([declaring(json!([function("earlier")])), message]), writes(GREETING));
        assert_eq!(answer.status, 400);
        assert_eq!(answer.error["param"], format!("messages[2].{field}"));
    }
}

#[test]
fn tools_in_a_message_alone_can_meet_a_required_call() {
    let messages =
        json!([question()["messages"][0], declaring(json!([function("glob"), function("mcp__a-b.c")]))]);
    let body = with(&question(), json!({"messages": messages, "tool_choice": "required"}));
    for rig in Rig::each_mode(&[]) {
        let answer = rig.ask(&body, once(reply(CALL)));
        assert_eq!(answer.outcome(), ["", GLOB, "tool_calls"]);
        assert!(format!("{}{}", answer.sent[0].prompt, answer.sent[0].body).contains("mcp__a-b.c"));
    }
}

#[test]
fn a_body_that_is_no_request_is_refused() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let deep = format!(r#"{{"messages": {}"#, "[".repeat(100_000));
    for body in [&b""[..], b"{", b"[]", b"null", b"{\"messages\": \"\xff\"}", deep.as_bytes()] {
        let answer = rig.send(rig.post(CHAT_ROUTE, &json!({})).body(body.to_vec()), false, writes(GREETING));
        assert_eq!((answer.status, answer.sent.len()), (400, 0));
    }
    assert_eq!(fetch(rig.get("/nowhere")).read().status, 404);
}

#[test]
fn odd_but_honest_requests_are_served() {
    let tool = |function| json!({"tools": [{"type": "function", "function": function}]});
    let object_arguments = json!([{"id": "a", "function": {"name": "glob", "arguments": {"pattern": "*"}}}]);
    for rig in Rig::each_mode(&[]) {
        for fields in [
            json!({"model": null}),
            json!({"messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi."}]}),
            task_after(round("a", json!({"tool_calls": object_arguments}))),
            tool(json!({"name": "glob"})),
            json!({"tools": [function("glob"), function("2nd@home"), function("glob")]}),
            json!({"messages": [{"role": "user", "content": "Hi.", "tools": []}]}),
            // A schema that cannot be checked is no reason to lose the call.
            tool(json!({"name": "glob", "parameters": {"properties": {"pattern": {"$ref": "#/nowhere"}}}})),
            tool(json!({"name": "glob", "parameters": {"properties": {"pattern": {"type": "text"}}}})),
        ] {
            assert_eq!(rig.ask(&with(&task(), fields), writes(CALL)).outcome(), ["", GLOB, "tool_calls"]);
        }
    }
}

#[test]
fn an_explicit_off_wins_over_an_effort() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let effort = with(&question(), json!({"reasoning_effort": "high"}));
    for off in [
        json!({"thinking": {"type": "disabled"}}),
        json!({"reasoning": {"enabled": false}}),
        json!({"reasoning": {"effort": "none"}}),
        json!({"enable_thinking": false}),
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
    ] {
        assert!(!rig.ask(&with(&effort, off), writes(GREETING)).sent[0].thinks());
    }
}

#[test]
fn a_request_of_several_megabytes_is_served() {
    let body =
        with(&question(), json!({"messages": [{"role": "user", "content": "word ".repeat(1_000_000)}]}));
    assert_eq!(Rig::new(Mode::Chat, Server::Vllm, &[]).ask(&body, writes(GREETING)).content, "Hi.");
}

#[test]
fn a_wrong_flag_is_named_and_exits_with_2() {
    for (flag, value) in [
        ("--upstream", "not a url"),
        ("--mode", "fast"),
        ("--attempts", "0"),
        ("--family", "unheard-of"),
        ("--dialect", "unheard-of"),
        ("--flush-reasoning", "sometimes"),
        ("--stall-timeout", "soon"),
        ("--keep-alive", "0"),
    ] {
        // With no such model, it ends even if the flag is accepted.
        let output = serve().args([flag, value, "--model", "/no/such/model"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{flag}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(&flag[2..]), "{output:?}");
    }
}
