//! Every assistant turn is written anew, and recorded tool results are replayed where they fit.

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server};

use super::rig::{Rig, call, masked, section, weather_tool};

/// Asks for two cities at once, gets their results in the other order, and asks again.
fn recording() -> Value {
    let called = |id: &str, city: &str| json!({"id": id, "function": {"name": "weather", "arguments": {"city": city}}});
    json!({"tools": weather_tool(), "messages": [
        {"role": "user", "content": "Oslo and Rome?"},
        {"role": "assistant", "content": "RECORDED", "tool_calls": [called("a", "Oslo"), called("b", "Rome")]},
        {"role": "tool", "tool_call_id": "b", "content": "warm"},
        {"role": "tool", "tool_call_id": "a", "content": "cold"},
        {"role": "assistant", "content": "RECORDED"},
        {"role": "user", "content": "Thanks"},
        {"role": "assistant", "content": "RECORDED"},
    ]})
}

fn asks_for(cities: &[&str]) -> Reply {
    let calls =
        cities.iter().enumerate().map(|(at, city)| call("weather", at, &format!(r#"{{ "city":"{city}" }}"#)));
    Reply::writes(format!("Ask.</think>{}", section(&calls.collect::<Vec<_>>())))
}

fn replay(first: Reply, flags: &str) -> (Rig, Value) {
    let rig = Rig::new(Server::Sglang, 0);
    rig.prompts([recording()]);
    rig.upstream.replies([
        first,
        Reply::writes("Tell.</think>Mixed."),
        Reply::writes("Bow.</think>Welcome."),
    ]);
    let report = rig.generate(flags).succeeded();
    (rig, report)
}

#[test]
fn parallel_calls_get_their_own_results_in_any_order() {
    let (rig, report) = replay(asks_for(&["Rome", "Oslo"]), "");
    assert_eq!(report["ended_early"], json!({}));
    rig.assert_rows(3);
    let last = &rig.upstream.requests()[2].prompt;
    for part in
        ["functions.weather:0\nwarm", "functions.weather:1\ncold", r#"{ "city":"Rome" }"#, "Mixed.", "Thanks"]
    {
        assert!(last.contains(part), "{last} lacks {part}");
    }
    assert!(!last.contains("RECORDED"));
    let rows = rig.rows();
    assert!(
        rows.iter()
            .enumerate()
            .all(|(turn, row)| row["turn"] == turn && row["conversation"] == rows[0]["conversation"])
    );

    // The template keeps reasoning until the user speaks again, so only the first row begins the next.
    assert_eq!(rig.run("export run --out out/train.jsonl --json").succeeded()["merged"], 1);
    assert_eq!(masked(&rig.lines("out")[0], 1), [masked(&rows[0], 1), masked(&rows[1], 1)].concat());
}

#[test]
fn other_calls_end_the_conversation_and_are_counted() {
    let others = [
        asks_for(&["Oslo"]),
        asks_for(&["Oslo", "Bern"]),
        asks_for(&["Oslo", "Rome", "Rome"]),
        Reply::writes("No.</think>No."),
    ];
    for first in others {
        let (rig, report) = replay(first, "");
        assert_eq!(report["ended_early"], json!({"its calls were not the recorded ones": 1}));
        assert_eq!(rig.generate("").succeeded()["ended_early"], report["ended_early"]);
        assert_eq!((rig.rows().len(), rig.upstream.requests().len()), (1, 1));
    }
}

#[test]
fn calls_may_be_matched_by_name_after_the_exact_ones() {
    let (rig, _) = replay(asks_for(&["Bern", "Oslo"]), "--match-calls name");
    let second = &rig.upstream.requests()[1].prompt;
    assert!(second.contains("weather:0\nwarm") && second.contains("weather:1\ncold"), "{second}");
}

#[test]
fn a_turn_that_was_cut_goes_on_only_if_it_has_an_answer() {
    for (text, rows) in [("Hm.</think>A very long answer", 2), ("A very long thought, and more", 1)] {
        let rig = Rig::new(Server::Vllm, 0);
        rig.prompts([json!({"turns": ["One", "Two"]})]);
        rig.upstream.replies([Reply::writes(text)]);
        rig.generate("--max-tokens 12").succeeded();
        rig.assert_rows(rows);
    }
}
