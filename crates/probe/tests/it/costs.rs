//! Long prompts go only where they are free or asked for, and take no more than was stated.

use std::time::Duration;

use truetoken_probe::{Costly, Options, Probe, Target};
use truetoken_testkit::{Fault, Request, Server, Upstream};
use truetoken_turn::Endpoint;

use crate::rig::*;

fn long_requests(upstream: &Upstream) -> Vec<Request> {
    upstream.requests().into_iter().filter(|request| request.body.to_string().len() > 4000).collect()
}

fn briefly(costly: Costly) -> Options {
    let mut options = Options::default();
    options.trials = 1.try_into().unwrap();
    options.costly = costly;
    options
}

async fn with_key(upstream: &Upstream, key: Option<&str>) -> Vec<Target> {
    let endpoint = Endpoint::new(&upstream.url(), key).unwrap();
    Target::pair(vec![truetoken_turn::Server::detect(endpoint, None).await.unwrap()], &[]).unwrap()
}

#[tokio::test]
async fn a_server_that_may_charge_gets_no_long_prompt_unasked() {
    let cases = [
        (Server::Vllm, None, briefly(Costly::WhereFree), true),
        (Server::Vllm, None, briefly(Costly::Nowhere), false),
        // Many a host runs a stock engine.
        (Server::Vllm, Some("sk-of-a-host"), briefly(Costly::WhereFree), false),
        // A proxy may hold the key.
        (Server::OpenAi, None, briefly(Costly::WhereFree), false),
        (Server::OpenRouter, None, briefly(Costly::WhereFree), false),
        (Server::OpenRouter, None, briefly(Costly::Everywhere), true),
        (Server::OpenRouter, None, only(&["long-prompt"]), true),
    ];
    for (server, key, options, sends) in cases {
        let upstream = capable(server);
        let probe = Probe::new(with_key(&upstream, key).await, options);
        assert_eq!(probe.costs().iter().any(|cost| cost.runs), sends, "{server:?}");
        let report = json(&probe.run(&|_, _| {}).await.unwrap());
        assert_eq!(!long_requests(&upstream).is_empty(), sends, "{server:?}");
        assert_eq!(text(&check(&report, "long-prompt")["note"]).contains("-costly"), !sends);
    }
}

#[tokio::test]
async fn the_stated_tokens_are_those_of_the_requests_that_follow() {
    let upstream = capable(Server::Vllm);
    let probe = Probe::new(targets(&[&upstream], &[]).await.unwrap(), only(&["long-prompt", "prefix-cache"]));
    let [cost] = &probe.costs()[..] else { panic!("one target has one cost") };
    assert!(
        cost.statement().contains("about 38,000 prompt tokens, and up to 150,000"),
        "{}",
        cost.statement()
    );
    probe.run(&|_, _| {}).await.unwrap();
    // Each word of these prompts is a token, and so is each full stop.
    let sent = long_requests(&upstream)
        .iter()
        .map(|request| request.body["messages"].to_string())
        .collect::<String>();
    let tokens = sent.matches([' ', '.']).count();
    assert!(
        tokens.abs_diff(cost.prompt_tokens) < cost.prompt_tokens / 50,
        "{tokens} of {}",
        cost.prompt_tokens
    );
}

#[tokio::test]
async fn a_context_without_room_for_an_agent_is_said_and_not_tried() {
    let upstream = started(Upstream::of(Server::Vllm).context(2048), |_, _| None);
    let report = json(&report(&upstream, only(&["agent-prompt"])).await);
    assert_says(&check(&report, "agent-prompt")["note"], "no room for a prompt of 3,000 tokens");
    assert!(long_requests(&upstream).is_empty());
}

#[tokio::test]
async fn a_server_that_reads_slowly_has_no_fault_and_gets_one_long_prompt() {
    let upstream = faulty(Server::Vllm, |request, _| {
        let is_long = request.body.to_string().len() > 4000;
        is_long.then(|| truetoken_testkit::Reply::fields([]).then(Fault::Stall))
    });
    let mut targets = targets(&[&upstream], &[]).await.unwrap();
    targets[0].server.endpoint =
        targets[0].server.endpoint.clone().with_stall_timeout(Duration::from_secs(2));
    let report = json(&run(targets, only(&["long-prompt"])).await);
    assert_eq!(report["passed"], true);
    assert_says(&check(&report, "long-prompt")["note"], "--stall-timeout");
    assert_eq!(long_requests(&upstream).len(), 1);
}
