//! What is no fault of the server: a model's choice, a missing feature, a wrong name, a busy moment.

use std::time::Duration;

use truetoken_probe::{Costly, Options, Probe};
use truetoken_testkit::{Fault, Field, Reply, Server, Turn, Upstream, toy_plain};
use truetoken_turn::Endpoint;

use crate::rig::*;

#[tokio::test]
async fn every_check_passes_on_each_healthy_server() {
    for server in Server::WITH_CHAT.into_iter().filter(|&server| server != Server::Moonshot) {
        let mut options = Options::default();
        options.costly = Costly::Everywhere;
        options.long_prompt_tokens = 2000.try_into().ok();
        let report = json(&report(&capable(server), options).await);
        // OpenRouter's card says that the model takes only text.
        let left_out = ["template", if server == Server::OpenRouter { "image" } else { "" }];
        let checks = list(&report["targets"][0]["checks"]).iter();
        for check in checks.filter(|check| !left_out.contains(&text(&check["name"]))) {
            assert_eq!(check["result"], "pass", "{server:?}: {check}");
        }
        assert_eq!(report["passed"], true);
    }
}

#[tokio::test]
async fn moonshots_declared_limits_do_not_apply_and_its_strictness_is_reported() {
    let report = probe(&healthy(Server::Moonshot)).await;
    assert_eq!(kinds(&report), ["reasoning-history", "request-rejected", "wire-shape"]);
    for name in ["call-required", "call-named"] {
        assert_eq!(check(&report, name)["result"], "not-applicable");
        assert_says(&check(&report, name)["note"], "tool_choice");
    }
}

#[tokio::test]
async fn a_small_model_without_tools_or_reasoning_has_no_fault() {
    for server in [Server::LlamaCpp, Server::VllmWithoutParsers] {
        let upstream = Upstream::of(server).model(toy_plain()).names(&["smol"]).start();
        upstream.script(|request| match request.number % 7 {
            _ if is_cut(request) => Reply::fields([Field::Content("One, two".into())]).labelled("length"),
            _ if request.body["response_format"].is_object() => Turn::for_request(request).delivered(),
            5 => Reply::fields([Field::Content(String::new())]),
            6 => Reply::fields([Field::Content("I like it. ".repeat(50))]).labelled("length"),
            _ => Reply::fields([Field::Content("I am a helpful assistant.".into())]),
        });
        let report = probe(&upstream).await;
        assert_eq!(kinds(&report), [""; 0]);
        assert_eq!(check(&report, "answer")["result"], "otherwise");
        for name in ["reasoning", "call", "call-required", "agent-loop"] {
            assert_eq!(check(&report, name)["result"], "not-applicable", "{name}");
        }
    }
}

#[tokio::test]
async fn a_count_that_ignores_the_prompt_proves_nothing() {
    let upstream = Upstream::of(Server::Vllm).start();
    upstream.script(|request| Turn::for_request(request).written().prompted_with(10));
    assert_eq!(check(&probe(&upstream).await, "reasoning-kept")["result"], "not-applicable");
}

#[tokio::test]
async fn a_rate_limit_is_waited_out() {
    let busy = || Reply::error(429, "Slow down").with_header("Retry-After", "0");
    let upstream = faulty(Server::OpenRouter, move |request, _| request.number.is_multiple_of(20).then(busy));
    assert_eq!(probe(&upstream).await["passed"], true);
}

#[tokio::test]
async fn a_run_that_is_cut_short_keeps_its_results_and_does_not_pass() {
    let upstream = faulty(Server::OpenRouter, |request, _| {
        (request.number > 60).then(|| Reply::error(402, "No credit"))
    });
    let report = report(&upstream, Options::default()).await;
    assert!(report.to_terminal(false).starts_with("INCOMPLETE"));
    let report = json(&report);
    assert_eq!((kinds(&report).len(), &report["passed"]), (0, &false.into()));
    assert_says(&report["targets"][0]["interrupted"], "No credit");
    assert_eq!(check(&report, "call")["result"], "pass");
    assert!(upstream.requests().len() < 100);
}

#[tokio::test]
async fn a_server_that_stalls_does_not_cost_a_timeout_for_every_trial() {
    let upstream = faulty(Server::Vllm, |request, turn| {
        request.is_streamed().then(|| turn.written().then(Fault::Stall))
    });
    let mut targets = targets(&[&upstream], &[]).await.unwrap();
    targets[0].server.endpoint =
        Endpoint::new(&upstream.url(), None).unwrap().with_stall_timeout(Duration::from_secs(1));
    let report = json(&run(targets, Options::default()).await);
    assert_says(&sole(&report, "wire-shape")["symptom"], "goes silent");
    assert!(upstream.requests().len() < 100);
}

#[tokio::test]
async fn a_wrong_name_is_one_message() {
    let names = ["a/first", "moonshotai/kimi-k2.5", "z/last"];
    for server in [Server::LlamaCpp, Server::OpenRouter] {
        let upstream = started(Upstream::of(server).names(&names), |_, _| None);
        let error = match targets(&[&upstream], &["kimi-k25"]).await {
            Ok(targets) => Probe::new(targets, Options::default()).run(&|_, _| {}).await.unwrap_err(),
            Err(error) => error,
        };
        let advice =
            "does not serve kimi-k25; give --served-model one of moonshotai/kimi-k2.5, a/first, z/last";
        assert_eq!(error.to_string(), format!("{} {advice}", upstream.url()));
        assert!(upstream.requests().len() <= 1);
        assert!(targets(&[&upstream], &[]).await.unwrap_err().to_string().contains("serves several models"));
    }
}
