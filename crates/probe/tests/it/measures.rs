//! Speed, speculation and cost.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use serde_json::json;
use truetoken_testkit::{Server, Upstream};

use crate::rig::*;

#[tokio::test]
async fn vllms_acceptance_is_that_of_the_run_alone_and_the_drafter_is_not_blamed() {
    let readings = AtomicUsize::new(0);
    let setup = Upstream::of(Server::VllmSpeculative).answering("/metrics", move |_| {
        let since = readings.fetch_add(1, Ordering::SeqCst);
        let counters = [("drafts", 100), ("draft_tokens", 300), ("accepted_tokens", 180), ("accepted_tokens_per_pos", 7)];
        let samples = counters.iter().flat_map(|(name, growth)| {
            (0..2).map(move |engine| {
                let name = format!("vllm:spec_decode_num_{name}");
                format!("# TYPE {name}_total counter\n{name}_total{{engine=\"{engine}\"}} {}.0\n{name}_created 1.7e+09\n", 5000 + since * growth)
            })
        });
        samples.collect()
    });
    let report = probe(&started(setup, |_, turn| dropped(turn))).await;
    let expected = json!({"algorithm": null, "acceptance_length": 2.8, "acceptance_rate": 0.6});
    assert_eq!(report["targets"][0]["speculation"], expected);
    assert_says(&sole(&report, "empty-turn")["cause"], "Nothing points at the drafter");
}

#[tokio::test]
async fn sglang_tells_its_speculation_if_it_has_any() {
    let infos = [
        (
            json!({"speculative_algorithm": "EAGLE3", "internal_states": [{"avg_spec_accept_length": 2.5}]}),
            true,
        ),
        (json!({"speculative_algorithm": null, "internal_states": [{}]}), false),
    ];
    for (info, speculates) in infos {
        let setup = Upstream::of(Server::Sglang).answering("/server_info", move |_| info.to_string());
        let text = report(&started(setup, |_, _| None), only(&["answer"])).await.to_terminal(false);
        assert_eq!(text.contains("Speculation EAGLE3, acceptance length 2.50"), speculates, "{text}");
        assert_eq!(text.contains("Speculation"), speculates);
    }
}

#[tokio::test]
async fn the_first_token_is_not_the_empty_first_event_and_cost_is_summed() {
    let pace = Duration::from_millis(30);
    let upstream = faulty(Server::OpenRouter, move |_, turn| Some(turn.written().paced(pace)));
    let report = json(&report(&upstream, only(&["answer"])).await);
    let target = &report["targets"][0];
    // A comment and the role come before any text, and three more events after the first.
    assert!(target["speed"]["first_token_seconds"].as_f64().unwrap() >= 3.0 * pace.as_secs_f64());
    assert!(target["speed"]["tokens_per_second"].as_f64().unwrap() > 0.0);
    assert!(target["cost"].as_f64().unwrap() > 10.0 * 50e-6);
}
