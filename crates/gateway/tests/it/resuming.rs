//! In token mode, a turn whose upstream breaks off goes on from the ids that have arrived.

use std::time::Duration;

use serde_json::json;
use truetoken_testkit::{
    Fault, Reply, Server, Turn, Upstream,
    traffic::{Api, Heard},
};
use truetoken_turn::{ModeChoice, Policy};

use crate::rig::*;

fn whole_turn() -> Turn {
    let call = ("glob".into(), r#"{"pattern": "北"}"#.into());
    Turn { reasoning: Some("A 🦀.".into()), content: "Café.".into(), calls: vec![call] }
}

async fn stream(rig: &Rig, api: Api) -> Heard {
    Heard::read(api, api.request(&rig.client, &rig.url, "Go.", true).send().await.unwrap()).await
}

#[track_caller]
fn assert_whole(heard: &Heard) {
    assert_eq!((&heard.error, heard.turn.text()), (&None, whole_turn().text()));
}

#[tokio::test]
async fn a_break_after_any_id_doubles_and_loses_nothing() {
    let text = whole_turn().text();
    let faults = [Fault::Close, Fault::Cut, Fault::Error("The engine died.".into())];
    for server in [Server::Vllm, Server::Sglang, Server::SglangIncremental, Server::LlamaCpp] {
        let rig = Rig::new(Upstream::of(server).start(), ModeChoice::Tokens).await;
        let ids = rig.upstream.encode(&text);
        let opening = rig.upstream.encode("<think>")[0];
        for count in 0..=ids.len() {
            let text = text.clone();
            let fault = faults[count % 3].clone();
            rig.upstream.script(move |request| {
                let written = request.prompt_ids.iter().rev().position(|&id| id == opening).unwrap();
                match request.number {
                    0 => Reply::writes(&text).only_ids(0..count).then(fault.clone()),
                    _ => Reply::writes(&text).only_ids(written..usize::MAX),
                }
            });
            println!("{server:?}, after {count} ids");
            assert_whole(&stream(&rig, Api::ALL[count / 3 % 3]).await);
            assert_eq!(rig.upstream.answered(), 2);
        }
        assert_eq!(rig.metric("truetoken_resumes_total").await, ids.len() as f64 + 1.0);
        assert_eq!(rig.metric("truetoken_repairs_total").await, 0.0);
    }
}

/// Streams a turn whose server goes down after its reasoning, and then does `meanwhile`.
async fn across_a_crash<T>(rig: &Rig, meanwhile: impl FnOnce() -> T) -> Heard {
    let text = whole_turn().text();
    let (reasoning, rest) = text.split_at(text.find("</think>").unwrap());
    rig.upstream.replies([Reply::writes(reasoning).then(Fault::Stall), Reply::writes(rest)]);
    let response = Api::Chat.request(&rig.client, &rig.url, "Go.", true).send().await.unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;
    rig.upstream.go_down();
    tokio::time::sleep(Duration::from_millis(300)).await;
    let _kept = meanwhile();
    Heard::read(Api::Chat, response).await
}

#[tokio::test]
async fn a_turn_waits_for_a_server_that_restarts() {
    let rig = Rig::new(Upstream::of(Server::Sglang).start(), ModeChoice::Tokens).await;
    assert_whole(&across_a_crash(&rig, || rig.upstream.come_up()).await);
}

#[tokio::test]
async fn other_weights_never_finish_the_turn() {
    let rig = Rig::new(Upstream::of(Server::Sglang).start(), ModeChoice::Tokens).await;
    let other = Upstream::of(Server::Sglang).reporting_path("/models/other");
    let heard = across_a_crash(&rig, || other.start_in_place_of(&rig.upstream)).await;
    assert!(heard.error.unwrap().contains("another model"));
}

#[tokio::test]
async fn the_wait_has_an_end() {
    let upstream = Upstream::of(Server::Sglang).start();
    let mut policy = Policy::default();
    policy.resume_timeout = Duration::from_millis(100);
    let rig = Rig::with(connector(&upstream, ModeChoice::Tokens), upstream, policy).await;
    assert!(across_a_crash(&rig, || {}).await.error.unwrap().contains("broke off"));
}

#[tokio::test]
async fn a_request_that_breaks_its_server_every_time_is_given_up() {
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Tokens).await;
    let answer = rig.chat(&question(json!({})), [Reply::writes(GREETING).then(Fault::Cut)]).await;
    assert_eq!((answer.status, answer.sent.len()), (502, 3));
}
