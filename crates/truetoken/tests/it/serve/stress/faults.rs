//! Whatever fails, a turn is right or a clear error.

use std::env;

use futures_util::stream;
use truetoken_testkit::{Server, Upstream, eventually, traffic};

use super::await_turns;
use crate::serve::rig::{Mode, Rig, block_on};

/// Each protocol of token mode, and chat mode with and without a server's parsers.
const SETUPS: [(Mode, Server); 8] = [
    (Mode::Tokens, Server::Vllm),
    (Mode::Tokens, Server::Sglang),
    (Mode::Tokens, Server::SglangIncremental),
    (Mode::Tokens, Server::LlamaCpp),
    (Mode::Chat, Server::Sglang),
    (Mode::Chat, Server::VllmWithoutParsers),
    (Mode::Chat, Server::OpenRouter),
    (Mode::Chat, Server::OpenAi),
];

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn under_seeded_faults_each_turn_is_right_or_a_clear_error() {
    let each = setting("TRUETOKEN_FAULT_TURNS", 400).div_ceil(SETUPS.len() as u64);
    let seed = setting("TRUETOKEN_FAULT_SEED", 0);
    let run = |place: u64, mode, server| {
        let rig =
            Rig::in_mode(mode, Upstream::of(server).without_record().start(), &["--stall-timeout", "0.5"]);
        eventually("the gateway has connected", || rig.health() == 200);
        let first = (seed << 32) + place * each;
        let mut tally =
            block_on(traffic::run(rig.gateway.url(), &rig.upstream, stream::iter(first..first + each), 4));
        await_turns(&rig, 0);
        let resumes = rig.metric("truetoken_resumes_total", &[]) as usize;
        assert_eq!(resumes > 0, mode == Mode::Tokens, "{server:?}");
        tally.insert("resumed", resumes);
        assert!(!rig.gateway.log().contains("panicked"));
        tally
    };
    let mut total = traffic::Tally::new();
    // Side by side, since much of the time goes in waiting out stalls.
    std::thread::scope(|scope| {
        let runs =
            (0..).zip(SETUPS).map(|(place, (mode, server))| scope.spawn(move || run(place, mode, server)));
        for run in Vec::from_iter(runs) {
            run.join()
                .unwrap()
                .into_iter()
                .for_each(|(kind, count)| *total.entry(kind).or_default() += count);
        }
    });
    println!("{total:#?}");
    assert!(total["right"] > total["turns"] / 4 && total["errors"] > total["turns"] / 4);
}
