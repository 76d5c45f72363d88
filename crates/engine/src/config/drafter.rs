//! An EAGLE-3 drafter's `config.json`, as we, SpecForge or speculators write it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Fields, ModelConfig, read_json, rope_theta};
use crate::Error;
use crate::checkpoint::Checkpoint;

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

        let fields = |file| Fields { file, path: &path };
        let (top, nested, ours) = (fields(&file), fields(&file["eagle_config"]), fields(&file["truetoken"]));
        if let Some(version @ 2..) = ours.optional::<u64>("format_version")? {
            return Err(Error::drafter(folder, format!("its format is version {version}; update truetoken")));
        }
        let shape = ModelConfig::shape(block, &path)?;
        let flag = |name| Ok::<_, Error>(nested.optional::<bool>(name)?.or(top.optional(name)?));
        // vLLM's list has tap numbers. SGLang's, which is nested, has the blocks that end at those taps.
        const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
        let blocks = nested.optional::<[u32; 3]>(TAPS)?.map(|blocks| blocks.map(|block| block as usize + 1));
        let is_scaled = |rope: &&Value| {
            [&rope["rope_type"], &rope["type"]].iter().any(|kind| !kind.is_null() && *kind != "default")
        };
        let slides = block["layer_types"][0] == "sliding_attention";
        let verifier = fields(&file["speculators_config"]["verifier"]);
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
            rope_theta: rope_theta(block, &path)?,
            rope_scaling: [&block["rope_scaling"], &block["rope_parameters"]]
                .into_iter()
                .find(is_scaled)
                .cloned(),
            sliding_window: slides.then(|| fields(block).size("sliding_window", None)).transpose()?,
            // The defaults are vLLM's.
            norm_before_residual: flag("norm_before_residual")?.unwrap_or(is_speculators),
            norm_before_fc: flag("norm_before_fc")?.unwrap_or(false),
            fc_norm: flag("fc_norm")?.unwrap_or(false),
            norm_output: flag("norm_output")?.unwrap_or(false),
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
        let read = || {
            let checkpoint = Checkpoint::open(&self.folder)?;
            let size = self.draft_vocab_size;
            if size == self.vocab_size && !checkpoint.has("d2t") {
                checkpoint.check_shape("lm_head.weight", &[size, self.hidden_size])?;
                return Ok((0..size as u32).collect());
            }
            let id = |(index, offset): (i64, i64)| {
                let id = u32::try_from(index.saturating_add(offset)).ok();
                id.filter(|&id| (id as usize) < self.vocab_size).ok_or_else(|| {
                    Error::damaged(
                        &self.folder,
                        "d2t points past the vocabulary; it must hold offsets, not ids",
                    )
                })
            };
            (0..).zip(checkpoint.integers("d2t", size)?).map(id).collect()
        };
        read().map_err(|error: Error| error.of_drafter(&self.folder))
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
