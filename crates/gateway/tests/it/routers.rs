//! Behind routers, which hide their workers and keep a session on one of them.

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Upstream};
use truetoken_turn::{ModeChoice, Policy};

use crate::rig::*;

/// SGLang behind a router that does not say how long its context is.
fn behind(server: Server, owner: &'static str) -> Upstream {
    let list = json!({"data": [{"id": Upstream::MODEL, "owned_by": owner}]});
    Upstream::of(server)
        .context(1000)
        .without_tokenize()
        .answering("/v1/models", move |_| list.to_string())
        .start()
}

#[tokio::test]
async fn token_mode_finds_a_limit_that_fits_a_hidden_context() {
    for owner in ["local", "self_hosted"] {
        let rig = Rig::new(behind(Server::Sglang, owner), ModeChoice::Auto).await;
        let answer = rig.ask(&question(json!({}))).await;
        assert_eq!(answer.sent[0].route, "/generate");
        assert_eq!(answer.message()["content"], "Hi.");

        let too_long = json!({"messages": [{"role": "user", "content": "x".repeat(1000)}]});
        assert_eq!(rig.ask(&too_long).await.body["error"]["code"], "context_length_exceeded");
    }
}

#[tokio::test]
async fn a_context_that_the_operator_states_saves_the_search() {
    let upstream = behind(Server::Sglang, "local");
    let mut connector = connector(&upstream, ModeChoice::Auto);
    connector.context = Some(1000);
    let rig = Rig::with(connector, upstream, Policy::default()).await;
    let answer = rig.ask(&question(json!({}))).await;
    assert_eq!((answer.status, answer.sent.len()), (200, 1));
}

#[tokio::test]
async fn another_server_with_such_a_list_is_not_taken_for_a_router() {
    let rig = Rig::new(behind(Server::OpenAi, "local"), ModeChoice::Auto).await;
    assert!(rig.ask(&question(json!({}))).await.sent[0].is_chat());
}

async fn session_key(rig: &Rig, messages: &[&str], session: Option<&str>) -> Option<String> {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Value =
        roles.zip(messages).map(|(role, text)| json!({"role": role, "content": text})).collect();
    let mut request =
        rig.client.post(format!("{}/v1/chat/completions", rig.url)).json(&json!({"messages": messages}));
    if let Some(id) = session {
        request = request.header("x-claude-code-session-id", id);
    }
    rig.upstream.replies([Reply::writes(GREETING)]);
    request.send().await.unwrap();
    let headers = &rig.upstream.requests()[0].headers;
    assert_eq!(headers.get("x-session-id"), headers.get("x-smg-routing-key"));
    Some(headers.get("x-session-id")?.to_str().unwrap().into())
}

#[tokio::test]
async fn the_session_key_follows_the_clients_id_or_else_the_opening() {
    for mode in [ModeChoice::Tokens, ModeChoice::Chat] {
        let rig = Rig::new(Upstream::of(Server::Vllm).start(), mode).await;
        let key = async |messages, session| session_key(&rig, messages, session).await.unwrap();
        assert_eq!(key(&["A"], None).await, key(&["A", "Hi.", "More."], None).await);
        assert_ne!(key(&["A"], None).await, key(&["B"], None).await);
        assert_eq!(key(&["A"], Some("1")).await, key(&["B"], Some("1")).await);
        assert_ne!(key(&["A"], Some("1")).await, key(&["A"], Some("2")).await);
    }
    let hosted = Rig::new(Upstream::of(Server::OpenRouter).start(), ModeChoice::Chat).await;
    assert_eq!(session_key(&hosted, &["A"], Some("1")).await, None);
}

#[tokio::test]
async fn a_field_that_the_router_would_drop_is_never_lost_without_a_word() {
    for (owner, field, is_dropped) in [
        ("self_hosted", json!({"logit_bias": {"5": 1}}), true),
        ("self_hosted", json!({"cache_salt": "a"}), false),
        ("local", json!({"cache_salt": "a"}), true),
    ] {
        let rig = Rig::new(behind(Server::Sglang, owner), ModeChoice::Auto).await;
        let answer = rig.ask(&question(field)).await;
        assert_eq!([answer.sent[0].is_chat(), answer.fallback().is_some()], [is_dropped; 2]);
    }
}
