//! How sure the probe is, over many seeded runs, and where it spends its trials.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use truetoken_probe::{Costly, Options, Probe};
use truetoken_testkit::Server;

use crate::rig::*;

#[tokio::test]
async fn a_healthy_server_gets_no_finding_in_100_runs() {
    let upstream = capable(Server::Sglang);
    for seed in 0..100 {
        let mut chance = StdRng::seed_from_u64(seed);
        plant_with_cache(&upstream, move |request, turn| {
            stray(request, turn).filter(|_| chance.random_bool(0.1))
        });
        let report = seeded_run(&upstream, Options::default()).await;
        assert_eq!(kinds(&report), [""; 0], "seed {seed}");
        assert_eq!(report["passed"], true);
        let skipped =
            list(&report["targets"][0]["checks"]).iter().filter(|check| check["result"] == "not-applicable");
        assert_eq!(skipped.map(|check| text(&check["name"])).collect::<Vec<_>>(), ["template"]);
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
        let report = seeded_run(&upstream, cheap()).await;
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
    let flaky = capable(Server::OpenAi);
    plant_with_cache(&flaky, move |_, turn| dropped(turn).filter(|_| chance.random_bool(0.05)));
    let mut options = Options::default();
    options.costly = Costly::Everywhere;
    options.long_prompt_tokens = 1000.try_into().ok();
    for (upstream, is_healthy) in [(capable(Server::OpenAi), true), (flaky, false)] {
        let probe = Probe::new(targets(&[&upstream], &[]).await.unwrap(), options.clone());
        let (usual, most) = probe.requests();
        assert_eq!(upstream.requests().len(), 0);
        let report = json(&probe.run(&|_, _| {}).await.unwrap());
        let sent = upstream.requests().len();
        assert_eq!(report["targets"][0]["requests"], sent);
        assert!(sent <= most && (!is_healthy || sent.abs_diff(usual) <= 2), "{sent} of {usual} to {most}");
    }
}
