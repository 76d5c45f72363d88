//! Streams as they happen: what is sent when, stop strings, keep-alives, and clients that leave.

use std::thread;
use std::time::Duration;

use reqwest::Response;
use serde_json::{Value, json};
use truetoken_testkit::{Fault, Field, Reply, Request, Server, eventually};

use super::answer::Answer;
use super::rig::{CHAT_ROUTE, Mode, Rig, block_on, fetch};
use super::script::*;

/// Opens a stream and reads until `text` shows. The upstream never ends its reply, so nothing can be held for that.
fn read_until(rig: &Rig, unfinished: Reply, text: &str) -> Response {
    rig.upstream.replies([unfinished.then(Fault::Stall)]);
    block_on(async {
        let mut response =
            rig.post(CHAT_ROUTE, &with(&task(), json!({"stream": true}))).send().await.unwrap();
        let mut seen = String::new();
        while !seen.contains(text) {
            seen += &String::from_utf8_lossy(&response.chunk().await.unwrap().expect(&seen));
        }
        assert!(!seen.contains("tool_call"), "{seen}");
        response
    })
}

#[test]
fn text_streams_at_once_and_a_client_that_leaves_stops_the_upstream() {
    for rig in Rig::all() {
        for unfinished in ["So§", "So.</think>Hi§"] {
            let response = read_until(&rig, reply(unfinished), "§");
            assert_eq!(rig.upstream.hang_ups(), 0);
            drop(response);
            eventually("the upstream is dropped", || rig.upstream.hang_ups() == 1);
        }
    }
}

#[test]
fn a_client_that_leaves_before_any_reply_stops_the_upstream() {
    for rig in Rig::each_mode(&[]) {
        // In the first attempt or in a retry, streamed or not.
        for (streams, stalled) in [(false, 0), (true, 0), (false, 1), (true, 1)] {
            let wait = move |request: &Request| {
                Duration::from_secs(if request.number == stalled { 3600 } else { 0 })
            };
            rig.upstream.script(move |request| reply("PLAN</think>").after(wait(request)));
            let request = rig.post(CHAT_ROUTE, &with(&task(), json!({"stream": streams})));
            let client =
                block_on(async { tokio::spawn(async { request.send().await?.text().await }).abort_handle() });
            eventually("the upstream is asked", || rig.upstream.requests().len() > stalled);
            client.abort();
            eventually("the upstream is dropped", || rig.upstream.hang_ups() == 1);
            assert_eq!(rig.upstream.requests().len(), stalled + 1);
        }
    }
}

#[test]
fn chat_mode_learns_what_leading_content_is_and_forgets_on_contradiction() {
    let rig = Rig::new(Mode::Chat, Server::Sglang, &[]);
    let unparsed = |text: &str| Reply::fields([Field::Content(text.into())]);
    let turn = |reply| rig.stream(&question(), always(reply)).turn();
    // With no marker, it is a plain answer, which teaches nothing.
    assert_eq!(turn(unparsed("Hi.")), ["", "Hi.", "", "stop"]);
    assert_eq!(turn(unparsed(GREETING)), ["Easy.", "Hi.", "", "stop"]);
    read_until(&rig, unparsed("§"), r#""reasoning_content":"§""#);
    assert_eq!(turn(reply(GREETING)), ["Easy.", "Hi.", "", "stop"]);
    assert_eq!(turn(unparsed("Hi.")), ["", "Hi.", "", "stop"]);
}

#[test]
fn keep_alives_flow_while_a_call_is_held_and_before_the_first_token() {
    for rig in Rig::each_mode(&["--keep-alive", "0.05"]) {
        drop(read_until(&rig, reply(r#"PLAN</think>«‹functions.glob:0¦{"pattern"#), "\n:"));
        drop(read_until(&rig, reply("").after(Duration::from_secs(3600)), "\n:"));
        let slow = reply(CALL).in_chunks_of(8).paced(Duration::from_millis(100));
        assert_eq!(rig.stream(&task(), always(slow)).turn(), [PLAN, "", GLOB, "tool_calls"]);
    }
}

#[test]
fn stop_strings_cut_content_only_and_are_not_forwarded() {
    for rig in Rig::all() {
        for (stop, turn, expected) in [
            (json!("END"), "The END?</think>One END two", ["The END?", "One ", "", "stop"]),
            (json!(["two", "ne t"]), "So.</think>One two", ["So.", "O", "", "stop"]),
            (json!(["aab"]), "So.</think>aaab", ["So.", "a", "", "stop"]),
            (json!(["🦀!"]), "So.</think>🦀 🦀!", ["So.", "🦀 ", "", "stop"]),
            (json!(["END"]), "So.</think>Not the EN", ["So.", "Not the EN", "", "stop"]),
            (json!(["END"]), "So.</think>END at once", ["So.", "", "", "stop"]),
            (json!(["END"]), "So.</think>A END«‹functions.glob:0¦ARGS›»", ["So.", "A ", "", "stop"]),
            (json!(["pattern", "glob"]), CALL, [PLAN, "", GLOB, "tool_calls"]),
        ] {
            for answer in rig.both_ways(&with(&task(), json!({"stop": stop})), writes(turn)) {
                assert_eq!(answer.turn(), expected);
                assert_eq!((answer.sent.len(), &answer.sent[0].sampling()["stop"]), (1, &Value::Null));
            }
        }
    }
}

#[test]
fn a_stop_string_stops_the_upstream() {
    let (body, endless) =
        (with(&question(), json!({"stop": "END"})), reply("So.</think>A END b").then(Fault::Stall));
    for (mode, streams) in [(Mode::Tokens, false), (Mode::Tokens, true), (Mode::Chat, true)] {
        let rig = Rig::new(mode, Server::Vllm, &[]);
        let answer = rig.ask(&with(&body, json!({"stream": streams})), always(endless.clone()));
        assert_eq!(answer.outcome(), ["A ", "", "stop"]);
        eventually("the upstream is dropped", || rig.upstream.hang_ups() == 1);
    }
}

#[test]
fn usage_is_the_servers_count_streamed_or_not() {
    for rig in Rig::all() {
        let turn = "So.</think>🦀 北京";
        let answers: Vec<_> = rig.both_ways(&question(), writes(turn)).collect();
        for (answer, streams) in answers.iter().zip([false, true]) {
            assert_eq!(answer.usage["completion_tokens"], rig.upstream.encode(turn).len() + 1);
            assert_eq!(answer.usage["prompt_tokens"], answers[0].usage["prompt_tokens"]);
            assert!(
                answer.sent[0].is_chat() || answer.usage["prompt_tokens"] == answer.sent[0].prompt_ids.len()
            );
            assert_eq!(answer.sent[0].is_streamed(), streams);
        }
    }
}

#[test]
fn any_valid_event_stream_is_read() {
    let event = |delta: Value, finish: Value| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]});
    let call =
        |function: Value| event(json!({"tool_calls": [{"index": 0, "function": function}]}), json!(null));
    let events = [
        event(json!({"reasoning": "Hé.", "reasoning_content": "Hé.", "content": null}), json!(null)),
        call(json!({"arguments": ""})),
        call(json!({"name": "glob", "arguments": null})),
        call(json!({"arguments": ARGUMENTS})),
        event(json!({}), json!("tool_calls")),
    ];
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    for (before, after, end) in [
        ("data: ", "\n\n", ""),
        ("data:", "\n\n", "data:[DONE]\n\n"),
        ("data: ", "\r\n\r\n", "data: [DONE]\r\n\r\n"),
        (":\n\n: ping\nevent: message\nid: 1\ndata: ", "\n\n", "data: [DONE]"),
    ] {
        let stream = events.iter().map(|event| format!("{before}{event}{after}")).collect::<String>() + end;
        for chunk in [1, usize::MAX] {
            let answer = rig.stream(&task(), always(Reply::events(stream.clone()).in_chunks_of(chunk)));
            assert_eq!(answer.turn(), ["Hé.", "", GLOB, "tool_calls"]);
        }
    }
}

#[test]
fn streams_do_not_disturb_each_other() {
    for rig in Rig::each_mode(&["--resume-timeout", "0"]) {
        let _stalled = read_until(&rig, reply("§"), "§");
        // The seed says which client is asking; every third is cut off.
        rig.upstream.script(|request| {
            let client = request.seed().unwrap();
            let turn =
                reply(&format!("Client {client}.</think>Yours is {client}.")).paced(Duration::from_millis(1));
            if client % 3 == 0 || client >= 24 { turn.then(Fault::Cut) } else { turn }
        });
        thread::scope(|scope| {
            for client in 0..24 {
                let request =
                    rig.post(CHAT_ROUTE, &with(&question(), json!({"stream": true, "seed": client})));
                scope.spawn(move || {
                    let answer = Answer { is_streamed: true, ..fetch(request) }.read();
                    let finish = if client % 3 == 0 { "error" } else { "stop" };
                    assert_eq!(
                        answer.turn(),
                        [&format!("Client {client}."), &format!("Yours is {client}."), "", finish]
                    );
                });
            }
        });
    }
}

#[test]
fn sigterm_lets_open_streams_finish() {
    let mut rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    rig.upstream.replies([reply(GREETING).paced(Duration::from_millis(50))]);
    let request = rig.post(CHAT_ROUTE, &with(&question(), json!({"stream": true})));
    let response = block_on(async { request.send().await }).unwrap();
    rig.gateway.terminate();
    let body = block_on(response.text()).unwrap();
    assert!(body.contains(r#""finish_reason":"stop""#) && body.ends_with("data: [DONE]\n\n"), "{body}");
    eventually("the gateway exits", || rig.gateway.exit_code() == Some(0));
}

#[test]
fn a_stream_that_repeats_its_message_at_the_end_is_read_once() {
    let delta = json!({"choices": [{"delta": {"content": "Hi."}}]});
    let whole = json!({"choices": [{"message": {"content": "Hi."}, "finish_reason": "eos"}]});
    let events = Reply::events(format!("data: {delta}\n\ndata: {whole}\n\n"));
    let answer = Rig::new(Mode::Chat, Server::OpenAi, &[]).stream(&question(), always(events));
    assert_eq!(answer.outcome(), ["Hi.", "", "stop"]);
}
