//! No client can keep a connection, or a turn's place, by doing nothing.

use std::thread;

use truetoken_testkit::Reply;

use super::load::counting_event;
use super::*;
use crate::serve::script::with;

const IMPATIENT: [&str; 2] = ["--client-timeout", "1"];

#[test]
fn a_request_that_never_ends_is_cut_off() {
    let rig = warm(Mode::Chat, &IMPATIENT);
    let unended_head = "POST /v1/messages HTTP/1.1\r\nx-padding: ";
    let cases = [
        ("", false, ""),
        ("GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n", false, "HTTP/1.1 200"),
        (unended_head, false, ""),
        (unended_head, true, ""),
        (&head(MIB), false, "HTTP/1.1 408"),
        (&head(MIB), true, "HTTP/1.1 408"),
    ];
    within(&rig, 8 * MIB, || {
        thread::scope(|scope| {
            for (start, trickles, status) in cases {
                let stream = connect(&rig, start);
                let mut writer = stream.try_clone().unwrap();
                scope.spawn(move || {
                    while trickles && writer.write_all(b" ").is_ok() {
                        thread::sleep(Duration::from_millis(50));
                    }
                });
                scope.spawn(move || assert!(until_closed(&stream).starts_with(status), "{start}"));
            }
        });
    });
}

#[test]
fn a_client_that_stops_reading_loses_its_turn() {
    let rig = warm(Mode::Chat, &IMPATIENT);
    rig.upstream.replies([Reply::endless(counting_event)]);
    let body = with(&question(), json!({"stream": true})).to_string();
    let _unread = connect(&rig, &(head(body.len()) + &body));
    eventually("the upstream is dropped", || rig.upstream.hang_ups() == 1);
    eventually("the turn is counted", || {
        rig.metric("truetoken_requests_total", &[("outcome", "cancelled")]) == 1.0
    });
}

#[test]
fn a_slow_model_does_not_use_up_the_clients_time() {
    let rig = warm(Mode::Chat, &IMPATIENT);
    let slow = |_: &_| Reply::writes(GREETING).after(Duration::from_millis(1300));
    assert_eq!(rig.ask(&question(), slow).content, "Hi.");
}

#[test]
fn headers_have_a_limit() {
    let rig = warm(Mode::Chat, &[]);
    let request = |length| format!("GET /health HTTP/1.0\r\nx-padding: {}\r\n\r\n", "x".repeat(length));
    assert!(until_closed(&connect(&rig, &request(60 << 10))).contains(" 200 "));
    assert!(until_closed(&connect(&rig, &request(64 << 10))).contains(" 431 "));
}

#[test]
fn a_turn_past_the_limit_is_refused_until_a_place_is_free() {
    const TURNS: usize = 4096;
    allow_many_files();
    let rig = warm(Mode::Chat, &[]);
    within(&rig, 200 * MIB, || {
        let mut uploads = Vec::new();
        while uploads.len() < TURNS {
            uploads.extend((0..64).map(|_| connect(&rig, &head(100))));
            // The listener's queue is emptied in order, so this keeps it from overflowing.
            assert_eq!(rig.health(), 200);
        }
        await_turns(&rig, TURNS);
        rig.ask(&question(), writes(GREETING)).assert_fails(503, "4096 turns");
        uploads.pop();
        await_turns(&rig, TURNS - 1);
        assert_serves(&rig);
    });
}
