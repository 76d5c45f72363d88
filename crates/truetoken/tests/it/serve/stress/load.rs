//! Many streams at once, readers that lag, and a prompt that takes long.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use truetoken_testkit::traffic::{Heard, Plan};
use truetoken_testkit::{Gate, Reply, Server, Upstream, eventually};

use super::*;
use crate::serve::rig::{block_on, fetch};
use crate::serve::script::with;

#[test]
fn two_thousand_streams_are_open_at_once_and_each_gets_its_own_bytes() {
    const STREAMS: usize = 2000;
    allow_many_files();
    for mode in MODES {
        let (rig, gate, client) = (warm(mode, &[]), Gate::default(), client());
        let held = gate.clone();
        rig.upstream
            .script(move |request| Plan::behind(request).reply(request).in_chunks_of(24).held_by(&held));
        // Calls cost the most to check, so only some of the turns have any.
        let is_wanted = |plan: &Plan| plan.turn.calls.is_empty() || plan.number.is_multiple_of(16);
        let mut plans = (0..).map(Plan::numbered).filter(is_wanted).map(Plan::untroubled);
        let turn = |plan: Plan| {
            let request = plan.api.request(&client, rig.gateway.url(), &plan.question(), true);
            tokio::spawn(async move {
                let heard = Heard::read(plan.api, request.send().await.unwrap()).await;
                plan.check(&heard);
                heard
            })
        };
        within(&rig, 300 * MIB, || {
            let mut turns = Vec::new();
            // In waves, since a connection that finds the listener's queue full waits for seconds.
            while turns.len() < STREAMS {
                block_on(async { turns.extend(plans.by_ref().take(100).map(turn)) });
                eventually("they reach the upstream", || rig.upstream.answered() == turns.len());
            }
            await_turns(&rig, STREAMS);
            gate.open();
            let heard: Vec<_> =
                block_on(stream::iter(turns).then(|turn| async { turn.await.unwrap() }).collect());
            assert!(heard.iter().all(|heard| heard.error.is_none()));
            assert_eq!((rig.upstream.answered(), rig.upstream.hang_ups()), (STREAMS, 0));
        });
    }
}

static EVENTS_MADE: AtomicUsize = AtomicUsize::new(0);
/// What Linux holds by default for a socket that nobody reads.
const BUFFERED: usize = 4 * MIB;

fn noted(number: usize) -> usize {
    EVENTS_MADE.store(number, Ordering::SeqCst);
    number
}

/// An event's text. Its digits are control characters, which JSON spells long, so that few fill the buffers.
fn counted(number: usize) -> String {
    format!("{number:064}").bytes().map(|digit| char::from(digit - 32)).collect()
}

/// An event with this choice, after a comment that fills the buffers behind the gateway.
fn padded_event(choice: &Value) -> String {
    format!(":{}\ndata: {{\"choices\":[{choice}]}}\n\n", " ".repeat(8192))
}

pub(super) fn counting_event(number: usize) -> String {
    padded_event(&json!({"delta": {"reasoning": counted(number)}}))
}

#[test]
fn a_reader_that_stops_holds_up_the_upstream_and_then_misses_nothing() {
    let made = || EVENTS_MADE.load(Ordering::SeqCst);
    for mode in MODES {
        let rig = warm(mode, &[]);
        rig.upstream.replies([Reply::endless(match mode {
            Mode::Chat => |number| counting_event(noted(number)),
            Mode::Tokens => |number| padded_event(&json!({"token_ids": counted(noted(number)).as_bytes()})),
        })]);
        let before = rig.gateway.memory();
        let request = rig.post(CHAT_ROUTE, &with(&question(), json!({"stream": true})));
        let mut response = block_on(async { request.send().await }).unwrap();
        eventually("the upstream can write no more", || {
            let before = made();
            thread::sleep(Duration::from_millis(300));
            made() == before
        });
        assert_eq!(rig.upstream.hang_ups(), 0);
        // The gateway keeps the text that it has passed on to the system's buffers.
        let growth = rig.gateway.peak_memory().saturating_sub(before);
        assert!(growth < 4 * BUFFERED, "it grew by {growth} bytes over {} events", made());

        let mut body = Vec::new();
        while body.len() < BUFFERED + MIB / 2 {
            body.extend(block_on(response.chunk()).unwrap().expect("a stream that goes on"));
        }
        let body = String::from_utf8(body).unwrap();
        let events = body.rsplit_once('\n').unwrap().0.lines().filter_map(|line| line.strip_prefix("data: "));
        let text = |event| {
            let event: Value = serde_json::from_str(event).unwrap();
            event["choices"][0]["delta"]["reasoning_content"].as_str().unwrap_or_default().to_owned()
        };
        let text: String = events.map(text).collect();
        let due: String = (0..=text.len() / 64).map(counted).collect();
        assert!(text.len() > BUFFERED / 16 && due.starts_with(&text));
    }
}

#[test]
fn a_huge_prompt_holds_up_no_other_turn() {
    // With one thread for all connections, any long work on it would keep the small turn waiting.
    let rig = Rig::start(Upstream::of(Server::Vllm).start(), &[], &[("TOKIO_WORKER_THREADS", "1")]);
    assert_serves(&rig);
    let huge = rig.post(CHAT_ROUTE, &asking(&counting(0, MIB)));
    thread::scope(|scope| {
        let huge = scope.spawn(|| fetch(huge).read());
        eventually("the prompt is being rendered", || rig.metric("truetoken_attempts_total", &[]) == 2.0);
        assert_eq!(rig.stream(&question(), writes(GREETING)).content, "Hi.");
        assert_eq!(rig.metric("truetoken_requests_total", &[("outcome", "refused")]), 0.0);
        huge.join().unwrap().assert_fails(400, "maximum context length");
    });
    assert_eq!(rig.metric("truetoken_requests_total", &[("mode", "tokens"), ("outcome", "refused")]), 1.0);
}
