//! `/v1/messages`.

use std::time::Duration;

use serde_json::{Value, json};
use truetoken_testkit::{Fault, Reply, Server, Upstream};

use super::{
    PICTURE, QUESTION, assert_sends_server_fields, events, extend, glob_schema, json_of, post,
    reluctant_to_write_json, sent, tool_names, types, user, without_ids,
};
use crate::serve::rig::{Mode, Rig, fetch};
use crate::serve::script::{
    ARGUMENTS, CALL, GREETING, PLAN, Script, always, in_order, kimi, prefill, reply, resume, with, writes,
};

const ROUTE: &str = "/v1/messages";

fn task() -> Value {
    let tools = [json!({"name": "glob", "input_schema": glob_schema()})];
    json!({"model": "any", "max_tokens": 1000, "messages": [user(QUESTION)], "tools": tools})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn call(id: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": "glob", "input": {"pattern": "*"}})
}

fn result(id: &str, content: impl Into<Value>) -> Value {
    json!({"type": "tool_result", "tool_use_id": id, "content": content.into()})
}

/// Puts a stream together, and insists that each block ends before the next begins.
fn assemble(mut events: Vec<Value>) -> Value {
    events.retain(|event| event["type"] != "ping");
    let [start, blocks @ .., delta, stop] = &events[..] else { panic!("too few events") };
    assert_eq!(
        [&start["type"], &delta["type"], &stop["type"]],
        ["message_start", "message_delta", "message_stop"]
    );
    let blocks = blocks.split_inclusive(|event| event["type"] == "content_block_stop");
    let content = blocks.enumerate().map(|(index, events)| {
        assert!(events.iter().all(|event| event["index"] == index));
        let [start, deltas @ .., stop] = events else { panic!("a block without a start") };
        assert_eq!([&start["type"], &stop["type"]], ["content_block_start", "content_block_stop"]);
        let (mut block, mut input) = (start["content_block"].clone(), json!(""));
        for delta in deltas.iter().map(|event| &event["delta"]) {
            match delta["type"].as_str().unwrap().strip_suffix("_delta").unwrap() {
                "input_json" => extend(&mut input, &delta["partial_json"]),
                field => extend(&mut block[field], &delta[field]),
            }
        }
        if block["type"] == "tool_use" {
            block["input"] = serde_json::from_str(input.as_str().unwrap()).unwrap();
        }
        block
    });
    let message = with(&start["message"], delta["delta"].clone());
    with(&message, json!({"content": content.collect::<Value>(), "usage": delta["usage"]}))
}

/// The reply without its ids, which must be the same streamed and not.
fn ask(rig: &Rig, body: &Value, script: impl Script) -> Value {
    let whole = without_ids(json_of(&post(rig, ROUTE, body, script.clone()), 200));
    let streamed = without_ids(assemble(events(rig, ROUTE, body, script)));
    assert_eq!(whole, streamed);
    whole
}

#[test]
fn a_turn_is_thinking_then_text_then_calls() {
    let turn = r#"PLAN</think>Looking.«‹functions.glob:0¦ARGS›‹functions.glob:1¦{"pattern": "北"}›»"#;
    let leaking = Rig::new(Mode::Chat, Server::VllmWithoutParsers, &[]);
    for rig in Rig::each_mode(&[]).chain([leaking]) {
        let message = ask(&rig, &task(), writes(turn));
        let content = json!([
            {"type": "thinking", "thinking": PLAN, "signature": "truetoken"},
            text("Looking."),
            {"type": "tool_use", "name": "glob", "input": {"pattern": "*"}},
            {"type": "tool_use", "name": "glob", "input": {"pattern": "北"}},
        ]);
        assert_eq!(message["content"], content);
        assert_eq!([&message["stop_reason"], &message["model"]], ["tool_use", Upstream::MODEL]);
        assert_eq!(rig.metric("truetoken_requests_total", &[("api", "messages")]), 2.0);
    }
}

#[test]
fn arguments_keep_the_models_bytes() {
    let arguments = r#"{"pattern": "*", "size": 123456789012345678901234567890.10}"#;
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let answer = post(&rig, ROUTE, &task(), writes(&CALL.replace("ARGS", arguments)));
    assert!(answer.body.contains(arguments));
}

#[test]
fn each_ending_has_its_stop_reason() {
    let ending = |rig: &Rig, fields, script| {
        let message = ask(rig, &with(&task(), fields), always(script));
        json!([message["stop_reason"], message["stop_sequence"], message["content"][1]["text"]])
    };
    for rig in Rig::each_mode(&[]) {
        assert_eq!(ending(&rig, json!({}), reply(GREETING)), json!(["end_turn", null, "Hi."]));
    }
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    assert_eq!(ending(&rig, json!({"max_tokens": 20}), reply(CALL)), json!(["max_tokens", null, null]));
    let stops = json!({"stop_sequences": ["never", "i."]});
    assert_eq!(ending(&rig, stops, reply(GREETING)), json!(["stop_sequence", "i.", "H"]));
    let rig = Rig::new(Mode::Chat, Server::Sglang, &[]);
    assert_eq!(
        ending(&rig, json!({}), reply(GREETING).labelled("content_filter")),
        json!(["refusal", null, "Hi."])
    );
}

#[test]
fn the_next_prompt_continues_the_tokens_of_the_last_turn() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let content = json_of(&post(&rig, ROUTE, &task(), writes(CALL)), 200)["content"].take();
    let so_far = rig.upstream.requests()[0].prompt.clone() + &kimi(CALL);
    let result = user([result(content[1]["id"].as_str().unwrap(), "a.rs")]);
    // With its thinking block, and from a client that dropped it.
    for content in [content.clone(), json!([content[1]])] {
        let messages = json!([user(QUESTION), {"role": "assistant", "content": content}, result]);
        let prompt = sent(&rig, ROUTE, &with(&task(), json!({"messages": messages}))).prompt;
        assert!(prompt.starts_with(&so_far) && prompt.contains("of functions.glob:0\na.rs"), "{prompt}");
    }
}

#[test]
fn blocks_become_the_messages_that_templates_take() {
    let image =
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let document = json!({"type": "document", "title": "Notes", "source": {"type": "text", "data": "None."}});
    let found =
        json!({"type": "search_result", "title": "Rust", "source": "a book", "content": [text("Fast.")]});
    let thinking = [json!({"type": "thinking", "thinking": PLAN}), json!({"type": "redacted_thinking"})];
    let body = json!({
        "system": [text("x-anthropic-billing-header: cc_version=2.1;"), text("Be brief."), text("Be kind.")],
        "messages": [
            user([document, found]),
            user(QUESTION),
            {"role": "system", "content": "Gone by now.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [thinking[0], thinking[1], call("a"), call("b")]},
            user([result("a", [image]), with(&result("b", "No such folder."), json!({"is_error": true}))]),
            {"role": "system", "content": "It is Friday.", "clear_at": "next_user_message"},
        ],
    });
    let request = sent(&Rig::new(Mode::Chat, Server::Sglang, &[]), ROUTE, &with(&task(), body));
    let messages = request.messages().iter().map(|message| json!([message["role"], message["content"]]));
    let expected = json!([
        ["system", "Be brief.\n\nBe kind."],
        ["user", format!("Notes\n\nNone.\n\nRust (a book)\n\nFast.\n\n{QUESTION}")],
        ["assistant", ""],
        ["tool", "The attachment follows."],
        ["tool", "The call failed.\n\nNo such folder.\n\n<system-reminder>\nIt is Friday.\n</system-reminder>"],
        ["user", [{"type": "image_url", "image_url": {"url": PICTURE}}]],
    ]);
    assert_eq!(messages.collect::<Value>(), expected);
    assert_eq!(request.history_reasoning(), [Some(PLAN)]);
}

#[test]
fn what_agents_add_stays_in_token_mode_and_leaves_the_prompt_alone() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let cached = json!({"cache_control": {"type": "ephemeral"}});
    let additions = json!({
        "messages": [user([with(&text(QUESTION), cached.clone())])],
        "tools": [with(&task()["tools"][0], cached), {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "enabled", "budget_tokens": 31999, "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "ada"},
        "mcp_servers": [],
        "a_field_of_next_year": true,
    });
    let request = sent(&rig, "/v1/messages?beta=true", &with(&task(), additions));
    assert!(!request.is_chat());
    assert_eq!(request.prompt, sent(&rig, ROUTE, &task()).prompt);
}

#[test]
fn options_reach_the_server_under_its_own_names() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let options = json!({
        "temperature": 0.5,
        "top_k": 7,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": glob_schema()}},
        "metadata": {"user_id": "ada"},
    });
    let body = sent(&rig, ROUTE, &with(&task(), options)).body;
    assert_eq!(json!([body["temperature"], body["top_k"], body["max_tokens"]]), json!([0.5, 7, 1000]));
    let variables = json!({"reasoning_effort": "low", "preserve_thinking": true, "thinking": true, "enable_thinking": true});
    assert_eq!(body["chat_template_kwargs"], variables);
    assert_eq!(body["response_format"]["json_schema"]["schema"], glob_schema());
    assert!(!body.to_string().contains("ada"));

    let off = json!({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}});
    assert!(!sent(&rig, ROUTE, &with(&task(), off)).thinks());
}

/// The first two bodies are what Claude Code 2.1.358 sends with thinking on, and with `MAX_THINKING_TOKENS=0` or
/// `alwaysThinkingEnabled: false`.
#[test]
fn an_effort_alone_does_not_turn_thinking_on() {
    let effort = json!({"output_config": {"effort": "high"}});
    let cases = [
        (with(&effort, json!({"thinking": {"type": "adaptive"}})), true),
        (effort.clone(), false),
        (with(&effort, json!({"chat_template_kwargs": {"thinking": true}})), true),
        (json!({}), true),
    ];
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    for (fields, thinks) in &cases {
        assert_eq!(sent(&rig, ROUTE, &with(&task(), fields.clone())).thinks(), *thinks, "{fields}");
    }
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    for (fields, thinks) in cases {
        assert_eq!(sent(&rig, ROUTE, &with(&task(), fields)).prompt.ends_with("<think>"), thinks);
    }
}

#[test]
fn a_salt_and_a_priority_reach_the_server() {
    assert_sends_server_fields(ROUTE, &task());
}

#[test]
fn a_last_message_from_the_assistant_is_continued() {
    let body = json!({"messages": [user(QUESTION), {"role": "assistant", "content": "The files are"}]});
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    assert_eq!(ask(&rig, &body, writes(" a and b."))["content"], json!([text(" a and b.")]));
    assert!(rig.upstream.requests()[0].prompt.ends_with("</think>The files are"));

    let request = sent(&Rig::new(Mode::Chat, Server::Vllm, &[]), ROUTE, &body);
    assert_eq!(request.body["continue_final_message"], true);
    assert_eq!(request.messages()[1]["content"], "The files are");

    let unknown_server = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    assert_eq!(post(&unknown_server, ROUTE, &body, writes(GREETING)).status, 400);
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let body = with(&task(), json!({"thinking": {"type": "enabled", "budget_tokens": 6}}));
    let script = |request: &_| reply(if prefill(request).contains("</think>") { "Hi." } else { CALL });
    let message = ask(&rig, &body, script);
    assert_eq!(rig.upstream.encode(message["content"][0]["thinking"].as_str().unwrap()).len(), 6);
    assert_eq!(message["content"][1], text("Hi."));
    assert_eq!(message["stop_reason"], "end_turn");
}

#[test]
fn a_format_binds_the_answer_and_not_the_reasoning() {
    let format = json!({"type": "json_schema", "schema": glob_schema()});
    let body = json!({"messages": [user(QUESTION)], "output_config": {"format": format}});
    for server in [Server::Vllm, Server::Sglang, Server::LlamaCpp] {
        let content =
            ask(&Rig::new(Mode::Tokens, server, &[]), &body, reluctant_to_write_json)["content"].take();
        assert_eq!([&content[0]["thinking"], &content[1]["text"]], [PLAN, ARGUMENTS]);
    }
    let ignores_the_schema = Rig::new(Mode::Chat, Server::Vllm, &[]);
    assert_eq!(post(&ignores_the_schema, ROUTE, &body, writes(GREETING)).status, 502);
}

#[test]
fn a_stream_in_token_mode_starts_with_the_length_of_its_prompt() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let start = events(&rig, ROUTE, &task(), writes(GREETING)).remove(0);
    assert_eq!(start["message"]["usage"]["input_tokens"], rig.upstream.requests()[0].prompt_ids.len());
}

#[test]
fn tool_choice_is_kept() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let calls = |choice, answer: &str| {
        let first = reply(answer);
        let script = move |request: &_| match request {
            truetoken_testkit::Request { number: 0, .. } => first.clone(),
            _ => resume(request, CALL),
        };
        let message = ask(&rig, &with(&task(), json!({"tool_choice": choice})), script);
        message["content"].as_array().unwrap().iter().filter(|block| block["type"] == "tool_use").count()
    };
    let two = "PLAN</think>Looking.«‹functions.glob:0¦ARGS›‹functions.glob:1¦ARGS›»";
    assert_eq!(calls(json!({"type": "auto"}), two), 2);
    assert_eq!(calls(json!({"type": "auto", "disable_parallel_tool_use": true}), two), 1);
    assert_eq!(calls(json!({"type": "none"}), two), 0);
    assert_eq!(calls(json!({"type": "any"}), GREETING), 1);
    assert_eq!(calls(json!({"type": "tool", "name": "glob"}), GREETING), 1);
}

#[test]
fn deferred_tools_are_shown_once_they_are_loaded() {
    let rig = Rig::new(Mode::Chat, Server::Sglang, &[]);
    let deferred = |name| json!({"name": name, "input_schema": {}, "defer_loading": true});
    let mut body =
        with(&task(), json!({"tools": [task()["tools"][0], deferred("a"), deferred("b"), deferred("c")]}));
    assert_eq!(tool_names(&sent(&rig, ROUTE, &body)), ["glob"]);

    let change = |kind, tool| json!({"type": kind, "tool": tool});
    let changes = [
        change("tool_addition", json!({"type": "tool_reference", "name": "b"})),
        change("tool_addition", json!({"type": "tool_definition", "definition": deferred("d")})),
        change("tool_removal", json!({"type": "tool_reference", "name": "glob"})),
    ];
    body["messages"] = json!([
        user(QUESTION),
        {"role": "assistant", "content": [call("1")]},
        user([result("1", [json!({"type": "tool_reference", "tool_name": "a"})])]),
        {"role": "system", "content": changes},
    ]);
    assert_eq!(tool_names(&sent(&rig, ROUTE, &body)), ["a", "b", "d"]);

    let search = json!({"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"});
    let body = with(&task(), json!({"tools": [search, deferred("a")]}));
    assert_eq!(tool_names(&sent(&rig, ROUTE, &body)), ["a"]);
}

#[test]
fn count_tokens_gives_the_length_of_the_prompt_that_would_be_sent() {
    let history =
        json!([user(QUESTION), {"role": "assistant", "content": [call("x")]}, user([result("x", "a.rs")])]);
    let body = with(&task(), json!({"messages": history}));
    for (rig, upstream_limits) in Rig::each_mode(&[]).zip([vec![], vec![Some(1)]]) {
        let usage = ask(&rig, &body, writes(GREETING))["usage"].take();
        let count = json_of(&post(&rig, "/v1/messages/count_tokens", &body, writes("E")), 200);
        assert_eq!(count, json!({"input_tokens": usage["input_tokens"]}));
        assert_eq!(
            rig.upstream.requests().iter().map(|sent| sent.limit()).collect::<Vec<_>>(),
            upstream_limits
        );
    }
}

#[test]
fn cached_tokens_are_not_among_the_input_tokens() {
    let usage =
        json!({"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 80}});
    let choice = json!({"message": {"content": "Hi."}, "finish_reason": "stop"});
    let script = always(Reply::json(200, &json!({"choices": [choice], "usage": usage})));
    let message = json_of(&post(&Rig::new(Mode::Chat, Server::OpenAi, &[]), ROUTE, &task(), script), 200);
    let expected = json!({"input_tokens": 20, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 80, "output_tokens": 5});
    assert_eq!(message["usage"], expected);
}

#[test]
fn a_retry_does_not_show_in_the_blocks() {
    let rig = Rig::new(Mode::Chat, Server::Sglang, &[]);
    let message = assemble(events(&rig, ROUTE, &task(), in_order(&["PLAN</think> ", CALL])));
    assert_eq!(types(message["content"].as_array().unwrap()), ["thinking", "tool_use"]);
}

#[test]
fn a_silent_stream_is_pinged_and_a_broken_one_ends_in_an_error() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &["--keep-alive", "0.02"]);
    let script = always(reply(GREETING).after(Duration::from_millis(300)).then(Fault::Close));
    let events = events(&rig, ROUTE, &task(), script);
    assert_eq!(types(&events)[..2], ["message_start", "ping"]);
    assert_eq!(events.last().unwrap()["error"]["type"], "api_error");
    assert!(!types(&events).contains(&"message_delta"));
}

#[test]
fn errors_have_anthropics_shape() {
    let upstream = Upstream::of(Server::Sglang).context(500).start();
    let model = upstream.model().display().to_string();
    let rig = Rig::start(upstream, &["--model", &model], &[("TRUETOKEN_API_KEY", "sesame")]);
    rig.upstream.replies([Reply::error(429, "Slow down")]);
    let long = with(&task(), json!({"messages": [user("x".repeat(600))], "stream": true}));
    let cases = [
        (ROUTE, "wrong", task(), 401, "authentication_error", "the API key"),
        (ROUTE, "sesame", task(), 429, "rate_limit_error", "the upstream answered 429"),
        (ROUTE, "sesame", long, 400, "invalid_request_error", "prompt is too long"),
        ("/messages", "sesame", task(), 404, "not_found_error", "there is no route"),
    ];
    for (route, key, body, status, kind, start) in cases {
        let error = json_of(&fetch(rig.post(route, &body).header("x-api-key", key)), status);
        assert_eq!([&error["type"], &error["error"]["type"]], ["error", kind]);
        assert!(error["error"]["message"].as_str().unwrap().starts_with(start), "{error}");
    }
}

#[test]
fn what_is_wrong_or_not_served_is_refused_by_name() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let saying = |block| json!({"messages": [user([block])]});
    let cases = [
        ("messages", json!({"messages": []})),
        ("messages", json!({"messages": [user("")]})),
        ("messages[0].role", json!({"messages": [{"role": "tool", "content": "Hi"}]})),
        ("messages[0].content", json!({"messages": [user(7)]})),
        ("messages[0].content", json!({"messages": [{"role": "user", "text": "Hi"}]})),
        ("messages[0].content[0]", saying(json!("Hi"))),
        ("messages[0].content[0].type", saying(call("a"))),
        ("messages[0].content[0].content[0].text", saying(result("a", [json!({"type": "text"})]))),
        (
            "messages[0].content[0].source.media_type",
            saying(json!({"type": "document", "source": {"type": "base64"}})),
        ),
        ("max_tokens", json!({"max_tokens": 0})),
        ("thread", json!({"thread": {"id": "a"}})),
        ("thinking.type", json!({"thinking": {"type": "deep"}})),
        ("output_config.format.schema", json!({"output_config": {"format": {"type": "json_schema"}}})),
        ("tools", json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]})),
        ("tools[0].input_schema", json!({"tools": [{"name": "a", "input_schema": "object"}]})),
        ("tool_choice", json!({"tool_choice": {"type": "tool", "name": "grep"}})),
        ("tool_choice", json!({"tool_choice": {"type": "any"}, "tools": []})),
    ];
    for (name, fields) in cases {
        let error = json_of(&post(&rig, ROUTE, &with(&task(), fields), writes(GREETING)), 400);
        assert!(error["error"]["message"].as_str().unwrap().starts_with(&format!("`{name}` ")), "{name}");
    }
}
