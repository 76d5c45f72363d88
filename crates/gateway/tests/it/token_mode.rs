//! Requests stay in token mode, and mean there what they would in the server's chat API.

use std::fs;

use serde_json::{Value, json};
use truetoken_testkit::{Field, Reply, Server, Upstream, toy_kimi};
use truetoken_turn::{ModeChoice, Policy};

use crate::rig::*;

#[tokio::test]
async fn unknown_fields_stay_in_token_mode_and_are_counted() {
    let fields = json!({"store": true, "cache_salt": "team", "priority": 3, "next_years_field": {"a": 1}});
    for server in [Server::Vllm, Server::Sglang] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Auto).await;
        let answer = rig.ask(&question(fields.clone())).await;
        let sent = &answer.sent[0];
        assert!(!sent.is_chat() && answer.fallback().is_none());
        assert_eq!([&sent.body["cache_salt"], &sent.body["priority"]], [&json!("team"), &json!(3)]);
        assert!(sent.body["next_years_field"].is_null());
        assert_eq!(rig.metric("truetoken_ignored_fields_total").await, 1.0);
    }
}

#[tokio::test]
async fn a_field_that_changes_the_answer_falls_back_and_says_so_or_is_refused() {
    let body = question(json!({"guided_regex": "a+"}));
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Auto).await;
    let answer = rig.ask(&body).await;
    assert_eq!(answer.sent[0].body["guided_regex"], "a+");
    assert!(answer.fallback().unwrap().contains("`guided_regex`"));

    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Tokens).await;
    let answer = rig.ask(&body).await;
    assert_eq!((answer.status, &answer.body["error"]["param"]), (400, &json!("guided_regex")));
    assert!(answer.sent.is_empty());
}

#[tokio::test]
async fn sampling_comes_from_the_caller_then_the_operator_then_the_server_then_the_model() {
    let model = toy_kimi();
    let of_model = json!({"temperature": 0.4, "top_p": 0.4, "top_k": 4, "min_p": 0.04});
    fs::write(model.path().join("generation_config.json"), of_model.to_string()).unwrap();
    let of_server = json!({"preferred_sampling_params": {"temperature": 0.3, "top_p": 0.3, "top_k": 3}});
    let setup = Upstream::of(Server::Sglang).model(model);
    let upstream = setup.answering("/model_info", move |_| of_server.to_string()).start();
    let mut policy = Policy::default();
    policy.defaults.sampling.temperature = Some(0.2);
    policy.defaults.sampling.top_p = Some(0.2);

    let rig = Rig::with(connector(&upstream, ModeChoice::Tokens), upstream, policy).await;
    let answer = rig.ask(&question(json!({"temperature": 0.1}))).await;
    let sampling = answer.sent[0].sampling();
    let sent = ["temperature", "top_p", "top_k", "min_p"].map(|name| sampling[name].as_f64().unwrap());
    assert_eq!(sent, [0.1, 0.2, 3.0, 0.04]);
}

/// Both apply what they were launched with to a request that says nothing.
#[tokio::test]
async fn vllm_and_llama_cpp_are_left_their_own_sampling() {
    for server in [Server::Vllm, Server::LlamaCpp] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Tokens).await;
        let answer = rig.ask(&question(json!({}))).await;
        assert!(
            ["temperature", "top_p", "top_k"].iter().all(|&name| answer.sent[0].sampling()[name].is_null())
        );
    }
}

#[tokio::test]
async fn the_operators_thinking_switch_yields_to_the_callers() {
    let upstream = Upstream::of(Server::Vllm).start();
    let mut policy = Policy::default();
    policy.defaults.thinks = Some(false);
    let rig = Rig::with(connector(&upstream, ModeChoice::Tokens), upstream, policy).await;
    let by_default = rig.chat(&question(json!({})), [Reply::writes("Hi.")]).await;
    assert!(by_default.sent[0].prompt.ends_with("<think></think>"));
    let asked = rig.ask(&question(json!({"thinking": {"type": "enabled"}}))).await;
    assert!(asked.sent[0].prompt.ends_with("<|im_middle|><think>"));
}

/// A request in each API, with the fields that are given for it.
fn in_each_api(chat: Value, messages: Value, responses: Value) -> [(&'static str, Value); 3] {
    let mut messages = question(messages);
    messages["max_tokens"] = 5000.into();
    let mut responses = question(responses);
    responses["input"] = responses.as_object_mut().unwrap().shift_remove("messages").unwrap();
    [("/v1/chat/completions", question(chat)), ("/v1/messages", messages), ("/v1/responses", responses)]
}

#[tokio::test]
async fn a_format_is_enforced_after_free_reasoning_in_every_api_and_on_every_server() {
    let schema = json!({"type": "object", "required": ["count"]});
    let requests = in_each_api(
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}),
        json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
        json!({"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}),
    );
    for server in [Server::Vllm, Server::Sglang, Server::LlamaCpp] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Tokens).await;
        for (route, body) in &requests {
            let answer =
                rig.post(route, body, ["Plan.</think>Two.", r#"{"count":2}"#].map(Reply::writes)).await;
            let schemas: Vec<_> = answer.sent.iter().map(|sent| sent.schema()).collect();
            assert_eq!(schemas, [None, Some(schema.clone())], "{server:?} {route}");
            assert!(answer.body.to_string().contains(r#""{\"count\":2}""#));
        }
    }
}

#[tokio::test]
async fn chat_mode_checks_a_format_too() {
    let rig = Rig::new(Upstream::of(Server::OpenAi).start(), ModeChoice::Chat).await;
    let body = question(json!({"response_format": {"type": "json_object"}}));
    let answer = rig.chat(&body, ["Plan.</think>Two.", "Plan.</think>{}"].map(Reply::writes)).await;
    assert_eq!(answer.sent[0].body["response_format"], body["response_format"]);
    assert_eq!(answer.message()["content"], "{}");
    assert_eq!(rig.chat(&body, [Reply::writes("Plan.</think>Two.")]).await.status, 502);
}

#[tokio::test]
async fn stop_strings_are_found_in_a_retry_that_was_sent_twice() {
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Chat).await;
    let long: String = (0..2000).map(|number| format!("{number},")).collect();
    let replies = ["Plan.</think>".into(), format!("Plan.</think>{long}"), "Plan.</think>é END".into()];
    let answer = rig.chat(&question(json!({"stop": ["END"]})), replies.map(Reply::writes)).await;
    assert_eq!((answer.sent.len(), &answer.message()["content"]), (3, &json!("é ")));
}

fn prefilled() -> Value {
    json!({"messages": [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2,"}]})
}

#[tokio::test]
async fn a_last_assistant_message_is_continued_unless_the_caller_says_not() {
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Tokens).await;
    let mut body = prefilled();
    let answer = rig.chat(&body, [Reply::writes(" 3.")]).await;
    assert!(answer.sent[0].prompt.ends_with("<think></think>1, 2,"));
    assert_eq!(answer.message()["content"], " 3.");

    body["continue_final_message"] = false.into();
    assert!(rig.ask(&body).await.sent[0].prompt.contains("1, 2,<|im_end|>"));
}

#[tokio::test]
async fn chat_mode_asks_each_server_for_a_prefill_in_its_own_words() {
    for (server, pointer, written) in [
        (Server::Vllm, "/continue_final_message", " 3."),
        (Server::Sglang, "/continue_final_message", " 3."),
        (Server::Moonshot, "/messages/1/partial", " 3."),
    ] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Chat).await;
        let answer = rig.chat(&prefilled(), [Reply::fields([Field::Content(written.into())])]).await;
        assert_eq!(answer.sent[0].body.pointer(pointer), Some(&json!(true)), "{server:?}");
        assert_eq!(answer.message()["content"], " 3.");
    }
}

#[tokio::test]
async fn a_thinking_budget_closes_the_reasoning() {
    let rig = Rig::new(Upstream::of(Server::Sglang).start(), ModeChoice::Tokens).await;
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 1024}});
    let endless: String = (0..1000).map(|number| format!("{number},")).collect();
    for (route, body) in &in_each_api(thinking.clone(), thinking, json!({}))[..2] {
        let answer = rig.post(route, body, [&*endless, "Hi."].map(Reply::writes)).await;
        assert!(answer.sent[1].prompt.ends_with(&format!("<think>{}</think>", &endless[..1024])), "{route}");
    }
}

/// llama.cpp streams nothing of a character until it is whole.
#[tokio::test]
async fn a_budget_that_ends_inside_a_character_still_ends() {
    let rig = Rig::new(Upstream::of(Server::LlamaCpp).start(), ModeChoice::Tokens).await;
    // With a stop string, the upstream is asked for a stream.
    let body = question(json!({"thinking": {"type": "enabled", "budget_tokens": 2}, "stop": ["END"]}));
    let answer = rig.chat(&body, ["a北京", "北京", "Hi."].map(Reply::writes)).await;
    assert_eq!([&answer.message()["reasoning_content"], &answer.message()["content"]], ["a", "Hi."]);
}

#[tokio::test]
async fn log_probabilities_are_the_servers_own() {
    let vllm = json!({"choices": [{"token_ids": [72], "finish_reason": "length", "logprobs":
        {"token_logprobs": [-0.25], "top_logprobs": [{"token_id:74": -2.0, "token_id:72": -0.25}]}}]});
    let sglang = json!({"output_ids": [72], "meta_info": {"completion_tokens": 1, "finish_reason": {"type": "length"},
        "output_token_logprobs": [[-0.25, 72, null]], "output_top_logprobs": [[[-0.25, 72, null], [-2.0, 74, null]]]}});
    let body = question(json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 1}));
    for (server, reply) in [(Server::Vllm, vllm), (Server::Sglang, sglang)] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Tokens).await;
        let answer = rig.chat(&body, [Reply::json(200, &reply)]).await;
        let top = json!([{"token": "H", "logprob": -0.25, "bytes": [72]}, {"token": "J", "logprob": -2.0, "bytes": [74]}]);
        let expected = json!([{"token": "H", "logprob": -0.25, "bytes": [72], "top_logprobs": top}]);
        assert_eq!(answer.body["choices"][0]["logprobs"]["content"], expected, "{server:?}");
    }
}

#[tokio::test]
async fn calls_to_tools_declared_in_a_message_are_delivered() {
    let messages = json!([{"role": "user", "content": "Go."}, {"role": "system", "tools": [glob()]}]);
    let call = Field::Call { name: "glob".into(), arguments: "{}".into() };
    let written = "Plan.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.glob:0\
                   <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>";
    for (mode, reply) in
        [(ModeChoice::Tokens, Reply::writes(written)), (ModeChoice::Chat, Reply::fields([call]))]
    {
        let rig = Rig::new(Upstream::of(Server::Sglang).start(), mode).await;
        let answer = rig.chat(&json!({"messages": messages}), [reply]).await;
        assert_eq!(answer.message()["tool_calls"][0]["function"], json!({"name": "glob", "arguments": "{}"}));
        let sent = &answer.sent[0];
        assert!(sent.prompt.contains("glob") || sent.body["messages"][1]["tools"] == messages[1]["tools"]);
    }
}
