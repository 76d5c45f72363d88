//! Servers that are busy, broken or gone.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::json;
use truetoken_testkit::{Fault, Reply, Server, Upstream, eventually};

use super::rig::{ANSWER, Rig, prompt_number};

#[test]
fn ten_thousand_prompts_survive_a_fifth_of_all_requests_failing() {
    let rig = Rig::new(Server::OpenRouter, 10_000);
    let answer = || Reply::writes(ANSWER);
    let mut state = 1_u64;
    rig.upstream.script(move |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        match (state >> 33) % 40 {
            0 => Reply::error(429, "Rate limited"),
            1 => Reply::error(429, "Rate limited").with_header("Retry-After", "1"),
            2 => Reply::error(402, "Credit is reserved").with_header("Retry-After", "1"),
            3 => Reply::error(502, "Bad gateway"),
            4 => Reply::error(503, "No provider"),
            5 => Reply::json(200, &json!({"error": {"code": 500, "message": "The provider failed"}})),
            6 => answer().then(Fault::Error("The provider failed".into())),
            7 => answer().then(Fault::Cut),
            _ => answer(),
        }
    });
    let report = rig.generate("").succeeded();
    rig.assert_rows(10_000);
    let retries: u64 =
        report["retries"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum();
    assert!((2300..2700).contains(&retries), "{retries}");
    assert_eq!(rig.upstream.requests().len() as u64, 10_000 + retries);
}

#[test]
fn by_default_128_requests_are_in_flight() {
    let rig = Rig::new(Server::Vllm, 200);
    rig.upstream.replies([Reply::writes(ANSWER).after(Duration::from_secs(600))]);
    let mut child = rig.generator("").stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually("128 requests came", || rig.upstream.requests().len() >= 128);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(rig.upstream.requests().len(), 128);
}

#[test]
fn nothing_is_sent_in_the_place_of_a_request_that_must_wait() {
    let (rig, times) = (Rig::new(Server::OpenRouter, 3), Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&times);
    rig.upstream.script(move |request| {
        log.lock().unwrap().push(Instant::now());
        match request.number {
            0 | 1 => Reply::error(429, "Slow down").with_header("Retry-After", "1"),
            _ => Reply::writes(ANSWER),
        }
    });
    rig.generate("--concurrency 2").succeeded();
    let times = times.lock().unwrap();
    assert!(times[2] - times[0] >= Duration::from_secs(1));
}

#[test]
fn an_overloaded_server_is_sent_fewer_at_once() {
    const WORK: Duration = Duration::from_millis(20);
    let (rig, mut busy) = (Rig::new(Server::Vllm, 200), Vec::<Instant>::new());
    rig.upstream.script(move |_| {
        busy.retain(|since| since.elapsed() < WORK);
        if busy.len() >= 4 {
            return Reply::error(503, "The request queue is full.");
        }
        busy.push(Instant::now());
        Reply::writes(ANSWER).after(WORK)
    });
    rig.generate("--concurrency 32 --retries 2").succeeded();
    rig.assert_rows(200);
    // Each refusal takes a place from the window, and four replies earn one back.
    assert!(rig.upstream.requests().len() < 200 + 32 + 200 / 4 + 32);
}

#[test]
fn failures_are_bounded_kept_and_tried_last_in_the_next_run() {
    let rig = Rig::new(Server::Sglang, 12);
    rig.upstream.script(|request| match prompt_number(request) {
        3 => Reply::error(500, "Bad \u{1b}[2J luck"),
        4 => Reply::error(400, "Not this one"),
        _ => Reply::writes(ANSWER),
    });
    let report = rig.generate("--retries 2").failed("2 turns failed");
    assert_eq!(
        [&report["failures"]["upstream_broken"]["count"], &report["failures"]["refused"]["count"]],
        [1, 1]
    );
    assert_eq!((rig.upstream.requests().len(), rig.lines("run/failures").len()), (10 + 3 + 1, 2));

    rig.prompts((0..20).map(|number| json!({"prompt": format!("Prompt {number}")})));
    rig.upstream.replies([Reply::writes(ANSWER)]);
    rig.generate("--concurrency 1").succeeded();
    rig.assert_rows(20);
    assert!(rig.upstream.requests()[8..].iter().all(|request| [3, 4].contains(&prompt_number(request))));
}

#[test]
fn a_server_that_fails_everything_stops_the_run_early() {
    for (reply, reason) in [
        (
            Reply::error(400, "Unknown parameter"),
            "turns failed in a row; the last time, the upstream answered 400",
        ),
        (Reply::error(503, "Loading"), "turns failed in a row"),
        (Reply::error(401, "Bad key"), "TRUETOKEN_UPSTREAM_KEY"),
    ] {
        let rig = Rig::new(Server::OpenRouter, 500);
        rig.upstream.replies([reply]);
        rig.generate("--concurrency 4 --retries 1").failed(reason);
        assert!(rig.upstream.requests().len() < 40);
    }
}

#[test]
fn replicas_share_the_work_and_cover_for_each_other() {
    let rig = Rig::new(Server::Sglang, 60);
    let [sound, broken] = [Reply::writes(ANSWER), Reply::error(500, "CUDA error")].map(|reply| {
        let upstream = Upstream::of(Server::Sglang).start();
        upstream.replies([reply]);
        upstream
    });
    let absent = Upstream::of(Server::Sglang).absent();
    rig.generate(&format!("--upstream {},{} --upstream {}", sound.url(), broken.url(), absent.url()))
        .succeeded();
    rig.assert_rows(60);
    assert!([&rig.upstream, &sound].iter().all(|upstream| upstream.requests().len() >= 20));

    let other = Upstream::of(Server::Sglang).names(&["another"]).start();
    rig.generate(&format!("--upstream {}", other.url())).failed("the upstreams serve different models");
}
