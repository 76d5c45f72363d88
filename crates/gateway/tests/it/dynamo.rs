//! Dynamo's frontend, with replies in the form of its version 1.6.1.

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Upstream};
use truetoken_turn::ModeChoice;

use crate::rig::*;

/// Its answer to the one token that is asked for at connection has this `nvext`.
async fn dynamo(nvext: Value) -> Rig {
    let card = json!({"id": Upstream::MODEL, "owned_by": "nvidia", "context_window": 1000});
    let upstream = Upstream::of(Server::OpenAi)
        .answering("/v1/models", move |_| json!({"data": [card]}).to_string())
        .start();
    let choice = json!({"text": "!", "index": 0, "finish_reason": "length"});
    upstream.replies([Reply::json(200, &json!({"choices": [choice], "nvext": nvext}))]);
    Rig::new(upstream, ModeChoice::Auto).await
}

fn writes(rig: &Rig, text: &str) -> Reply {
    let event = |ids: &[u32], finish: Value| {
        let choice = json!({"text": "", "index": 0, "finish_reason": finish});
        format!(
            "data: {}\n\n",
            json!({"choices": [choice], "usage": null, "nvext": {"completion_token_ids": ids}})
        )
    };
    let ids = rig.upstream.encode(text);
    let events: String = ids.chunks(1).map(|id| event(id, Value::Null)).collect();
    Reply::events(events + &event(&[], "stop".into()) + "data: [DONE]\n\n")
}

#[tokio::test]
async fn an_empty_turn_is_recovered_from_ids_within_its_context() {
    let rig = dynamo(json!({"completion_token_ids": [33]})).await;
    let replies = ["Easy.</think><|im_end|>", "Hi.<|im_end|>"].map(|text| writes(&rig, text));
    let answer = rig.chat(&question(json!({"priority": 3, "store": true})), replies).await;
    assert_eq!(answer.message()["content"], "Hi.");

    let retry = &answer.sent[1];
    assert!(retry.route == "/v1/completions" && retry.prompt.ends_with("Easy.</think>"));
    assert_eq!(retry.body["min_tokens"], 2);
    assert_eq!(
        retry.body["nvext"],
        json!({"extra_fields": ["completion_token_ids"], "agent_hints": {"priority": 3}})
    );
    assert!(retry.body.get("priority").is_none() && retry.body.get("store").is_none());
    assert!(retry.prompt_ids.len() as u64 + retry.body["max_tokens"].as_u64().unwrap() <= 1000);
}

#[tokio::test]
async fn a_cancelled_job_is_no_finished_turn() {
    let rig = dynamo(json!({"completion_token_ids": [33]})).await;
    let replies = ["Easy.</think>Half an", " answer.<|im_end|>"].map(|text| writes(&rig, text));
    let answer = rig.chat(&question(json!({})), replies).await;
    assert_eq!(answer.message()["content"], "Half an answer.");
}

#[tokio::test]
async fn one_that_returns_no_ids_is_served_in_chat_mode() {
    let answer = dynamo(Value::Null).await.ask(&question(json!({}))).await;
    assert!(answer.sent[0].is_chat());
    assert_eq!(answer.message()["content"], "Hi.");
}
