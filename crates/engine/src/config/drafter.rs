//! An EAGLE-3 drafter's `config.json`, as we, SpecForge or speculators write it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Fields, ModelConfig, RopeSettings, read_json};
use crate::checkpoint::Checkpoint;
use crate::{Error, Rope};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

/// What a drafter's `config.json` says, whether or not the engine can run the drafter or its model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DrafterConfig {
    /// The number of the model's token ids.
    pub vocab_size: usize,
    /// How many of those the drafter can propose.
    pub draft_vocab_size: usize,
    /// The width of the drafter's residual stream.
    pub hidden_size: usize,
    /// The width of the model's residual stream.
    pub target_hidden_size: usize,
    /// The width inside the MLP.
    pub intermediate_size: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_dim: usize,
    /// The longest sequence that the drafter was made for, in tokens.
    pub context_length: usize,
    /// The constant in every RMSNorm.
    pub norm_epsilon: f32,
    /// The base of the rotary positions.
    pub rope_theta: f64,
    /// The scaling of those positions as the file gives it, if they are scaled.
    pub rope_scaling: Option<Value>,
    /// How many positions a query sees, its own included, if not all.
    pub sliding_window: Option<usize>,
    /// Attention is added to the feature after its norm, not before.
    pub norm_before_residual: bool,
    /// The three taps go through one norm together.
    pub norm_before_fc: bool,
    /// Each tap goes through a norm of its own.
    pub fc_norm: bool,
    /// A step hands its output to the next after the final norm, not before.
    pub norm_output: bool,
    /// The name of the model that the drafter was trained for, if the file gives it.
    pub target: Option<String>,
    /// A hash of that model's final norm, which only our own drafters record.
    pub target_fingerprint: Option<String>,
    taps: Option<[usize; 3]>,
    folder: PathBuf,
    /// The fields that describe the drafter's one block.
    block: Value,
}

impl DrafterConfig {
    /// Reads `config.json` in `folder`, and no other file.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        Self::parse(folder).map_err(|error| error.of_drafter(folder))
    }

    fn parse(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("config.json");
        let file: Value = read_json(&path)?;
        let is_speculators = !file["speculators_model_type"].is_null();
        let block = if is_speculators { &file["transformer_layer_config"] } else { &file };
        refuse_other_methods(&file, block, folder)?;

        let top = Fields { file: &file, path: &path };
        let nested = Fields { file: &file["eagle_config"], ..top };
        let ours = Fields { file: &file["truetoken"], ..top };
        let verifier = Fields { file: &file["speculators_config"]["verifier"], ..top };
        if let Some(version @ 2..) = ours.optional::<u64>("format_version")? {
            return Err(Error::drafter(folder, format!("its format is version {version}; update truetoken")));
        }
        let shape = ModelConfig::shape(block, &path)?;
        // vLLM's list has tap numbers. SGLang's, which is nested, has the blocks that end at those taps.
        let blocks = nested.optional::<[u32; 3]>(TAPS)?.map(|blocks| blocks.map(|block| block as usize + 1));
        let rope = RopeSettings { file: block, path: &path };
        let mut sliding_window = None;
        if block["layer_types"][0] == "sliding_attention" {
            sliding_window = Some(Fields { file: block, ..top }.size("sliding_window", None)?);
        }
        Ok(Self {
            vocab_size: shape.vocab_size,
            draft_vocab_size: top.size("draft_vocab_size", Some(shape.vocab_size))?,
            hidden_size: shape.hidden_size,
            target_hidden_size: top.size("target_hidden_size", Some(shape.hidden_size))?,
            intermediate_size: shape.intermediate_size,
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            context_length: shape.context_length,
            norm_epsilon: shape.norm_epsilon,
            rope_theta: rope.theta()?,
            rope_scaling: rope.scaling().cloned(),
            sliding_window,
            // The defaults are vLLM's.
            norm_before_residual: switch(&top, "norm_before_residual")?.unwrap_or(is_speculators),
            norm_before_fc: switch(&top, "norm_before_fc")?.unwrap_or(false),
            fc_norm: switch(&top, "fc_norm")?.unwrap_or(false),
            norm_output: switch(&top, "norm_output")?.unwrap_or(false),
            target: ours.optional("target")?.or(verifier.optional("name_or_path")?),
            target_fingerprint: ours.optional("target_fingerprint")?,
            taps: top.optional(TAPS)?.or(blocks),
            folder: folder.to_owned(),
            block: block.clone(),
        })
    }

    /// The taps that the drafter reads from a model of this many blocks, numbered as for
    /// [`Engine::hidden_states`](crate::Engine::hidden_states).
    pub fn taps(&self, target_layers: usize) -> Result<[usize; 3], Error> {
        let taps = self.taps.unwrap_or([2, target_layers / 2, target_layers.saturating_sub(3)]);
        if taps.iter().any(|&tap| tap > target_layers) {
            return Err(
                self.mismatch(&format!("reads taps {taps:?}, and this model has {target_layers} blocks"))
            );
        }
        Ok(taps)
    }

    /// Reads, from the weights beside the config, the model's id for each token that the drafter can propose.
    pub fn vocabulary(&self) -> Result<Vec<u32>, Error> {
        self.read_vocabulary().map_err(|error| error.of_drafter(&self.folder))
    }

    fn read_vocabulary(&self) -> Result<Vec<u32>, Error> {
        let checkpoint = Checkpoint::open(&self.folder)?;
        let size = self.draft_vocab_size;
        if size == self.vocab_size && !checkpoint.has("d2t") {
            checkpoint.find("lm_head.weight", &[size, self.hidden_size])?;
            return Ok((0..size as u32).collect());
        }
        let offsets = checkpoint.find("d2t", &[size])?.integers()?;
        let mut ids = Vec::with_capacity(size);
        for (index, offset) in (0_i64..).zip(offsets) {
            let id = index.saturating_add(offset);
            if !(0..self.vocab_size as i64).contains(&id) {
                let problem = "d2t points past the vocabulary; it must hold offsets, not ids";
                return Err(Error::damaged(&self.folder, problem));
            }
            ids.push(id as u32);
        }
        Ok(ids)
    }

    /// Its rotary positions, if they are of a kind that truetoken has.
    pub fn rope(&self) -> Result<Rope, Error> {
        let block = self.block().map_err(|error| error.of_drafter(&self.folder))?;
        Ok(block.rope)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The drafter's block as a model of one layer, if the engine can run it.
    pub(crate) fn block(&self) -> Result<ModelConfig, Error> {
        let config = ModelConfig::with_positions(&self.block, &self.folder.join("config.json"))?;
        Ok(ModelConfig { sliding_window: self.sliding_window, ..config })
    }

    /// Refuses the drafter as another model's. `evidence` completes a sentence that starts with "it".
    pub(crate) fn mismatch(&self, evidence: &str) -> Error {
        let name = self.target.as_ref().map_or(String::new(), |name| format!(" ({name:?})"));
        let problem = format!(
            "it is for another model{name}: it {evidence}; use that model, or train a drafter for this one"
        );
        Error::drafter(&self.folder, problem)
    }
}

/// A setting that SGLang's layout nests, and the others have at the top.
fn switch(top: &Fields, name: &str) -> Result<Option<bool>, Error> {
    let nested = Fields { file: &top.file["eagle_config"], path: top.path };
    Ok(nested.optional(name)?.or(top.optional(name)?))
}

fn refuse_other_methods(file: &Value, block: &Value, folder: &Path) -> Result<(), Error> {
    let architecture = file["architectures"][0].as_str().unwrap_or_default();
    let is_eagle3 = match file["speculators_model_type"].as_str() {
        Some(method) => method == "eagle3",
        // The authors of EAGLE-3 publish theirs as a plain Llama with a draft vocabulary.
        None => architecture.contains("Eagle3") || !file["draft_vocab_size"].is_null(),
    };
    if !is_eagle3 {
        return Err(Error::drafter(folder, "its config.json is not that of an EAGLE-3 drafter"));
    }
    if file["eagle_config"]["use_aux_hidden_state"] == false {
        return Err(Error::Unsupported("use_aux_hidden_state false".into()));
    }
    let plain = [
        ("model_type", Value::from("llama")),
        ("num_hidden_layers", 1.into()),
        ("hidden_act", "silu".into()),
        ("attention_bias", false.into()),
        ("mlp_bias", false.into()),
        ("quantization_config", Value::Null),
    ];
    super::refuse_other_values(block, &plain)
}
