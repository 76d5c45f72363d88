//! The commands that serve a model with its drafter.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_codec::Family;
use truetoken_drafter::{Launch, LaunchTarget, Target};

use crate::support::{edit_json, fixture};

const KIMI: &str = "moonshotai/Kimi-K2.5";

/// A copy of the plain case's drafter or target, with these settings changed.
fn copy_of(part: &str, changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(fixture("reference/plain").join(part).join(name), folder.path().join(name)).unwrap();
    }
    edit_json(&folder.path().join("config.json"), |config| {
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    folder
}

fn lines(launch: Launch) -> [String; 2] {
    [launch.vllm.join(" "), launch.sglang.unwrap().join(" ")]
}

#[test]
fn a_drafter_of_kimis_shape_gets_the_flags_of_moonshots_guide() {
    let shape = json!({"vocab_size": 163_840, "hidden_size": 7168, "max_position_embeddings": 4096});
    let drafter = copy_of("drafter", shape);
    let [vllm, sglang] = lines(Launch::new(KIMI, drafter.path()).unwrap());
    for line in [&vllm, &sglang] {
        assert!(line.contains(&format!("{KIMI} --tensor-parallel-size 8 --trust-remote-code")), "{line}");
        assert!(line.contains("--tool-call-parser kimi_k2 --reasoning-parser kimi_k2"), "{line}");
    }
    assert!(sglang.starts_with("env SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 python"), "{sglang}");
}

#[test]
fn a_models_files_decide_its_flags() {
    let drafter = fixture("reference/plain/drafter");
    let small = Target::open("small", &fixture("reference/plain/target")).unwrap();
    for line in lines(Launch::for_target(&LaunchTarget::of(&small, None, Family::PLAIN), &drafter).unwrap()) {
        assert!(line.contains("small --speculative"), "{line}");
    }

    let folder = copy_of("target", json!({"auto_map": {"AutoConfig": "configuration.Config"}}));
    for (gigabytes, gpus) in [(141_u64, 4), (595, 8), (1030, 16)] {
        let index = json!({"metadata": {"total_size": gigabytes * 1_000_000_000}, "weight_map": {}});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        let target =
            LaunchTarget::of(&Target::open("large", folder.path()).unwrap(), Some("v2"), Family::PLAIN);
        for line in lines(Launch::for_target(&target, &drafter).unwrap()) {
            let flags = format!("large --revision v2 --tensor-parallel-size {gpus} --trust-remote-code");
            assert!(line.contains(&flags), "{line}");
        }
    }
}
