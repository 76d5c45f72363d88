//! `--stream-arguments`: calls arrive as they are written, and what that gives up.

use serde_json::{Value, json};
use truetoken_testkit::{Fault, Reply};

use super::rig::{CHAT_ROUTE, Rig, block_on, fetch};
use super::script::*;

const FLAGS: &[&str] = &["--stream-arguments"];
const TWO_CALLS: &str =
    r#"PLAN</think>Now.«‹functions.glob:0¦ {"pattern": "src/**/*.rs"} ›‹functions.clock.now:1¦{}›»"#;

/// The events of a streamed request to `route`.
fn events(rig: &Rig, route: &str, body: &Value, reply: Reply) -> Vec<Value> {
    rig.upstream.replies([reply.in_chunks_of(2)]);
    let body = fetch(rig.post(route, &with(body, json!({"stream": true})))).body;
    body.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
}

/// Each call's name and the pieces of its arguments, and the finish reason or `error`.
fn calls(rig: &Rig, body: &Value, shorthand: &str) -> (Vec<(String, Vec<String>)>, String) {
    let events = events(rig, CHAT_ROUTE, body, reply(shorthand));
    let mut calls: Vec<(String, Vec<String>)> = Vec::new();
    for piece in events.iter().filter_map(|event| event["choices"][0]["delta"]["tool_calls"].get(0)) {
        assert_eq!(piece["id"].is_string(), piece["function"]["name"].is_string());
        calls.extend(piece["function"]["name"].as_str().map(|name| (name.into(), Vec::new())));
        assert_eq!(piece["index"], calls.len() - 1);
        calls.last_mut().unwrap().1.push(piece["function"]["arguments"].as_str().unwrap().into());
    }
    let finish = events.last().unwrap()["choices"][0]["finish_reason"].as_str().unwrap_or("error");
    (calls, finish.into())
}

fn joined(calls: &[(String, Vec<String>)]) -> Vec<String> {
    calls.iter().map(|(name, pieces)| format!("{name}{}", pieces.concat())).collect()
}

#[test]
fn the_pieces_join_to_the_calls_that_a_whole_reply_has() {
    for rig in Rig::each_mode(FLAGS) {
        let (calls, finish) = calls(&rig, &task(), TWO_CALLS);
        assert!(calls[0].1.len() > 2 && calls.iter().all(|(_, pieces)| pieces[0].starts_with('{')));
        assert_eq!([joined(&calls).concat(), finish], rig.ask(&task(), writes(TWO_CALLS)).outcome()[1..]);
    }
}

#[test]
fn arguments_arrive_before_the_call_is_closed() {
    for rig in Rig::each_mode(FLAGS) {
        let unfinished = reply(r#"PLAN</think>«‹functions.glob:0¦{"pattern": "needle"#);
        rig.upstream.replies([unfinished.then(Fault::Stall)]);
        block_on(async {
            let mut response =
                rig.post(CHAT_ROUTE, &with(&task(), json!({"stream": true}))).send().await.unwrap();
            while !String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).contains("arguments") {}
        });
    }
}

#[test]
fn calls_that_the_caller_ruled_out_are_never_begun() {
    let glob = r#"glob{"pattern": "src/**/*.rs"}"#;
    let only_clock = json!({"tool_choice": {"type": "function", "function": {"name": "clock.now"}}});
    let rig = Rig::each_mode(FLAGS).last().unwrap();
    for (choice, expected) in [
        (json!({"tool_choice": "none"}), vec![]),
        (json!({"parallel_tool_calls": false}), vec![glob]),
        (only_clock, vec!["clock.now{}"]),
    ] {
        assert_eq!(joined(&calls(&rig, &with(&task(), choice), TWO_CALLS).0), expected);
    }
}

#[test]
fn a_call_that_has_begun_is_not_tried_again() {
    for rig in Rig::each_mode(FLAGS) {
        for (tool, arguments, ending) in [
            ("glob", r#"{"pattern": "*""#, "error"),
            ("glob", r#"{"pattern": 7}"#, "tool_calls"),
            ("web-search", r#"{"terms": "[\"a\"]"}"#, "tool_calls"),
        ] {
            let (calls, finish) =
                calls(&rig, &task(), &format!("PLAN</think>«‹functions.{tool}:0¦{arguments}›»"));
            assert_eq!((joined(&calls), &*finish), (vec![format!("{tool}{arguments}")], ending));
            assert_eq!(rig.upstream.requests().len(), 1);
        }
    }
}

#[test]
fn a_turn_with_no_call_begun_still_recovers() {
    for rig in Rig::each_mode(FLAGS) {
        assert_eq!(rig.stream(&task(), once(reply("PLAN</think> "))).turn(), [PLAN, "", GLOB, "tool_calls"]);
    }
}

#[test]
fn the_block_apis_stream_pieces_and_leave_a_cut_call_open() {
    let schema = &task()["tools"][0]["function"]["parameters"];
    let asked = json!([{"role": "user", "content": "What files are here?"}]);
    let apis = [
        (
            "/v1/messages",
            json!({"messages": asked, "tools": [{"name": "glob", "input_schema": schema}]}),
            ["max_tokens", "/delta/partial_json", "content_block_stop"],
        ),
        (
            "/v1/responses",
            json!({"input": asked, "tools": [{"type": "function", "name": "glob", "parameters": schema}]}),
            ["max_output_tokens", "/delta", "response.output_item.done"],
        ),
    ];
    let rig = Rig::each_mode(FLAGS).next().unwrap();
    let whole = rig.upstream.encode(&kimi(CALL)).len();
    for (route, body, [limit, piece, closing]) in apis {
        for (tokens, closed_blocks) in [(1000, 2), (whole - 4, 1)] {
            let events = events(&rig, route, &with(&body, json!({limit: tokens})), reply(CALL));
            let is_about_call = |event: &&Value| event["index"] == 1 || event["output_index"] == 1;
            let pieces: Vec<_> = events
                .iter()
                .filter(is_about_call)
                .filter_map(|event| event.pointer(piece)?.as_str())
                .collect();
            assert!(pieces.len() > 1 && ARGUMENTS.starts_with(&pieces.concat()), "{pieces:?}");
            assert_eq!(pieces.concat() == ARGUMENTS, closed_blocks == 2);
            assert_eq!(events.iter().filter(|event| event["type"] == closing).count(), closed_blocks);
        }
    }
}
