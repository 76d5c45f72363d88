//! Which drafters load, and what they guess.

use serde_json::{Value, json};
use truetoken_engine::{DrafterConfig, Engine, Error, Options, Request};

use crate::tiny::{Tensor, Tiny, VOCAB, prompt};
use crate::{complete, greedy, reference, threads};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

/// Every few tokens, so that no index in the drafter's head is its id.
fn some_tokens() -> Vec<u32> {
    (3..VOCAB as u32).step_by(2).collect()
}

/// The same drafter as speculators would save it.
fn in_speculators_layout(drafter: &Tiny) -> Tiny {
    let mut config = json!({
        "speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"],
        "speculators_config": {"verifier": {"name_or_path": "some/model"}},
        "transformer_layer_config": drafter.config, "target_hidden_size": null,
    });
    for name in ["draft_vocab_size", TAPS, "norm_before_fc", "norm_output"] {
        config[name] = config["transformer_layer_config"].as_object_mut().unwrap().remove(name).into();
    }
    let renamed =
        drafter.tensors.iter().map(|(name, tensor)| (name.replace("midlayer", "layers.0"), tensor.clone()));
    Tiny { config, tensors: renamed.collect() }
}

/// Checks each chain that the engine drafts with `saved` against the reference's for `drafter`. The request is
/// steered to tokens that the drafter guesses, so that chains follow accepted drafts as well as rejected ones.
fn drafts_as_the_reference_does(drafter: &Tiny, saved: &Tiny) {
    let model = Tiny::new();
    let engine = model.speculating(saved, threads(2));
    let mut tokens = prompt(5, 58);
    let mut request = Request { report_drafts: true, ..greedy(&tokens, 40) };
    let guesses = complete(&engine, request.clone()).passes.into_iter().flat_map(|(drafts, _)| drafts);
    request.sampling.logit_bias = guesses.take(4).map(|token| (token, 30.0)).collect();
    let completion = complete(&engine, request);

    let mut known = tokens.len() + 1;
    tokens.extend(completion.tokens);
    let streams = reference::streams(&model, &tokens);
    assert!(completion.passes.len() > 8);
    for (drafts, accepted) in completion.passes {
        assert_eq!(
            drafts,
            reference::drafts(&model, drafter, &streams, &tokens[..known], drafts.len()),
            "{known}"
        );
        assert_eq!(drafts.len(), (tokens.len() - known - 1).min(3));
        known += accepted + 1;
    }
}

#[test]
fn drafts_are_the_references_for_every_variant() {
    for changes in [
        json!({}),
        json!({"norm_before_residual": true}),
        json!({"norm_before_fc": true}),
        json!({"fc_norm": true, "norm_output": true}),
        json!({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 80, "rope_theta": 500}),
        json!({"rope_scaling": {
            "rope_type": "yarn", "factor": 4, "beta_fast": 4, "original_max_position_embeddings": 256,
        }}),
        json!({"layer_types": ["sliding_attention"], "sliding_window": 9}),
    ] {
        let drafter = Tiny::drafter(&some_tokens(), changes);
        drafts_as_the_reference_does(&drafter, &drafter);
    }
}

#[test]
fn a_drafter_from_speculators_has_its_own_names_and_defaults() {
    let mut saved = Tiny::drafter(&some_tokens(), json!({"norm_before_fc": true, "norm_output": true}));
    saved.tensors.insert("embed_tokens.weight".into(), Tiny::new().tensors["lm_head.weight"].clone());
    let meant = saved.clone().configured(json!({"norm_before_residual": true}));
    drafts_as_the_reference_does(&meant, &in_speculators_layout(&saved));
}

#[test]
fn a_drafter_from_specforge_numbers_blocks_and_may_keep_the_whole_vocabulary() {
    let all: Vec<u32> = (0..VOCAB as u32).collect();
    let meant = Tiny::drafter(&all, json!({TAPS: [1, 2, 1]}));
    let mut saved = meant.clone().configured(json!({TAPS: null, "eagle_config": {TAPS: [0, 1, 0]}}));
    saved.tensors.remove("d2t");
    drafts_as_the_reference_does(&meant, &saved);
}

#[test]
fn a_config_is_read_even_if_the_engine_cannot_run_it() {
    let yarn = json!({"type": "yarn", "factor": 64});
    let folder = Tiny::drafter(&[4, 9], json!({"rope_scaling": yarn, TAPS: null})).save();
    let config = DrafterConfig::read(folder.path()).unwrap();
    assert_eq!(config.rope_scaling, Some(yarn));
    assert_eq!(config.taps(61).unwrap(), [2, 30, 58]);
    assert_eq!(config.vocabulary().unwrap(), [4, 9]);
}

fn refusal(drafter: &Tiny) -> String {
    let folder = drafter.save();
    let options = Options { drafter: Some(folder.path().into()), ..threads(1) };
    let error = Engine::load(Tiny::new().save().path(), options).unwrap_err();
    assert!(matches!(error, Error::Drafter { .. }), "{error}");
    error.to_string()
}

#[test]
fn other_models_drafters_and_other_methods_are_refused_with_the_cause() {
    let stranger =
        json!({"format_version": 1, "target": "other/model", "target_fingerprint": "0123456789abcdef"});
    let cases: [(Value, &str); 10] = [
        (json!({"vocab_size": 151}), "another model: it expects 151 token ids"),
        (json!({"target_hidden_size": 64}), "hidden size of 64, not 150 and 72"),
        (json!({TAPS: [2, 15, 27]}), "this model has 2 blocks"),
        (json!({"truetoken": stranger}), "another model (\"other/model\"): it was trained on other weights"),
        (json!({"truetoken": {"format_version": 2}}), "update truetoken"),
        (json!({"architectures": ["LlamaForCausalLM"], "draft_vocab_size": null}), "not that of an EAGLE-3"),
        (json!({"num_hidden_layers": 2}), "it has num_hidden_layers 2"),
        (json!({"rope_scaling": {"rope_type": "dynamic"}}), "it has rope_type \"dynamic\""),
        (json!({"fc_norm": true}), "fc_norm.0.weight is missing"),
        (
            json!({TAPS: [1, 2]}),
            "config.json is damaged: eagle_aux_hidden_state_layer_ids has an invalid length",
        ),
    ];
    for (changes, words) in cases {
        let message = refusal(&Tiny::drafter(&[4, 9], json!({})).configured(changes));
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn damaged_weights_are_refused_with_the_tensor() {
    for (name, value, words) in
        [("d2t", 149.0, "offsets, not ids"), ("fc.weight", f32::NAN, "fc.weight holds")]
    {
        let mut drafter = Tiny::drafter(&[4, 9], json!({}));
        let Tensor { values, .. } = drafter.tensors.get_mut(name).unwrap();
        values[1] = value;
        let message = refusal(&drafter);
        assert!(message.contains(words), "{message}");
    }
}
