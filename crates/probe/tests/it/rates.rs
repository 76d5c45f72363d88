//! How sure the probe is, over many seeded runs, and where it spends its trials.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::Value;
use truetoken_probe::{Options, Probe};
use truetoken_testkit::{Server, Turn, Upstream};

use crate::rig::*;

/// One request at a time, so that a seed decides the whole run.
async fn seeded_run(upstream: &Upstream) -> Value {
    let mut options = Options::default();
    options.concurrency = 1.try_into().unwrap();
    json(&report(upstream, options).await)
}

#[tokio::test]
async fn a_healthy_server_gets_no_finding_in_100_runs() {
    let upstream = healthy(Server::Sglang);
    for seed in 0..100 {
        let mut chance = StdRng::seed_from_u64(seed);
        // Like a real model, this one now and then answers where a call was wanted.
        plant(&upstream, move |request, turn| {
            let strays = request.body["tool_choice"] == "auto" && chance.random_bool(0.1);
            strays.then(|| Turn { content: "Which one?".into(), calls: Vec::new(), ..turn }.written())
        });
        let report = seeded_run(&upstream).await;
        assert_eq!(kinds(&report), [""; 0], "seed {seed}");
        assert_eq!(report["passed"], true);
    }
}

#[tokio::test]
async fn a_server_that_drops_four_streamed_calls_in_five_is_caught_in_100_runs() {
    let upstream = healthy(Server::Sglang);
    let mut caught = 0;
    for seed in 0..100 {
        let mut chance = StdRng::seed_from_u64(seed);
        plant(&upstream, move |request, turn| {
            dropped(turn).filter(|_| request.is_streamed() && chance.random_bool(0.8))
        });
        let report = seeded_run(&upstream).await;
        caught +=
            usize::from(kinds(&report) == ["empty-turn"] && report["findings"][0]["streaming_only"] == true);
    }
    assert!(caught >= 99, "{caught} of 100");
}

#[tokio::test]
async fn only_an_unclear_check_gets_more_trials() {
    let mut adds = 0;
    let upstream = faulty(Server::Vllm, move |_, turn| {
        adds += usize::from(turn.calls.first()?.0 == "add");
        (adds == 3 && turn.calls[0].0 == "add").then(|| dropped(turn))?
    });
    let report = probe(&upstream).await;
    let trials = |name| check(&report, name)["streamed"]["passed"]["trials"].clone();
    assert_eq!([trials("schema"), trials("call")], [16, 4]);
    // One failure in one mode is no sign that the other is spared.
    assert_eq!(sole(&report, "empty-turn")["streaming_only"], false);
    assert_eq!(check(&report, "schema")["modes_differ"], false);
}

#[tokio::test]
async fn the_stated_number_of_requests_holds() {
    let mut chance = StdRng::seed_from_u64(0);
    let flaky = faulty(Server::OpenRouter, move |_, turn| dropped(turn).filter(|_| chance.random_bool(0.05)));
    for (upstream, is_healthy) in [(healthy(Server::OpenRouter), true), (flaky, false)] {
        let probe = Probe::new(targets(&[&upstream], &[]).await.unwrap(), Options::default());
        let (usual, most) = probe.requests();
        assert_eq!(upstream.requests().len(), 0);
        let report = json(&probe.run(&|_, _| {}).await.unwrap());
        let sent = upstream.requests().len();
        assert_eq!(report["targets"][0]["requests"], sent);
        assert!(sent <= most && (!is_healthy || sent.abs_diff(usual) <= 2), "{sent} of {usual} to {most}");
    }
}
