//! A broken upstream is an error that says so, and the gateway is well again as soon as the upstream is.

use std::time::Duration;

use serde_json::json;
use truetoken_testkit::{Damage, Fault, Reply, Request, Server, Upstream, eventually};

use super::rig::{Mode, Rig, block_on, fetch};
use super::script::*;

fn assert_down(rig: &Rig) {
    for answer in rig.both_ways(&question(), writes(GREETING)) {
        assert_eq!(answer.status, 503);
    }
    eventually("/health says so", || rig.health() == 503);
    assert_eq!(rig.metric("truetoken_upstream_up", &[]), 0.0);
}

fn assert_up(rig: &Rig) {
    eventually("/health says so", || rig.health() == 200);
    assert_eq!(rig.ask(&question(), writes(GREETING)).outcome(), ["Hi.", "", "stop"]);
    assert_eq!(rig.metric("truetoken_upstream_up", &[]), 1.0);
}

#[test]
fn it_starts_without_the_upstream_and_follows_its_state() {
    for (mode, server) in [
        (Mode::Tokens, Server::Vllm),
        (Mode::Tokens, Server::Sglang),
        (Mode::Tokens, Server::LlamaCpp),
        (Mode::Chat, Server::Sglang059),
        (Mode::Chat, Server::Moonshot),
    ] {
        let rig = Rig::in_mode(mode, Upstream::of(server).absent(), &[]);
        assert_down(&rig);
        rig.upstream.set_loading(true);
        rig.upstream.come_up();
        assert_down(&rig);
        rig.upstream.set_loading(false);
        assert_up(&rig);
        rig.upstream.go_down();
        assert_down(&rig);
        rig.upstream.come_up();
        assert_up(&rig);
    }
}

#[test]
fn health_notices_an_outage_without_traffic() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    assert_up(&rig);
    rig.upstream.go_down();
    eventually("/health says so", || rig.health() == 503);
}

#[test]
fn a_connection_that_closes_as_a_request_is_sent_costs_no_turn() {
    for rig in Rig::all() {
        for damage in [Damage::HangUp, Damage::Reset] {
            let closes_once = move |request: &Request| match request.number {
                0 => reply(GREETING).damaged(damage, 0.0),
                _ => reply(GREETING),
            };
            for answer in rig.both_ways(&question(), closes_once) {
                assert_eq!(answer.outcome(), ["Hi.", "", "stop"]);
                assert_eq!(answer.sent.len(), 2);
            }
        }
    }
}

#[test]
fn a_reply_that_breaks_off_is_an_error_and_releases_no_call() {
    for rig in Rig::all() {
        for (fault, cause) in [
            (Fault::Cut, ""),
            (Fault::Close, ""),
            (Fault::Abort, ""),
            (Fault::Error("No memory".into()), "No memory"),
        ] {
            println!("{fault:?}");
            // llama.cpp has no such ending.
            if matches!(fault, Fault::Abort) && rig.upstream.server() == Server::LlamaCpp {
                continue;
            }
            for turn in ["So.</think>Half an ans", CALL] {
                for answer in rig.both_ways(&task(), always(reply(turn).in_chunks_of(8).then(fault.clone())))
                {
                    answer.assert_fails(502, cause);
                }
            }
        }
        assert_up(&rig);
    }
}

#[test]
fn a_stall_is_a_timeout_but_slowness_is_not() {
    for rig in Rig::each_mode(&["--stall-timeout", "1"]) {
        rig.stream(&question(), always(reply("So.</think>Half").then(Fault::Stall))).assert_fails(504, "");
        eventually("the upstream is dropped", || rig.upstream.hang_ups() > 0);
        assert_eq!(
            rig.stream(&question(), always(reply(GREETING).after(Duration::from_secs(3600)))).status,
            504
        );
        let slow = reply("So.</think>One by one, slowly.").paced(Duration::from_millis(60));
        assert_eq!(rig.stream(&question(), always(slow)).finish, "stop");
    }
}

#[test]
fn a_whole_reply_that_never_comes_is_a_timeout() {
    for rig in Rig::each_mode(&["--stall-timeout", "0.3"]) {
        rig.ask(&with(&question(), json!({"max_tokens": 4})), always(reply("").then(Fault::Stall)))
            .assert_fails(504, "");
    }
}

#[test]
fn the_upstreams_refusals_keep_their_status_and_message() {
    for rig in Rig::all() {
        for (status, ours) in [(400, 400), (404, 404), (429, 429), (500, 502)] {
            for answer in rig.both_ways(&question(), always(Reply::error(status, "The server's own words"))) {
                assert_eq!(answer.status, ours);
                answer.assert_fails(ours, "The server's own words");
                assert!(status != 400 || answer.sent.len() == 1);
            }
        }
    }
}

#[test]
fn retry_after_is_passed_on() {
    let rig = Rig::new(Mode::Chat, Server::Moonshot, &[]);
    for answer in
        rig.both_ways(&question(), always(Reply::error(429, "Slow down").with_header("retry-after", "70")))
    {
        assert_eq!(answer.headers["retry-after"], "70");
    }
}

#[test]
fn nonsense_from_the_upstream_is_an_error() {
    for rig in Rig::all() {
        for nonsense in [
            Reply::bytes(200, "text/html", "<html>Sign in</html>"),
            Reply::bytes(502, "text/html", "<html>Bad gateway</html>"),
            Reply::json(200, &json!({})),
            Reply::events("data: {not json\n\n"),
            Reply::events("data: [DONE]\n\n"),
            Reply::events(*b"\xff\xfe"),
        ] {
            println!("{nonsense:?}");
            rig.both_ways(&question(), always(nonsense)).for_each(|answer| assert_eq!(answer.status, 502));
        }
    }
}

#[test]
fn an_id_outside_the_vocabulary_is_an_error() {
    let body = json!({"choices": [{"text": "x", "token_ids": [97, 999_999], "finish_reason": "stop"}]});
    Rig::new(Mode::Tokens, Server::Vllm, &[])
        .ask(&question(), always(Reply::json(200, &body)))
        .assert_fails(502, "");
}

#[test]
fn done_does_not_make_a_failed_stream_whole() {
    let event = |choice| format!("data: {}\n\n", json!({"choices": [choice]}));
    let text = event(json!({"delta": {"content": "The answer is"}}));
    let name_only = event(json!({"delta": {"tool_calls": [{"function": {"name": "clock.now"}}]}}));
    for (server, ending) in [
        (Server::OpenAi, "event: error\ndata: {\"message\": \"Out of memory\"}\n\n".into()),
        (Server::OpenAi, event(json!({"delta": {}, "finish_reason": "insufficient_system_resource"}))),
        (Server::OpenAi, name_only),
        (Server::LlamaCpp, "error: {}\n\n".into()),
    ] {
        let events = Reply::events(format!("{text}{ending}data: [DONE]\n\n"));
        Rig::new(Mode::Chat, server, &[]).stream(&task(), always(events)).assert_fails(502, "upstream");
    }
}

#[test]
fn a_restart_that_no_request_saw_is_noticed() {
    let mut rig = Rig::new(Mode::Tokens, Server::Vllm, &[]);
    assert_eq!(rig.ask(&question(), writes(GREETING)).content, "Hi.");
    let first = rig.upstream;
    rig.upstream = Upstream::of(Server::Vllm).context(4096).start_in_place_of(&first);
    eventually("the gateway connects again", || {
        fetch(rig.get("/v1/models")).body.contains(r#""max_model_len":4096"#)
    });
    assert_eq!(rig.ask(&question(), writes(GREETING)).content, "Hi.");
}

#[test]
fn a_refused_retry_is_the_upstreams_error() {
    for rig in Rig::each_mode(&[]) {
        for first in ["PLAN</think> ", r#"PLAN</think>«‹functions.glob:0¦{"pattern": 7}›»"#] {
            let refusal = Reply::error(429, "Slow").with_header("retry-after", "7");
            let script =
                move |request: &Request| if request.number == 0 { reply(first) } else { refusal.clone() };
            let answer = rig.ask(&task(), script.clone());
            assert_eq!((answer.status, answer.headers["retry-after"].as_bytes()), (429, &b"7"[..]));
            rig.stream(&task(), script).assert_fails(429, "Slow");
        }
    }
}

#[test]
fn a_reply_that_is_passed_through_is_cut_off_when_it_stalls() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &["--stall-timeout", "0.1"]);
    let body = Reply::bytes(200, "text/event-stream", "data: 1\n\n".repeat(1000));
    rig.upstream.replies([body.damaged(Damage::Silence, 0.5)]);
    let read = block_on(async { rig.post("/v1/completions", &json!({})).send().await?.text().await });
    assert!(!read.unwrap_err().is_timeout());
}
