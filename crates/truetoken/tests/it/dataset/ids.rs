//! The ids of a row are those that the model wrote.

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Upstream, toy_plain};

use super::rig::{Rig, call, masked, routed, section, weather_tool};

fn defects(row: &Value) -> Vec<&str> {
    row["defects"].as_array().unwrap().iter().map(|defect| defect["kind"].as_str().unwrap()).collect()
}

#[test]
fn token_mode_keeps_every_sampled_id() {
    for server in Server::WITH_TOKENS {
        let (rig, text) = (Rig::new(server, 1), "蟹 🦀\n</think>\n🦀 here ");
        rig.upstream.replies([Reply::writes(text)]);
        rig.generate("").succeeded();
        let row = &rig.rows()[0];
        assert_eq!(masked(row, 0), rig.upstream.requests()[0].prompt_ids, "{server:?}");
        assert_eq!(masked(row, 1), rig.upstream.encode(&format!("{text}<|im_end|>")), "{server:?}");
        assert_eq!((&row["origin"], &row["finish_reason"]), (&json!("sampled"), &json!("stop")));
        assert_eq!(
            row["messages"][1],
            json!({"role": "assistant", "content": "\n🦀 here ", "reasoning_content": "蟹 🦀\n"})
        );
        assert_eq!(row["reasoning_tokens"], rig.upstream.encode("蟹 🦀\n</think>").len());
        rig.assert_rows(1);
    }
}

#[test]
fn chat_mode_rebuilds_the_same_ids_from_every_dialect() {
    let text =
        format!(" Look. </think>\nOne moment. {}", section(&[call("weather", 0, r#"{"city":  "Zürich"}"#)]));
    for server in Server::WITH_CHAT.into_iter().chain([Server::VllmWithoutParsers]) {
        let rig = Rig::new(server, 0);
        rig.prompts([json!({"prompt": "Weather?", "tools": weather_tool()})]);
        rig.upstream.replies([Reply::writes(&text).prompted_with(rig.prompt_tokens())]);
        rig.generate("--mode chat").succeeded();
        let row = &rig.rows()[0];
        assert_eq!(masked(row, 1), rig.upstream.encode(&format!("{text}<|im_end|>")), "{server:?}");
        assert_eq!((&row["origin"], &row["finish_reason"]), (&json!("rebuilt"), &json!("tool_calls")));
        assert_eq!((&row["count_difference"], defects(row)), (&Value::Null, vec![]), "{server:?}");
        rig.assert_rows(1);
    }
}

#[test]
fn reasoning_is_rebuilt_from_wherever_it_came() {
    let details = json!([{"type": "reasoning.text", "text": "Hm"}]);
    let cases = [
        (json!({"reasoning_details": details, "content": " Yes"}), "stop", "Hm</think> Yes<|im_end|>"),
        (json!({"content": "<think>Hm</think> Yes"}), "stop", "Hm</think> Yes<|im_end|>"),
        (json!({"content": "Hm</think> Yes"}), "stop", "Hm</think> Yes<|im_end|>"),
        (json!({"content": "Yes"}), "stop", "</think>Yes<|im_end|>"),
        (json!({"reasoning": "Hm", "content": "Ye"}), "length", "Hm</think>Ye"),
        (json!({"reasoning": "Hm", "content": null}), "length", "Hm"),
        (json!({"content": "Hm"}), "length", "Hm"),
    ];
    for (message, finish, written) in cases {
        let rig = Rig::new(Server::OpenRouter, 1);
        let ids = rig.upstream.encode(written);
        rig.upstream.replies([routed("A", message.clone(), finish, ids.len())]);
        rig.generate("").succeeded();
        let row = &rig.rows()[0];
        assert_eq!((masked(row, 1), defects(row)), (ids, vec![]), "{message}");
    }
}

#[test]
fn a_broken_turn_is_stored_as_written_with_its_defect() {
    let cases = [
        ("Plan.</think> ".to_owned(), "empty-turn"),
        ("Never closed.".to_owned(), "reasoning-only"),
        (format!("Go.</think>{}", section(&[call("weather", 0, r#"{"city": "Oslo""#)])), "bad-arguments"),
        (format!("Go.</think>{}", section(&[call("weather", 0, r#"{"city": 7}"#)])), "bad-arguments"),
        (format!("Go.{}", section(&[call("weather", 0, "{}")])), "markers-leak"),
    ];
    for (text, defect) in cases {
        let rig = Rig::new(Server::Sglang, 0);
        rig.prompts([json!({"prompt": "Weather?", "tools": weather_tool()})]);
        rig.upstream.replies([Reply::writes(&text)]);
        assert_eq!(rig.generate("").succeeded()["defective"], 1);
        let row = &rig.rows()[0];
        assert_eq!(
            (masked(row, 1), defects(row)),
            (rig.upstream.encode(&format!("{text}<|im_end|>")), vec![defect])
        );
        assert_eq!(rig.upstream.requests().len(), 1);
    }
}

#[test]
fn a_cut_turn_has_no_end_token_and_no_defect() {
    let rig = Rig::new(Server::Vllm, 0);
    rig.prompts([json!({"prompt": "Weather?", "tools": weather_tool()})]);
    let text = format!("Go.</think>{}", section(&[call("weather", 0, r#"{"city": "Oslo"}"#)]));
    rig.upstream.replies([Reply::writes(&text)]);
    assert_eq!(rig.generate("--max-tokens 30").succeeded()["truncated"], 1);
    let row = &rig.rows()[0];
    assert_eq!((masked(row, 1), defects(row)), (rig.upstream.encode(&text)[..30].to_vec(), vec![]));
    rig.assert_rows(1);
}

#[test]
fn a_model_without_call_markup_stays_in_token_mode_with_tools() {
    let rig = Rig::with(Upstream::of(Server::LlamaCpp).model(toy_plain()).start());
    rig.prompts([json!({"prompt": "Weather?", "tools": weather_tool()})]);
    rig.upstream.replies([Reply::writes("Sunny.")]);
    rig.generate("").succeeded();
    assert_eq!(rig.rows()[0]["origin"], "sampled");
}

#[test]
fn sampling_is_the_models_own_unless_given() {
    let rig = Rig::new(Server::Vllm, 2);
    let own = json!({"temperature": 0.6, "top_p": 0.95});
    std::fs::write(rig.upstream.model().join("generation_config.json"), own.to_string()).unwrap();
    let report = rig.generate("--mode chat --top-p 0.5").succeeded();
    let requests = rig.upstream.requests();
    for settings in [&report["sampling"], &requests[0].body] {
        assert_eq!(
            [&settings["temperature"], &settings["top_p"], &settings["max_tokens"]],
            [0.6, 0.5, 16384.0]
        );
    }
    assert_eq!(requests[0].seed(), None);
}

#[test]
fn a_seed_gives_each_turn_its_own_and_the_same_in_every_run() {
    let seeds = || {
        let rig = Rig::new(Server::Vllm, 2);
        rig.generate("--seed 7 --concurrency 1").succeeded();
        rig.upstream.requests().iter().map(|request| request.seed().unwrap()).collect::<Vec<_>>()
    };
    let first = seeds();
    assert!(first[0] != first[1] && first == seeds());
}
