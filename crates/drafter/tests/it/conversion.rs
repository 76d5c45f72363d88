//! Other trainers' drafters, rewritten for both servers.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_drafter::{Launch, Target, convert, unroll};

use crate::support::{assert_fails, edit_json, fixture, read_json};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

/// A copy of a reference case's drafter, with an edited config.
fn drafter(case: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(fixture("reference").join(case).join("drafter").join(name), folder.path().join(name))
            .unwrap();
    }
    edit_json(&folder.path().join("config.json"), edit);
    folder
}

fn converted_config(source: &TempDir) -> Value {
    convert(source.path(), &source.path().join("out")).unwrap();
    read_json(&source.path().join("out/config.json"))
}

#[test]
fn a_speculators_drafter_becomes_flat_and_computes_the_same() {
    let source = drafter("speculators", |config| {
        config["norm_before_residual"] = json!(false);
        config[TAPS] = json!([2, 3, 4]);
    });
    let config = converted_config(&source);
    let out = source.path().join("out");
    assert_eq!(config["architectures"], json!(["LlamaForCausalLMEagle3"]));
    assert_eq!((&config[TAPS], &config["eagle_config"][TAPS]), (&json!([2, 3, 4]), &json!([1, 2, 3])));
    assert_eq!((&config["hidden_size"], &config["norm_output"]), (&json!(8), &json!(true)));
    assert!(config.get("speculators_model_type").is_none());

    let target = Target::open("target", &fixture("reference/speculators/target")).unwrap();
    let ids: Vec<u32> = (0..30).collect();
    let states: Vec<f32> = (0..30 * 32).map(|at| (at as f32).sin()).collect();
    let original_logits = unroll(source.path(), &target, &ids, &states, 3).unwrap();
    assert_eq!(unroll(&out, &target, &ids, &states, 3).unwrap(), original_logits);
    assert!(Launch::new("M", &out).unwrap().sglang.unwrap().join(" ").ends_with("draft-window-size 20"));
    assert_fails(convert(source.path(), &out), "already has a config.json");
}

#[test]
fn taps_are_numbered_as_sglang_reads_them_for_each_target() {
    let cases = [
        ("LlamaForCausalLM", [3, 30, 58], [2, 29, 57]),
        ("KimiK25ForConditionalGeneration", [2, 30, 58], [1, 29, 57]),
        ("DeepseekV3ForCausalLM", [3, 30, 58], [3, 30, 58]),
    ];
    for (target, taps, nested) in cases {
        let source = drafter("speculators", |config| {
            config["norm_before_residual"] = json!(false);
            config[TAPS] = json!(taps);
            config["speculators_config"] = json!({"verifier": {"architectures": [target]}});
        });
        assert_eq!(converted_config(&source)["eagle_config"][TAPS], json!(nested), "{target}");
    }
    let from_specforge = drafter("plain", |config| config["eagle_config"] = json!({TAPS: [1, 14, 26]}));
    assert_eq!(converted_config(&from_specforge)[TAPS], json!([2, 15, 27]));

    let unclear = drafter("plain", |config| config["eagle_config"] = json!({TAPS: [3, 30, 58]}));
    assert_fails(
        convert(unclear.path(), &unclear.path().join("out")),
        "[3, 30, 58] on Kimi or DeepSeek and [4, 31, 59]",
    );
    edit_json(&unclear.path().join("config.json"), |config| config[TAPS] = json!([3, 30, 58]));
    assert_eq!(converted_config(&unclear)["eagle_config"][TAPS], json!([3, 30, 58]));
}

#[track_caller]
fn assert_refused(case: &str, edit: fn(&mut Value), words: &str) {
    let source = drafter(case, edit);
    assert_fails(convert(source.path(), &source.path().join("out")), words);
    assert!(!source.path().join("out").exists());
}

#[test]
fn what_cannot_be_converted_is_named() {
    assert_refused("speculators", |_| {}, "norm_before_residual, which SGLang lacks");
    assert_refused(
        "speculators",
        |config| config["norm_before_residual"] = Value::Null,
        "norm_before_residual",
    );
    assert_refused(
        "speculators",
        |config| config["speculators_model_type"] = json!("dflash"),
        "not that of an EAGLE-3",
    );
    assert_refused(
        "speculators",
        |config| config["transformer_layer_config"]["model_type"] = json!("qwen3"),
        "qwen3",
    );
    assert_refused("speculators", |config| config["transformer_layer_config"] = json!([]), "hidden_size");
    assert_refused("plain", |config| config["num_hidden_layers"] = json!(2), "num_hidden_layers");
    assert_refused("plain", |config| config["num_attention_heads"] = json!(0), "num_attention_heads");
    assert_refused(
        "plain",
        |config| config["intermediate_size"] = json!(11),
        "has shape [10, 8], not [11, 8]",
    );
    assert_refused("plain", |config| config["vocab_size"] = json!(36), "d2t");
    assert_refused("plain", |config| config["fc_norm"] = json!(true), "no fc_norm.0.weight");
    assert_refused("plain", |config| config[TAPS] = json!([1, 2]), TAPS);
}
