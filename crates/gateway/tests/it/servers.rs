//! What particular servers and versions do, as their source says.

use serde_json::{Value, json};
use truetoken_testkit::{Field, Reply, Server, Upstream};
use truetoken_turn::{Endpoint, ModeChoice};

use crate::rig::*;

#[tokio::test]
async fn every_wording_of_an_overflow_gets_the_code_that_agents_compact_on() {
    let rig = Rig::new(Upstream::of(Server::OpenAi).start(), ModeChoice::Chat).await;
    for (status, words) in [
        (400, "Prompt too long"),
        (400, "Invalid request: Your request exceeded model token limit: 262144"),
        (400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."),
        (400, "Range of input length should be [1, 129024]"),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 4096"),
        (500, "litellm: This model's maximum context length is 8192 tokens."),
    ] {
        let answer = rig.chat(&question(json!({})), [Reply::error(status, words)]).await;
        assert_eq!((answer.status, &answer.body["error"]["code"]), (400, &json!("context_length_exceeded")));
    }
    let rate_limit = Reply::error(429, "Too many tokens a minute; reduce the length of the messages");
    assert_eq!(rig.chat(&question(json!({})), [rate_limit]).await.status, 429);
}

#[tokio::test]
async fn sglangs_limit_follows_a_kv_pool_that_is_smaller_than_its_context() {
    let list = json!({"data": [{"id": "kimi", "owned_by": "sglang", "max_model_len": 262_144}]});
    let setup = Upstream::of(Server::Sglang)
        .context(4096)
        .answering("/v1/models", move |_| list.to_string())
        .answering("/server_info", |_| json!({"max_req_len": 4095}).to_string());
    let rig = Rig::new(setup.start(), ModeChoice::Tokens).await;
    let answer = rig.ask(&question(json!({}))).await;
    assert_eq!((answer.status, answer.sent.len()), (200, 1));
}

#[tokio::test]
async fn a_forced_call_that_sglang_leaves_as_json_is_a_call() {
    let rig = Rig::new(Upstream::of(Server::Sglang).start(), ModeChoice::Chat).await;
    let unparsed =
        Reply::fields([Field::Content(r#"[{"name": "glob", "parameters": {"pattern":  "*"}}]"#.into())]);
    let expected = json!({"name": "glob", "arguments": r#"{"pattern":  "*"}"#});

    let required = question(json!({"tools": [glob()], "tool_choice": "required"}));
    let answer = rig.chat(&required, [unparsed.clone()]).await;
    assert_eq!(answer.message()["tool_calls"][0]["function"], expected);
    assert!(answer.message()["content"].is_null());

    let empty = Reply::writes("I will use glob.</think>");
    let answer = rig.chat(&question(json!({"tools": [glob()]})), [empty.clone(), empty, unparsed]).await;
    assert_eq!(answer.message()["tool_calls"][0]["function"], expected);
}

#[tokio::test]
async fn where_sglang_says_that_it_has_no_parsers_a_call_is_forced_in_the_models_own_markup() {
    let info = json!({"tool_call_parser": null, "reasoning_parser": null});
    let setup = Upstream::of(Server::Sglang).answering("/model_info", move |_| info.to_string());
    let rig = Rig::new(setup.start(), ModeChoice::Chat).await;
    let raw = |text: &str| Reply::fields([Field::Content(text.into())]);
    let body = question(json!({"tools": [glob()], "tool_choice": "required"}));
    let answer =
        rig.chat(&body, [raw("Plan.</think>"), raw("{}<|tool_call_end|><|tool_calls_section_end|>")]).await;
    assert_eq!(answer.message()["tool_calls"][0]["function"], json!({"name": "glob", "arguments": "{}"}));

    let retry = &answer.sent[1].body;
    assert_eq!([&retry["tool_choice"], &retry["continue_final_message"]], [&json!("auto"), &json!(true)]);
    let opened = "Plan.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.glob:0<|tool_call_argument_begin|>";
    assert_eq!(retry["messages"][1], json!({"role": "assistant", "content": opened}));
}

#[tokio::test]
async fn such_json_is_an_answer_where_no_call_was_forced() {
    let rig = Rig::new(Upstream::of(Server::Sglang).start(), ModeChoice::Chat).await;
    let text = r#"[{"name": "glob", "parameters": {}}]"#;
    let reply = Reply::fields([Field::Reasoning("Plan.".into()), Field::Content(text.into())]);
    let answer = rig.chat(&question(json!({"tools": [glob()]})), [reply]).await;
    assert_eq!(answer.message()["content"], text);
}

#[tokio::test]
async fn the_false_id_in_sglangs_refusal_of_a_grammar_is_never_delivered() {
    let finish = json!({"type": "abort", "message": "Failed to compile json grammar", "status_code": 400});
    let abort = json!({"text": "!", "output_ids": [0], "meta_info": {"finish_reason": finish, "completion_tokens": 1}});
    let rig = Rig::new(Upstream::of(Server::Sglang).start(), ModeChoice::Tokens).await;
    // With a stop string, the upstream is asked for a stream.
    let body = question(json!({"response_format": {"type": "json_object"}, "stop": ["END"]}));
    let refusal = Reply::events(format!("data: {abort}\n\ndata: [DONE]\n\n"));
    let answer = rig.chat(&body, [Reply::writes("Plan.</think>"), refusal, Reply::writes("{}")]).await;
    assert_eq!([&answer.message()["reasoning_content"], &answer.message()["content"]], ["Plan.", "{}"]);
    assert_eq!(answer.sent[2].prompt_ids, answer.sent[1].prompt_ids);
}

#[tokio::test]
async fn sglang_is_kept_from_padding_json_with_whitespace() {
    let info = json!({"version": "1.0.1", "grammar_backend": "xgrammar"});
    let setup = Upstream::of(Server::Sglang).answering("/server_info", move |_| info.to_string());
    let rig = Rig::new(setup.start(), ModeChoice::Tokens).await;
    let body = question(json!({"response_format": {"type": "json_object"}}));
    let answer = rig.chat(&body, ["Plan.</think>", "{}"].map(Reply::writes)).await;
    let tag: Value =
        serde_json::from_str(answer.sent[1].sampling()["structural_tag"].as_str().unwrap()).unwrap();
    assert_eq!(
        tag["format"],
        json!({"type": "json_schema", "json_schema": {"type": "object"}, "max_whitespace_cnt": 4})
    );
}

#[tokio::test]
async fn ik_llama_cpp_is_served_by_its_chat_api() {
    let list = json!({"data": [{"id": "Kimi-K2.5.gguf", "owned_by": "llamacpp", "max_model_len": 8192}]});
    let setup = Upstream::of(Server::LlamaCpp).answering("/v1/models", move |_| list.to_string());
    let rig = Rig::new(setup.start(), ModeChoice::Auto).await;
    let answer = rig.ask(&question(json!({}))).await;
    assert!(answer.sent[0].is_chat());
    assert_eq!(answer.message()["content"], "Hi.");
}

#[tokio::test]
async fn token_mode_is_refused_on_a_vllm_that_returns_no_ids() {
    for (version, expected) in
        [("0.10.2", Some("vLLM 0.11.0 or later")), ("0.16.0", None), ("0.1.dev1+g12", None)]
    {
        let setup = Upstream::of(Server::Vllm)
            .answering("/version", move |_| json!({"version": version}).to_string());
        let upstream = setup.start();
        let endpoint = Endpoint::new(&upstream.url(), None).unwrap();
        let refusal = connector(&upstream, ModeChoice::Tokens).connect(endpoint).await.err();
        assert_eq!(refusal.is_some(), expected.is_some(), "{version}");
        assert!(refusal.zip(expected).is_none_or(|(error, words)| error.message.contains(words)));
    }
}

#[tokio::test]
async fn a_schema_is_simplified_for_moonshot_and_for_a_host_that_refuses_it_in_moonshots_words() {
    let mut tool = glob();
    tool["function"]["parameters"]["properties"]["pattern"] = json!({"enum": ["*"]});
    let body = question(json!({"tools": [tool]}));
    let refusal = Reply::error(400, "tools.function.parameters is not a valid moonshot flavored json schema");
    for (server, replies) in [
        (Server::Moonshot, vec![Reply::writes(GREETING)]),
        (Server::OpenRouter, vec![refusal, Reply::writes(GREETING)]),
    ] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Chat).await;
        let answer = rig.chat(&body, replies).await;
        let sent = &answer.sent.last().unwrap().body["tools"][0]["function"]["parameters"];
        assert_eq!(sent["properties"]["pattern"], json!({"enum": ["*"], "type": "string"}));
        assert_eq!(answer.status, 200);
    }
}
