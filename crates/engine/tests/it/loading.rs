//! Checkpoints as they are published, and as they are damaged.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_engine::{Engine, Error, ModelConfig, Options, Simd};

use crate::tiny::{PAGE_BYTES, Tiny, prompt};
use crate::{complete, greedy, threads};

fn tokens(folder: &TempDir) -> Vec<u32> {
    complete(&Engine::load(folder.path(), threads(1)).unwrap(), greedy(&prompt(1, 20), 20)).tokens
}

#[track_caller]
fn assert_refused(folder: &TempDir, expected: &str) {
    let message = Engine::load(folder.path(), threads(1)).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn rewrite(path: &Path, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    fs::write(path, change(fs::read(path).unwrap())).unwrap();
}

#[test]
fn number_formats_and_shards_give_the_same_tokens() {
    let model = Tiny::bit_sensitive();
    let expected = tokens(&model.save());
    for (dtype, shards) in [(Dtype::F16, 1), (Dtype::F32, 1), (Dtype::BF16, 3)] {
        assert_eq!(tokens(&model.save_as(dtype, shards)), expected, "{dtype:?} in {shards}");
    }
}

fn config_with(changes: Value) -> ModelConfig {
    ModelConfig::read(Tiny::new().configured(changes).save().path()).unwrap()
}

#[test]
fn other_spellings_of_a_config_mean_the_same() {
    let expected =
        config_with(json!({"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2}}));
    assert_ne!(expected, config_with(json!({})));
    assert_eq!(
        expected,
        config_with(json!({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}))
    );
    let parameters = json!({"rope_type": "linear", "factor": 2, "rope_theta": 500});
    assert_eq!(expected, config_with(json!({"rope_theta": null, "rope_parameters": parameters})));
    assert_eq!(
        config_with(json!({})),
        config_with(json!({"head_dim": null, "rope_theta": null, "architectures": null}))
    );

    let folder = Tiny::new().save();
    rewrite(&folder.path().join("config.json"), |text| ["\u{feff}".as_bytes(), &text, b"\r\n"].concat());
    assert_eq!(ModelConfig::read(folder.path()).unwrap(), config_with(json!({})));
}

#[test]
fn other_architectures_are_refused_from_the_config_alone() {
    for (expected, changes) in [
        ("kimi_k25", json!({"model_type": "kimi_k25", "hidden_size": null})),
        ("Eagle3", json!({"architectures": ["LlamaForCausalLMEagle3"]})),
        ("neither model_type nor architectures", json!({"model_type": null, "architectures": null})),
        ("gelu", json!({"hidden_act": "gelu"})),
        ("attention_bias", json!({"attention_bias": true})),
        ("mlp_bias", json!({"mlp_bias": true})),
        ("sliding_window", json!({"sliding_window": 4096})),
        ("quantization_config", json!({"quantization_config": {"bits": 4}})),
        ("dynamic", json!({"rope_scaling": {"type": "dynamic", "factor": 4}})),
        ("partial_rotary_factor", json!({"partial_rotary_factor": 0.5})),
    ] {
        let folder = Tiny::new().configured(changes).save();
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        let error = ModelConfig::read(folder.path()).unwrap_err();
        assert!(matches!(&error, Error::Unsupported(feature) if feature.contains(expected)), "{error}");
    }
}

#[test]
fn a_config_that_cannot_be_right_is_refused() {
    for (expected, changes) in [
        ("vocab_size", json!({"vocab_size": null})),
        ("num_attention_heads", json!({"num_attention_heads": 0})),
        ("hidden_size", json!({"hidden_size": "72"})),
        ("not a multiple of num_key_value_heads", json!({"num_key_value_heads": 4})),
        ("head_dim", json!({"head_dim": 13})),
        ("rms_norm_eps", json!({"rms_norm_eps": -1})),
        ("rope_theta", json!({"rope_theta": 0})),
        ("low_freq_factor", json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}})),
        ("config.json implies [4000000000, 72]", json!({"vocab_size": 4_000_000_000u32})),
        ("model.layers.2.self_attn.q_proj.weight is missing", json!({"num_hidden_layers": u32::MAX})),
        ("model.layers.1", json!({"num_hidden_layers": 1})),
    ] {
        assert_refused(&Tiny::new().configured(changes).save(), expected);
    }
}

#[test]
fn a_cut_or_missing_file_is_named() {
    for name in ["config.json", "model.safetensors.index.json", "1.safetensors"] {
        let folder = Tiny::new().save_as(Dtype::BF16, 2);
        let path = folder.path().join(name);
        rewrite(&path, |bytes| bytes[..bytes.len() - 1].to_vec());
        assert_refused(&folder, &format!("{name} is damaged"));
        for contents in ["", "version https://git-lfs.github.com/spec/v1\n"] {
            fs::write(&path, contents).unwrap();
            assert_refused(&folder, &format!("{name} is damaged"));
        }
        fs::remove_file(&path).unwrap();
        assert_refused(&folder, "cannot read");
    }
}

#[test]
fn an_index_cannot_point_outside_its_folder() {
    let folder = Tiny::new().save_as(Dtype::BF16, 2);
    let index = json!({"weight_map": {"lm_head.weight": "../0.safetensors"}});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(&folder, "is not a file in its folder");
}

#[test]
fn weights_that_are_missing_quantised_or_not_finite_are_refused() {
    assert_refused(&Tiny::new().save_as(Dtype::I8, 1), "I8 weights");
    let mut model = Tiny::new();
    model.tensors.remove("lm_head.weight");
    assert_refused(&model.save(), "lm_head.weight is missing");
    for (dtype, value) in [(Dtype::BF16, f32::NAN), (Dtype::F16, f32::INFINITY), (Dtype::F32, f32::NAN)] {
        let mut model = Tiny::new();
        model.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().values[77] = value;
        assert_refused(&model.save_as(dtype, 1), "up_proj.weight holds values that are not finite");
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let folder = Tiny::new().save();
    let small = Options { cache_bytes: PAGE_BYTES - 1, ..threads(1) };
    let refusal = Engine::load(folder.path(), small).unwrap_err().to_string();
    assert!(refusal.contains(&format!("cache_bytes must be at least {PAGE_BYTES}")));
    let foreign = if Simd::available().contains(&Simd::Neon) { Simd::Avx2 } else { Simd::Neon };
    let refusal = Engine::load(folder.path(), Options { simd: Some(foreign), ..threads(1) }).unwrap_err();
    assert!(refusal.to_string().contains("this CPU lacks"));
}
