//! Images with ids. The replies of vLLM's image route are written from its source.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Setup, Upstream, toy_kimi};
use truetoken_turn::ModeChoice;

use crate::rig::*;

const IMAGE: &str = "data:image/png;base64,AAAA";

/// A server whose model's template writes `[BOS]` for an image.
fn with_vision(server: Server) -> Setup {
    let model = toy_kimi();
    let path = model.path().join("chat_template.jinja");
    let template = fs::read_to_string(&path).unwrap();
    fs::write(
        path,
        template.replace("{{ part.text }}", "{{ '[BOS]' if part.type == 'image' else part.text }}"),
    )
    .unwrap();
    Upstream::of(server).model(model)
}

fn about_an_image() -> Value {
    let content =
        json!([{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "text", "text": "What?"}]);
    json!({"messages": [{"role": "user", "content": content}]})
}

/// A tool has returned this block of the Messages API.
fn after_result(block: Value) -> Value {
    json!({"max_tokens": 100, "tools": [{"name": "Read", "input_schema": {"type": "object"}}], "messages": [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "Read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]},
    ]})
}

fn block(kind: &str, media_type: &str) -> Value {
    json!({"type": kind, "source": {"type": "base64", "media_type": media_type, "data": "AAAA"}})
}

#[tokio::test]
async fn sglang_gets_images_beside_the_ids_from_users_and_from_results() {
    let rig = Rig::new(with_vision(Server::Sglang).start(), ModeChoice::Tokens).await;
    let from_user = rig.ask(&about_an_image()).await;
    let in_result = after_result(block("image", "image/png"));
    let from_result = rig.post("/v1/messages", &in_result, [Reply::writes(GREETING)]).await;
    for answer in [from_user, from_result] {
        assert_eq!(answer.sent[0].body["image_data"], json!([IMAGE]));
        assert_eq!(answer.sent[0].prompt.matches("[BOS]").count(), 1);
    }
}

#[tokio::test]
async fn vllm_gets_them_on_its_own_route_with_the_sampling_that_it_was_launched_with() {
    let asked = Arc::new(Mutex::new(Value::Null));
    let seen = Arc::clone(&asked);
    let upstream = with_vision(Server::Vllm)
        .answering("/v1/completions/render", |_| {
            json!([{"sampling_params": {"temperature": 0.6}}]).to_string()
        })
        .answering("/inference/v1/generate", move |request| {
            *seen.lock().unwrap() = request.body.clone();
            let choice = json!({"token_ids": [72, 105], "finish_reason": "length"});
            json!({"choices": [choice], "usage": {"prompt_tokens": 900}}).to_string()
        })
        .start();
    let rig = Rig::new(upstream, ModeChoice::Tokens).await;
    let answer = rig.ask(&about_an_image()).await;
    assert_eq!(answer.message()["reasoning_content"], "Hi");
    assert_eq!(answer.body["usage"]["prompt_tokens"], 900);

    let asked = asked.lock().unwrap();
    assert_eq!(asked["content_parts"], json!([{"type": "image_url", "url": IMAGE}]));
    assert_eq!(asked["sampling_params"]["temperature"], 0.6);
    assert!(asked["token_ids"].as_array().unwrap().contains(&rig.upstream.encode("[BOS]")[0].into()));
}

#[tokio::test]
async fn a_server_that_takes_them_only_as_chat_gets_them_so_and_the_reply_says_it() {
    let rig = Rig::new(with_vision(Server::LlamaCpp).start(), ModeChoice::Auto).await;
    let answer = rig.ask(&about_an_image()).await;
    assert_eq!(answer.sent[0].messages()[0]["content"][0]["image_url"]["url"], IMAGE);
    assert!(answer.fallback().unwrap().contains("image"));
}

#[tokio::test]
async fn a_pdf_in_a_result_becomes_a_counted_note_in_both_modes() {
    for mode in [ModeChoice::Tokens, ModeChoice::Chat] {
        let rig = Rig::new(with_vision(Server::Sglang).start(), mode).await;
        let body = after_result(block("document", "application/pdf"));
        let answer = rig.post("/v1/messages", &body, [Reply::writes(GREETING)]).await;
        assert_eq!(answer.status, 200);
        let sent = format!("{}{}", answer.sent[0].prompt, answer.sent[0].body);
        assert!(sent.contains("[Note: a file") && !sent.contains("AAAA"), "{sent}");
        assert_eq!(rig.metric("truetoken_repairs_total{kind=\"request-rejected\"").await, 1.0);
    }
}

#[tokio::test]
async fn a_model_without_sight_is_shown_an_image_only_once() {
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Chat).await;
    let body = after_result(block("image", "image/png"));
    let refusal = Reply::error(400, "toy is not a multimodal model");
    let first = rig.post("/v1/messages", &body, [refusal, Reply::writes(GREETING)]).await;
    assert_eq!((first.status, first.sent.len()), (200, 2));
    let second = rig.post("/v1/messages", &body, [Reply::writes(GREETING)]).await;
    assert!(second.sent[0].body.to_string().contains("[Note: an image"));
}
