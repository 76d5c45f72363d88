//! Every assistant turn is written anew: from the recorded history, or from the model's own while that fits.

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

/// An agent that looks up a city in each of its turns but the last.
fn trajectory(turns: usize, result: &str) -> Value {
    let mut messages = vec![json!({"role": "user", "content": "Look around"})];
    for round in 0..turns - 1 {
        let function = json!({"name": "weather", "arguments": {"city": format!("City {round}")}});
        let calls = json!([{"id": "a", "function": function}]);
        messages.push(json!({"role": "assistant", "tool_calls": calls}));
        messages.push(json!({"role": "tool", "tool_call_id": "a", "content": result}));
    }
    json!({"tools": weather_tool(), "messages": messages})
}

#[test]
fn every_turn_of_a_trajectory_gives_a_row_whatever_the_model_does() {
    for server in [Server::Sglang, Server::OpenRouter] {
        let rig = Rig::new(server, 0);
        rig.prompts([trajectory(12, "Rain")]);
        let estimate = rig.generate("--dry-run").succeeded();
        rig.upstream.script(|request| match request.number {
            2 => Reply::writes("Nothing to say.</think>"),
            5 => Reply::error(400, "Not now"),
            _ => asks_for(&["Elsewhere"]),
        });
        rig.generate("").failed("1 turn failed");
        assert_eq!(rig.generate("").succeeded()["ended_early"], json!({}));
        rig.assert_rows(12);
        assert_eq!(rig.upstream.requests().len(), 13);

        let rows = rig.rows();
        let history = &rows[11]["messages"].as_array().unwrap()[..23];
        for (round, pair) in history[1..].chunks(2).enumerate() {
            let call = &pair[0]["tool_calls"][0];
            assert_eq!(call["function"]["arguments"], format!(r#"{{"city":"City {round}"}}"#));
            assert_eq!([&pair[1]["tool_call_id"], &pair[1]["content"]], [&call["id"], &json!("Rain")]);
        }
        let prompt_tokens: usize = rows.iter().map(|row| masked(row, 0).len()).sum();
        let ceiling = estimate["max_prompt_tokens"].as_u64().unwrap() as usize;
        assert!((prompt_tokens..2 * prompt_tokens).contains(&ceiling), "{prompt_tokens} {ceiling}");
    }
}

#[test]
fn recorded_words_and_reasoning_are_shown_and_the_models_own_where_there_are_none() {
    let rig = Rig::new(Server::Sglang, 0);
    let mut recorded = recording();
    recorded["messages"][1]["reasoning_content"] = json!("THOUGHT");
    rig.prompts([recorded, json!({"turns": ["One", "Two"]})]);
    rig.generate("").succeeded();
    rig.assert_rows(5);
    let requests = rig.upstream.requests();
    let count = |part: &str| requests.iter().filter(|request| request.prompt.contains(part)).count();
    assert_eq!(count("<think>THOUGHT</think>RECORDED<|tool_calls"), 1);
    assert_eq!(count("RECORDED<|im_end|><|im_user|>user<|im_middle|>Thanks"), 1);
    assert_eq!(count("Done<|im_end|><|im_user|>user<|im_middle|>Two"), 1);
    assert_eq!(count("Done"), 1);
}

#[test]
fn turns_past_a_call_without_its_result_are_not_dropped_in_silence() {
    let rig = Rig::new(Server::Sglang, 0);
    let mut recorded = recording();
    rig.prompts([recorded.clone()]);
    assert!(!rig.generate("--dry-run").stderr.contains("end early"));
    recorded["messages"].as_array_mut().unwrap().drain(2..5);
    rig.prompts([recorded]);
    assert!(rig.generate("--dry-run").stderr.contains("some conversations end early"));
}

#[test]
fn a_long_trajectorys_history_is_stored_once() {
    let rig = Rig::new(Server::Sglang, 0);
    rig.prompts([trajectory(20, &"Rain. ".repeat(400))]);
    rig.generate("").succeeded();
    rig.assert_rows(20);
    let rows = rig.rows();
    for (row, request) in rows.iter().zip(rig.upstream.requests()) {
        assert_eq!(masked(row, 0), request.prompt_ids);
    }
    let stored = std::fs::metadata(rig.path("run/rows/0-of-1.jsonl")).unwrap().len() as usize;
    assert!(stored < 2 * rows[19].to_string().len());
}

#[test]
fn parallel_calls_get_their_own_results_in_any_order() {
    let (rig, report) = replay(asks_for(&["Rome", "Oslo"]), "--history own");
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
        let (rig, report) = replay(first, "--history own");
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
