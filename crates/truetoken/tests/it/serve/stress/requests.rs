//! The limits on requests, each alone and all together.

use std::thread;

use truetoken_testkit::{Gate, Reply};

use super::*;
use crate::serve::answer::Answer;
use crate::serve::rig::fetch;
use crate::serve::script::{CALL, always, kimi, round, task, task_after, with};

const ROUTES: [&str; 3] = [CHAT_ROUTE, "/v1/messages", "/v1/responses"];

/// Posts JSON text, which is far cheaper to make large than a value.
fn post(rig: &Rig, route: &str, body: String) -> Answer {
    fetch(rig.post(route, &Value::Null).body(body))
}

fn text(length: usize) -> String {
    format!("\"{}\"", "x".repeat(length))
}

fn list(item: &str, count: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(count - 1))
}

/// A request in any of the APIs, with this field.
fn request_with(name: &str, json: &str) -> String {
    format!(r#"{{"messages": [{{"role": "user", "content": "Hi."}}], "input": "Hi.", "{name}": {json}}}"#)
}

#[track_caller]
fn assert_refused(answer: Answer, status: u16, cause: &str) {
    assert!(answer.status == status && answer.body.contains(cause), "{} {:.500}", answer.status, answer.body);
}

#[test]
fn a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length() {
    let rig = warm(Mode::Chat, &[]);
    within(&rig, 8 * MIB, || assert!(until_closed(&connect(&rig, &head(64 * MIB + 1))).contains("64 MiB")));
    within(&rig, 140 * MIB, || {
        for route in [CHAT_ROUTE, "/v1/embeddings"] {
            let head =
                format!("POST {route} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n");
            let (mut stream, chunk) = (connect(&rig, &head), format!("{MIB:x}\r\n{}\r\n", " ".repeat(MIB)));
            assert!((0..256).any(|_| stream.write_all(chunk.as_bytes()).is_err()), "it reads on");
            assert!(until_closed(&stream).starts_with("HTTP/1.1 413"));
        }
    });
}

#[test]
fn a_small_body_of_many_values_is_refused_before_they_are_built() {
    let rig = warm(Mode::Chat, &[]);
    let lists = list("[0]", 510_000);
    within(&rig, 24 * MIB, || {
        for route in ROUTES {
            assert_refused(post(&rig, route, request_with("metadata", &lists)), 413, "1000000 JSON values");
        }
        for name in ["arguments", r"\u0061rguments"] {
            let call = format!(r#"[{{"tool_calls": [{{"function": {{"{name}" : "{lists}"}}}}]}}]"#);
            assert_refused(post(&rig, CHAT_ROUTE, request_with("messages", &call)), 413, "JSON values");
        }
    });
    // Other text is only text.
    assert_eq!(post(&rig, CHAT_ROUTE, request_with("user", &format!(r#""\"{lists}""#))).status, 200);
}

#[test]
fn lists_names_and_nesting_past_their_limits_are_refused() {
    let rig = warm(Mode::Chat, &[]);
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let blocks = format!(r#"[{{"role": "user", "content": {}}}]"#, list("0", 100_001));
    let namespace = format!(r#"[{{"type": "namespace", "name": {}, "tools": []}}]"#, text(257));
    let [chat, messages, responses] = ROUTES;
    within(&rig, 48 * MIB, || {
        for (routes, name, json, cause) in [
            (&[chat, messages][..], "messages", list("0", 100_001), "100000"),
            (&[messages], "messages", blocks, "100000"),
            (&[responses], "input", list("0", 100_001), "100000"),
            (&ROUTES, "tools", list("0", 4097), "4096"),
            (&[responses], "tools", namespace, "256"),
            (&[chat], "stop", list(&text(1), 65), "64"),
            (&[messages], "stop_sequences", list(&text(1025), 1), "1024"),
            (&ROUTES, "model", text(1025), "1024"),
            (&ROUTES, "metadata", nested(127), "recursion limit"),
        ] {
            for route in routes {
                assert_refused(post(&rig, route, request_with(name, &json)), 400, cause);
            }
        }
        assert_eq!(post(&rig, chat, request_with("metadata", &nested(126))).status, 200);
    });
}

#[test]
fn the_memory_of_huge_requests_is_given_back() {
    let rig = warm(Mode::Chat, &[]);
    let before = rig.gateway.memory();
    rig.upstream.script(writes(GREETING));
    // An allocator may learn from the first to keep what the others free.
    for size in [20, 12, 10] {
        let huge = request_with("user", &text(size * MIB));
        assert_eq!(post(&rig, CHAT_ROUTE, huge).status, 200);
    }
    eventually("the gateway is small again", || {
        assert_serves(&rig);
        rig.gateway.memory() < before + 12 * MIB
    });
}

#[test]
fn large_requests_share_a_budget_and_leave_room_for_small_ones() {
    const REQUESTS: usize = 40;
    let (rig, gate) = (warm(Mode::Chat, &["--request-memory", "64MiB"]), Gate::default());
    let large = request_with("user", &text(2 * MIB));
    let held = gate.clone();
    rig.upstream.script(move |request| match request.body["user"].is_string() {
        true => Reply::writes(GREETING).held_by(&held),
        false => Reply::writes(GREETING),
    });
    within(&rig, 80 * MIB, || {
        thread::scope(|scope| {
            let asked =
                Vec::from_iter((0..REQUESTS).map(|_| scope.spawn(|| post(&rig, CHAT_ROUTE, large.clone()))));
            let refused = || asked.iter().filter(|asked| asked.is_finished()).count();
            eventually("each is refused or held", || refused() + rig.upstream.answered() == REQUESTS);
            let held = rig.upstream.answered();
            let small = fetch(rig.post(CHAT_ROUTE, &with(&question(), json!({"stream": true}))));
            gate.open();
            assert!((1..=4).contains(&held) && small.status == 200, "{held} held, and {}", small.body);
            let answers = asked.into_iter().map(|asked| asked.join().unwrap());
            let refusals = Vec::from_iter(answers.filter(|answer| answer.status != 200));
            assert_eq!(refusals.len(), REQUESTS - held);
            refusals.into_iter().for_each(|answer| assert_refused(answer, 503, "--request-memory"));
        });
        assert_eq!(post(&rig, CHAT_ROUTE, large.clone()).status, 200);
        for route in [CHAT_ROUTE, "/v1/embeddings"] {
            assert_refused(post(&rig, route, large.repeat(4)), 413, "--request-memory");
        }
        assert_refused(
            post(&rig, CHAT_ROUTE, request_with("user", &list("0", 99_999))),
            413,
            "--request-memory",
        );
    });
}

#[test]
fn restored_reasoning_counts_toward_the_budget() {
    let rig = warm(Mode::Chat, &["--request-memory", "16MiB"]);
    let reasoned = Reply::writes(counting(0, 16_000) + &kimi(CALL)).in_chunks_of(4096);
    let id = rig.ask(&task(), always(reasoned)).calls[0]["id"].as_str().unwrap().to_owned();
    let ask =
        |rounds| rig.ask(&task_after((0..rounds).flat_map(|_| round(&id, json!({})))), writes(GREETING));
    assert_eq!(ask(2).status, 200);
    assert_refused(ask(20), 413, "--request-memory");
}
