//! Leaked markers name the flags that are missing, and only those.

use serde_json::Value;
use truetoken_testkit::{Reply, Server, Setup, Turn, Upstream};

use crate::rig::*;

const CALLS: &str = "--tool-call-parser kimi_k2";
const REASONING: &str = "--reasoning-parser kimi_k2";

type Fault = fn(Turn) -> Option<Reply>;

fn unparsed(turn: Turn) -> Option<Reply> {
    Some(Turn { content: turn.text(), ..Turn::default() }.delivered())
}

fn reasoning_inline(turn: Turn) -> Option<Reply> {
    let content = Turn { calls: Vec::new(), ..turn.clone() }.text();
    Some(Turn { reasoning: None, content, ..turn }.delivered())
}

/// A server that lacks a parser lacks it for turns that are cut, too.
fn lacking(setup: Setup, fault: Fault) -> Upstream {
    let upstream = setup.start();
    upstream.script(move |request| {
        let turn = Turn::for_request(request);
        let reply = fault(turn.clone()).unwrap_or_else(|| turn.written());
        if is_cut(request) { reply.labelled("length") } else { reply }
    });
    upstream
}

async fn fix(upstream: &Upstream) -> Value {
    sole(&probe(upstream).await, "markers-leak")["fix"].clone()
}

#[tokio::test]
async fn each_missing_parser_is_named() {
    let auto = "--enable-auto-tool-choice";
    let cases: [(_, Fault, _); 6] = [
        (Server::Sglang, unparsed, format!("SGLang with `{CALLS} {REASONING}`")),
        (Server::Sglang, leaked, format!("SGLang with `{CALLS}`")),
        (Server::Sglang, reasoning_inline, format!("SGLang with `{REASONING}`")),
        (Server::Vllm, leaked, format!("vLLM with `{auto} {CALLS}`")),
        (Server::Vllm, reasoning_inline, format!("vLLM with `{REASONING}`")),
        (Server::VllmWithoutParsers, |_| None, format!("vLLM with `{auto} {CALLS} {REASONING}`")),
    ];
    for (server, fault, restart) in cases {
        assert_eq!(fix(&lacking(Upstream::of(server), fault)).await, format!("Restart {restart}."));
    }
}

#[tokio::test]
async fn a_model_under_another_name_is_known_by_its_markup() {
    let setup = Upstream::of(Server::Sglang).names(&["default"]).reporting_path("/models/current");
    let report = probe(&lacking(setup, unparsed)).await;
    assert_says(&sole(&report, "markers-leak")["fix"], &format!("`{CALLS} {REASONING}`"));
    assert_eq!(report["targets"][0]["family"], "kimi-k2");
}

#[tokio::test]
async fn a_call_whose_markers_were_skipped_is_a_leak_too() {
    let upstream = lacking(Upstream::of(Server::Sglang), |turn| {
        let (name, arguments) = turn.calls.first()?;
        Some(
            Turn { content: format!("functions.{name}:0{arguments}"), calls: Vec::new(), ..turn }.delivered(),
        )
    });
    assert_says(&fix(&upstream).await, CALLS);
}

#[tokio::test]
async fn no_flag_is_named_where_the_parsers_are_seen_to_work() {
    let in_streams = faulty(Server::Sglang, |request, turn| leaked(turn).filter(|_| request.is_streamed()));
    let in_reasoning = faulty(Server::Vllm, |request, turn| {
        let calls = Turn { reasoning: None, ..turn.clone() }.text();
        let is_planted = !turn.calls.is_empty() && request.number.is_multiple_of(3);
        is_planted.then(|| Turn { reasoning: Some(calls), ..Turn::default() }.delivered())
    });
    for upstream in [in_streams, in_reasoning] {
        let fix = fix(&upstream).await;
        assert!(text(&fix).starts_with("Upgrade ") && !text(&fix).contains("--"), "{fix}");
    }
}

#[tokio::test]
async fn a_host_gets_advice_that_its_customer_can_follow() {
    assert_says(&fix(&lacking(Upstream::of(Server::OpenRouter), leaked)).await, "provider.only");
    assert_says(&fix(&lacking(Upstream::of(Server::OpenAi), leaked)).await, "If the server is SGLang");
}
