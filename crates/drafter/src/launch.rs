//! The commands that serve a model with its drafter.
//!
//! Kimi's flags are those of Moonshot's guide: docs/deploy_guidance.md in MoonshotAI/Kimi-K2.5.

use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};
use truetoken_codec::Family;
use truetoken_engine::{DrafterConfig, tensors::ShardIndex};

use crate::{Error, Target, files};

const DRAFT_TOKENS: usize = 3;
const GPUS_IN_A_NODE: u64 = 8;
/// The weights that a GPU of 80 GB can take and leave room for a KV cache, and the same for one of 141 GB.
const BYTES_ON_A_SMALL_GPU: u64 = 60_000_000_000;
const BYTES_ON_A_LARGE_GPU: u64 = 115_000_000_000;

const KIMI_VOCABULARY: usize = 163_840;
const KIMI_HIDDEN_SIZE: usize = 7168;
const KIMI_CONTEXT: usize = 262_144;

/// The commands that serve a model with a drafter, as lists of arguments.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Launch {
    /// For vLLM.
    pub vllm: Vec<String>,
    /// For SGLang, unless it lacks a setting of the drafter's.
    pub sglang: Option<Vec<String>>,
    /// How many GPUs the commands spread the model over.
    pub gpus: u64,
}

/// What a server must be told to start a model.
#[derive(Clone, Debug)]
pub struct LaunchTarget {
    model: String,
    revision: Option<String>,
    family: Family,
    has_remote_code: bool,
    gpus: u64,
    context_length: Option<usize>,
}

impl LaunchTarget {
    /// From the files of `target`, which came from this `revision` on the hub and writes `family`'s markup.
    pub fn of(target: &Target, revision: Option<&str>, family: Family) -> Self {
        let mut known = Self::by_shape(&target.name, target.vocabulary, target.hidden);
        known.revision = revision.map(str::to_owned);
        known.family = family;
        known.context_length = target.size("max_position_embeddings");
        for name in ["config.json", "tokenizer_config.json"] {
            let file: Value = files::read_json(&target.folder.join(name)).unwrap_or_default();
            known.has_remote_code |= !file["auto_map"].is_null();
        }
        if let Some(bytes) = ShardIndex::read(&target.folder).ok().and_then(|index| index.total_bytes()) {
            known.gpus = gpus_for(bytes);
        }
        known
    }

    /// Without the model's files, only Kimi K2 and its successors are recognised.
    fn by_shape(model: &str, vocabulary: usize, hidden_size: usize) -> Self {
        let is_kimi = vocabulary == KIMI_VOCABULARY && hidden_size == KIMI_HIDDEN_SIZE;
        Self {
            model: model.into(),
            revision: None,
            family: Family::of_model_name(model),
            has_remote_code: is_kimi,
            gpus: if is_kimi { GPUS_IN_A_NODE } else { 1 },
            context_length: is_kimi.then_some(KIMI_CONTEXT),
        }
    }

    /// The flags that both servers spell alike.
    fn push_flags(&self, command: &mut Vec<String>) {
        if let Some(revision) = &self.revision {
            push(command, &["--revision", revision]);
        }
        if self.gpus > 1 {
            push(command, &["--tensor-parallel-size", &self.gpus.to_string()]);
        }
        if self.has_remote_code {
            push(command, &["--trust-remote-code"]);
        }
    }
}

/// A power of two, so that the heads divide evenly. A model too large for one node of small GPUs gets large ones.
fn gpus_for(weight_bytes: u64) -> u64 {
    let small = weight_bytes.div_ceil(BYTES_ON_A_SMALL_GPU).next_power_of_two();
    let large = weight_bytes.div_ceil(BYTES_ON_A_LARGE_GPU).next_power_of_two();
    if small <= GPUS_IN_A_NODE { small } else { large.max(GPUS_IN_A_NODE) }
}

impl Launch {
    /// For the drafter in `folder`, of whose model only the name is known.
    pub fn new(model: &str, folder: &Path) -> Result<Self, Error> {
        Self::for_chain(model, folder, DRAFT_TOKENS)
    }

    /// Likewise, for a chain of this many `drafts`.
    pub(crate) fn for_chain(model: &str, folder: &Path, drafts: usize) -> Result<Self, Error> {
        let config = DrafterConfig::read(folder)?;
        Self::build(
            &LaunchTarget::by_shape(model, config.vocab_size, config.target_hidden_size),
            folder,
            drafts,
        )
    }

    /// For a chain of three draft tokens from the drafter in `folder`.
    pub fn for_target(target: &LaunchTarget, folder: &Path) -> Result<Self, Error> {
        Self::build(target, folder, DRAFT_TOKENS)
    }

    fn build(target: &LaunchTarget, folder: &Path, drafts: usize) -> Result<Self, Error> {
        let config = DrafterConfig::read(folder)?;
        let drafter = folder.to_string_lossy();
        let sglang = (!config.norm_before_residual).then(|| sglang(target, &drafter, &config, drafts));
        Ok(Self { vllm: vllm(target, &drafter, drafts), sglang, gpus: target.gpus })
    }
}

fn vllm(target: &LaunchTarget, drafter: &str, drafts: usize) -> Vec<String> {
    let mut command = Vec::new();
    push(&mut command, &["vllm", "serve", &target.model]);
    target.push_flags(&mut command);
    let parsers = target.family.serving().vllm;
    if let Some(parser) = parsers.calls {
        push(&mut command, &["--enable-auto-tool-choice", "--tool-call-parser", parser]);
    }
    if let Some(parser) = parsers.reasoning {
        push(&mut command, &["--reasoning-parser", parser]);
    }
    let speculation = json!({"method": "eagle3", "model": drafter, "num_speculative_tokens": drafts});
    push(&mut command, &["--speculative-config", &speculation.to_string()]);
    command
}

fn sglang(target: &LaunchTarget, drafter: &str, config: &DrafterConfig, drafts: usize) -> Vec<String> {
    let mut command = Vec::new();
    // Else it refuses a drafter with a shorter context than the model's. See python/sglang/srt/configs/model_config.py.
    if target.context_length.is_some_and(|length| length > config.context_length) {
        push(&mut command, &["env", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"]);
    }
    push(&mut command, &["python", "-m", "sglang.launch_server", "--model-path", &target.model]);
    target.push_flags(&mut command);
    let parsers = target.family.serving().sglang;
    if let Some(parser) = parsers.calls {
        push(&mut command, &["--tool-call-parser", parser]);
    }
    if let Some(parser) = parsers.reasoning {
        push(&mut command, &["--reasoning-parser", parser]);
    }
    push(&mut command, &["--speculative-algorithm", "EAGLE3"]);
    push(&mut command, &["--speculative-draft-model-path", drafter]);
    push(&mut command, &["--speculative-num-steps", &drafts.to_string()]);
    push(&mut command, &["--speculative-eagle-topk", "1"]);
    push(&mut command, &["--speculative-num-draft-tokens", &(drafts + 1).to_string()]);
    // SGLang does not read the window from the config.
    if let Some(window) = config.sliding_window {
        push(&mut command, &["--speculative-draft-window-size", &window.to_string()]);
    }
    command
}

fn push(command: &mut Vec<String>, words: &[&str]) {
    command.extend(words.iter().map(|&word| word.to_owned()));
}
