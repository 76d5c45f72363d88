//! Which of an upstream's models answers.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Setup, Upstream};
use truetoken_turn::{ModeChoice, Policy};

use crate::rig::*;

/// Longer than a server must be silent for to be asked about itself again.
const IDLE: Duration = Duration::from_millis(2100);

async fn serving(name: &str, setup: Setup, mode: ModeChoice) -> Rig {
    let upstream = setup.start();
    let mut connector = connector(&upstream, mode);
    connector.served_model = Some(name.into());
    Rig::with(connector, upstream, Policy::default()).await
}

fn list(owner: &str, has_adapter: bool) -> String {
    let mut cards = vec![json!({"id": "base", "owned_by": owner, "max_model_len": 8192})];
    if has_adapter {
        cards.push(json!({"id": "sql", "owned_by": owner, "parent": "base", "root": "/adapters/sql"}));
    }
    json!({"data": cards}).to_string()
}

#[tokio::test]
async fn a_listed_name_is_answered_by_its_own_model_and_any_other_by_the_served_one() {
    let rig = serving("A", Upstream::of(Server::Vllm).names(&["A", "B"]), ModeChoice::Auto).await;
    for (asked, answering) in [("A", "A"), ("B", "B"), ("claude-sonnet-4-5", "A")] {
        let answer = rig.ask(&question(json!({"model": asked}))).await;
        assert_eq!([&answer.sent[0].body["model"], &answer.body["model"]], [answering; 2]);
        // A's ids would mean nothing to B.
        assert_eq!(answer.sent[0].is_chat(), answering == "B");
    }
}

#[tokio::test]
async fn a_hosts_other_models_are_refused_since_the_operator_pays() {
    let rig = serving("A", Upstream::of(Server::OpenRouter).names(&["A", "B"]), ModeChoice::Chat).await;
    let answer = rig.ask(&question(json!({"model": "B"}))).await;
    assert_eq!((answer.status, &answer.body["error"]["param"]), (400, &json!("model")));
    assert!(answer.sent.is_empty());
}

#[tokio::test]
async fn sglang_is_asked_for_an_adapter_in_the_way_that_each_route_reads() {
    for (mode, field, expected) in
        [(ModeChoice::Tokens, "lora_path", "sql"), (ModeChoice::Chat, "model", "base:sql")]
    {
        let setup = Upstream::of(Server::Sglang).answering("/v1/models", |_| list("sglang", true));
        let rig = Rig::new(setup.start(), mode).await;
        for name in ["sql", "base:sql"] {
            assert_eq!(rig.ask(&question(json!({"model": name}))).await.sent[0].body[field], expected);
        }
        assert_ne!(rig.ask(&question(json!({"model": "base"}))).await.sent[0].body[field], expected);
    }
}

#[tokio::test]
async fn an_adapter_that_appears_later_is_served_and_no_turn_fails_for_it() {
    let is_loaded = Arc::new(AtomicBool::new(false));
    let has_adapter = Arc::clone(&is_loaded);
    let setup = Upstream::of(Server::Vllm).names(&["base", "sql"]);
    let setup = setup.answering("/v1/models", move |_| list("vllm", has_adapter.load(Ordering::SeqCst)));
    let rig = Rig::new(setup.start(), ModeChoice::Tokens).await;
    is_loaded.store(true, Ordering::SeqCst);
    tokio::time::sleep(IDLE).await;

    let until_served = async {
        loop {
            let answer = rig.ask(&question(json!({"model": "sql"}))).await;
            assert_eq!(answer.status, 200);
            if answer.sent[0].body["model"] == "sql" {
                break;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), until_served).await.unwrap();
}

#[tokio::test]
async fn a_turn_does_not_wait_while_the_list_is_checked_again() {
    let (release, held) = mpsc::channel();
    release.send(()).unwrap();
    let held = Mutex::new(held);
    let setup = Upstream::of(Server::Vllm).names(&["base"]).answering("/v1/models", move |_| {
        _ = tokio::task::block_in_place(|| held.lock().unwrap().recv());
        list("vllm", false)
    });
    let rig = Rig::new(setup.start(), ModeChoice::Tokens).await;
    tokio::time::sleep(IDLE).await;
    let answer = rig.ask(&question(json!({}))).await;
    drop(release);
    assert_eq!(answer.message()["content"], "Hi.");
}

fn call_ids(sent: &Value) -> [&Value; 2] {
    [&sent["messages"][1]["tool_calls"][0]["id"], &sent["messages"][2]["tool_call_id"]]
}

/// Runs two rounds, and gives the ids in the second's history and the count of `tool-id` repairs.
async fn second_round(setup: Setup) -> (Value, f64) {
    let rig = Rig::new(setup.names(&["our-model"]).start(), ModeChoice::Chat).await;
    let call =
        json!({"id": "its-own-7", "type": "function", "function": {"name": "glob", "arguments": "{}"}});
    let reply = json!({"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]});
    let mut body = question(json!({"tools": [glob()]}));
    let turn = rig.chat(&body, [Reply::json(200, &reply)]).await.message().clone();
    let result = json!({"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "a.rs"});
    body["messages"].as_array_mut().unwrap().extend([turn, result]);
    let answer = rig.ask(&body).await;
    (json!(call_ids(&answer.sent[0].body)), rig.metric("truetoken_repairs_total{kind=\"tool-id\"").await)
}

#[tokio::test]
async fn an_unknown_model_gets_back_the_ids_that_it_issued() {
    assert_eq!(second_round(Upstream::of(Server::OpenAi)).await, (json!(["its-own-7", "its-own-7"]), 0.0));
}

#[tokio::test]
async fn the_family_is_learned_from_sglangs_parsers() {
    let info = json!({"model_path": "/models/ours", "tool_call_parser": "kimi_k2"});
    let setup = Upstream::of(Server::Sglang).answering("/model_info", move |_| info.to_string());
    assert_eq!(second_round(setup).await, (json!(["functions.glob:0", "functions.glob:0"]), 0.0));
}
