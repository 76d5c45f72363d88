//! One run on an own server and OpenRouter, and servers that come late.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

use serde_json::json;
use truetoken_testkit::{Reply, Server, Upstream, eventually};

use super::rig::{ANSWER, Ended, Rig, routed};

/// An own server under an alias, and OpenRouter, where a turn costs $0.25.
fn own_and_router(prompts: usize) -> (Rig, Upstream) {
    let rig = Rig::with(Upstream::of(Server::Sglang).names(&["kimi"]).start());
    rig.prompts((0..prompts).map(|number| json!(format!("Prompt {number}"))));
    let names = ["moonshotai/kimi-k2.5", "moonshotai/kimi-k2.6"];
    let router = Upstream::of(Server::OpenRouter).names(&names).key("sk-or").start();
    router.replies([routed("A", json!({"reasoning": "Hm", "content": "Yes"}), "stop", 7)]);
    (rig, router)
}

fn on_both(rig: &Rig, router: &Upstream, flags: &str) -> Command {
    let url = router.url();
    let mut command = rig.generator(&format!("--upstream {url} --served-model moonshotai/kimi-k2.5 {flags}"));
    command.env("TRUETOKEN_UPSTREAM_KEY", "sk-or");
    command
}

#[test]
fn each_kind_of_server_gets_its_own_requests_and_only_its_own_key() {
    let (rig, router) = own_and_router(40);
    let report = Ended::of(&mut on_both(&rig, &router, "--quantizations int4 --concurrency 4")).succeeded();
    rig.assert_rows(40);
    let [own, routed] = [&rig.upstream, &router].map(Upstream::requests);
    assert!(own.len() >= 2 && routed.len() >= 2);
    assert!(own.iter().all(|request| !request.headers.contains_key("authorization")));
    assert!(own.iter().all(|request| !request.prompt_ids.is_empty() && request.body["provider"].is_null()));
    assert!(routed.iter().all(|request| request.body["provider"] == json!({"quantizations": ["int4"]})));
    assert_eq!(report["cost"], 0.25 * routed.len() as f64);
    assert_eq!(rig.rows().iter().filter(|row| row["origin"] == "sampled").count(), own.len());

    // Either can go on alone, under its name for the model.
    rig.prompts((0..42).map(|number| json!(format!("Prompt {number}"))));
    rig.generate("--limit 1").succeeded();
    let words = format!(
        "generate prompts.jsonl --out run --served-model moonshotai/kimi-k2.5 --upstream {}",
        router.url()
    );
    let mut alone = rig.truetoken(&words);
    Ended::of(alone.arg("--model").arg(rig.upstream.model()).env("TRUETOKEN_UPSTREAM_KEY", "sk-or"))
        .succeeded();
    rig.assert_rows(42);
}

#[test]
fn an_own_server_has_a_numbered_key_and_finishes_what_the_budget_leaves() {
    let (rig, router) = own_and_router(60);
    let keyed = Upstream::of(Server::Sglang).names(&["kimi"]).key("sk-own").start_in_place_of(&rig.upstream);
    keyed.replies([Reply::writes(ANSWER).after(Duration::from_millis(30))]);
    Ended::of(&mut on_both(&rig, &router, "")).failed("TRUETOKEN_UPSTREAM_KEY_2");

    let mut command = on_both(&rig, &router, "--budget 1.1 --price 0,1000 --max-tokens 250 --concurrency 4");
    let report = Ended::of(command.env("TRUETOKEN_UPSTREAM_KEY_2", "sk-own")).succeeded();
    assert_eq!([&report["cost"], &report["stop"]], [&json!(1.0), &json!(null)]);
    assert_eq!([router.requests().len(), keyed.requests().len()], [4, 56]);
    rig.assert_rows(60);
}

#[test]
fn a_model_that_the_router_lists_as_another_is_refused() {
    let (rig, router) = own_and_router(1);
    let _other =
        Upstream::of(Server::Sglang).names(&["moonshotai/Kimi-K2.6"]).start_in_place_of(&rig.upstream);
    Ended::of(&mut on_both(&rig, &router, "")).failed("the upstreams serve different models");
}

#[test]
fn the_only_server_is_waited_for() {
    let rig = Rig::with(Upstream::of(Server::Sglang).absent());
    rig.prompts([json!("Hello")]);
    rig.generate("--wait=0").failed("--wait=SECONDS");

    let mut child = rig.generator("").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("waiting up to 60s for a server")));
    rig.upstream.come_up();
    assert!(child.wait().unwrap().success());
    rig.assert_rows(1);
}

#[test]
fn a_server_that_comes_late_costs_no_turn_and_then_shares_the_work() {
    let (rig, router) = own_and_router(400);
    rig.upstream.go_down();
    let slow = routed("A", json!({"reasoning": "Hm", "content": "Yes"}), "stop", 7);
    router.replies([slow.after(Duration::from_millis(300))]);
    let mut command = on_both(&rig, &router, "--retries 0 --concurrency 4");
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the router is at work", || router.requests().len() > 4);
    rig.upstream.come_up();
    assert!(child.wait().unwrap().success());
    rig.assert_rows(400);
    assert!(!rig.upstream.requests().is_empty() && rig.lines("run/failures").is_empty());
}
