//! The limits on what an upstream can make the gateway hold.

use std::sync::LazyLock;

use truetoken_testkit::{Damage, Field, Reply};

use super::*;
use crate::serve::script::{ARGUMENTS, always, parsed_call, round, task, task_after};

static TEXT: LazyLock<String> = LazyLock::new(|| counting(0, MIB / 8));

#[test]
fn a_line_or_a_reply_without_end_is_an_error() {
    let rig = warm(Mode::Tokens, &[]);
    within(&rig, 160 * MIB, || {
        for start in [
            Reply::events("data: {"),
            Reply::events(": a comment"),
            Reply::bytes(200, "application/json", "{"),
        ] {
            rig.stream(&question(), always(start.damaged(Damage::Flood, 1.0))).assert_fails(502, "64 MiB");
            eventually("the upstream is dropped", || rig.upstream.hang_ups() == 1);
        }
    });
}

#[test]
fn an_event_with_a_damaged_start_is_an_error_and_not_a_gap() {
    let rig = warm(Mode::Chat, &[]);
    let [first, second] = [r#"{"content":"Do "}"#, r#"{"content":"not."}"#].map(chat_event);
    let end = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n";
    let ask = |middle: &str| rig.stream(&question(), always(Reply::events([&first, middle, end].concat())));
    for start in ["\0data:", "daWARN\nta:", "data\nWARN\n:", "data:\n\n"] {
        ask(&second.replacen("data:", start, 1)).assert_fails(502, "damaged event");
    }
    assert_eq!(ask(&format!("WARN\n: cost {{}}\nretry: 1\n{second}")).content, "Do not.");
}

#[test]
fn nothing_that_is_held_until_the_end_grows_without_bound() {
    let arguments =
        |_| chat_event(&format!(r#"{{"tool_calls":[{{"function":{{"arguments":"{}"}}}}]}}"#, *TEXT));
    let name =
        |number| chat_event(&format!(r#"{{"tool_calls":[{{"function":{{"name":"{number}{}"}}}}]}}"#, *TEXT));
    let unknown_fields = |number| chat_event(&format!(r#"{{"x{number}":"{}"}}"#, *TEXT));
    let calls = |number| chat_event(&format!(r#"{{"tool_calls":[{{"index":{number}}}]}}"#));
    let replies = [arguments, name, unknown_fields, calls].map(Reply::endless);
    for (reply, cause) in replies.into_iter().zip(["64 MiB", "64 MiB", "64 MiB", "1024 calls"]) {
        let rig = warm(Mode::Chat, &[]);
        within(&rig, 160 * MIB, || rig.stream(&task(), always(reply)).assert_fails(502, cause));
    }
}

#[test]
fn the_reasoning_that_was_used_longest_ago_is_forgotten() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    // Reasoning counts once for each of its calls, so that each of these turns fills 25 of the 64 MiB.
    let reasoning = &TEXT[..MIB / 8];
    let fields =
        [Field::Reasoning(reasoning.into())].into_iter().chain(vec![parsed_call("glob", ARGUMENTS); 200]);
    let turn = always(Reply::fields(fields));
    let call = || rig.ask(&task(), turn.clone()).calls[0]["id"].as_str().unwrap().to_owned();
    let is_kept = |id: &str| {
        let answer = rig.ask(&task_after(round(id, json!({}))), writes(GREETING));
        answer.sent[0].history_reasoning() == [Some(reasoning)]
    };
    let [first, second] = [call(), call()];
    assert!(is_kept(&first));
    let later = [call(), call()];
    assert_eq!([&first, &second, &later[0], &later[1]].map(|id| is_kept(id)), [true, false, true, true]);
}
