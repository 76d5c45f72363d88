//! A drafter's shape, and the `config.json` that both vLLM and SGLang read it from.
//!
//! Reading the file, in any trainer's layout, is left to the engine's [`DrafterConfig`], so that the trainer and
//! the engine cannot understand one drafter differently.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use truetoken_engine::{DrafterConfig, Rope};

use crate::{Error, Taps, Target, error::Result, files, target::names_deepseek};

pub(super) const NAME: &str = "config.json";
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
const OURS: &str = "truetoken";
const FORMAT_VERSION: u64 = 1;
/// The drafted token reaches the residual stream only through attention's values. So a fresh drafter groups its
/// heads as the target does only if that leaves the values this wide.
const MIN_GROUPED_WIDTH: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary: usize,
    pub(crate) draft_vocabulary: usize,
    pub(crate) norm_epsilon: f32,
    pub(crate) rope: Rope,
    /// As the file that this was read from gives it.
    rope_scaling: Option<Value>,
    /// How many positions a query sees, its own included.
    pub(crate) window: Option<usize>,
    /// Absent if the file leaves them to the servers' default, or has only a list whose meaning depends on the model.
    pub(crate) taps: Option<Taps>,
    /// The taps as the file that this was read from gives them to SGLang.
    pub(super) sglang_list: Option<Taps>,
    pub(crate) variant: Variant,
    context: usize,
    origin: Origin,
}

/// The optional norms.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Variant {
    /// The residual connection carries the normalised feature.
    pub(crate) norm_before_residual: bool,
    /// One norm over the three taps together.
    pub(crate) norm_before_fc: bool,
    /// One norm for each tap.
    pub(crate) fc_norm: bool,
    /// The next step reads the normalised output.
    pub(crate) norm_output: bool,
}

/// What is known of the model that a drafter is for.
#[derive(Clone, Debug)]
struct Origin {
    name: Option<String>,
    fingerprint: Option<String>,
    /// Whether SGLang runs it with its DeepSeek code.
    is_deepseek_like: Option<bool>,
}

impl Origin {
    fn of(target: &Target) -> Self {
        let name = Some(target.name.clone());
        let fingerprint = Some(target.fingerprint.clone());
        Self { name, fingerprint, is_deepseek_like: Some(names_deepseek(&target.config["architectures"])) }
    }
}

/// SGLang's numbers for taps: the blocks whose outputs they are. Its DeepSeek code reads a list in that way only
/// if it starts with 1, and takes any other for tap numbers.
fn sglang_layer_ids<const N: usize>(taps: [usize; N], is_deepseek_like: bool) -> [usize; N] {
    if is_deepseek_like && taps[0] != 2 { taps } else { taps.map(|tap| tap.saturating_sub(1)) }
}

/// The taps of a file that has only SGLang's `list`. Unless that starts with 1, their meaning depends on the model.
fn taps_of_sglang_list(list: Taps, is_deepseek_like: Option<bool>) -> Option<Taps> {
    let are_blocks = list[0] == 1 || !is_deepseek_like?;
    Some(if are_blocks { list.map(|block| block + 1) } else { list })
}

impl Config {
    /// A plain drafter as wide as `target`.
    pub(crate) fn fresh(target: &Target, taps: Taps, draft_vocabulary: usize) -> Result<Self> {
        let heads = target.size("num_attention_heads").unwrap_or(1);
        // A model with latent attention, such as Kimi, names only the width of its values.
        let head_dim = target.size("head_dim").or(target.size("v_head_dim")).unwrap_or(target.hidden / heads);
        let kv_heads =
            target.size("num_key_value_heads").filter(|kv_heads| kv_heads * head_dim >= MIN_GROUPED_WIDTH);
        if head_dim == 0
            || head_dim % 2 == 1
            || kv_heads.is_some_and(|kv_heads| !heads.is_multiple_of(kv_heads))
        {
            return Err(Error::Refused(format!(
                "the attention heads in the {NAME} of {} do not fit",
                target.name
            )));
        }
        let theta =
            target.config["rope_theta"].as_f64().or(target.config["rope_parameters"]["rope_theta"].as_f64());
        Ok(Self {
            hidden: target.hidden,
            intermediate: target.size("intermediate_size").unwrap_or(3 * target.hidden),
            heads,
            kv_heads: kv_heads.unwrap_or(heads),
            head_dim,
            vocabulary: target.vocabulary,
            draft_vocabulary,
            norm_epsilon: target.norm_epsilon,
            rope: Rope::plain(theta.unwrap_or(10_000.0)),
            rope_scaling: None,
            window: None,
            taps: Some(taps),
            sglang_list: None,
            variant: Variant::default(),
            context: target.size("max_position_embeddings").unwrap_or(2048),
            origin: Origin::of(target),
        })
    }

    /// The drafter in `folder`, whose config the engine has `read`.
    pub(super) fn of(read: &DrafterConfig, folder: &Path, target: Option<&Target>) -> Result<Self> {
        let path = folder.join(NAME);
        if read.target_hidden_size != read.hidden_size {
            return Err(Error::read(&path, "target_hidden_size is not hidden_size, which is not supported"));
        } else if read.norm_before_fc && read.fc_norm {
            return Err(Error::read(&path, "it has both norm_before_fc and fc_norm, which is not supported"));
        }
        let file: Value = files::read_json(&path)?;
        let verifier = file["speculators_config"]["verifier"].get("architectures");
        let is_deepseek_like =
            target.map(|target| &target.config["architectures"]).or(verifier).map(names_deepseek);
        let sglang_list = Taps::deserialize(&file["eagle_config"][TAPS]).ok();
        let taps = if file[TAPS].is_null() {
            sglang_list.and_then(|list| taps_of_sglang_list(list, is_deepseek_like))
        } else {
            Some(read.taps(usize::MAX)?)
        };
        let &DrafterConfig { norm_before_residual, norm_before_fc, fc_norm, norm_output, .. } = read;
        Ok(Self {
            hidden: read.hidden_size,
            intermediate: read.intermediate_size,
            heads: read.heads,
            kv_heads: read.kv_heads,
            head_dim: read.head_dim,
            vocabulary: read.vocab_size,
            draft_vocabulary: read.draft_vocab_size,
            norm_epsilon: read.norm_epsilon,
            rope: read.rope()?,
            rope_scaling: read.rope_scaling.clone(),
            window: read.sliding_window,
            taps,
            sglang_list,
            variant: Variant { norm_before_residual, norm_before_fc, fc_norm, norm_output },
            context: read.context_length,
            origin: Origin {
                name: read.target.clone(),
                fingerprint: read.target_fingerprint.clone(),
                is_deepseek_like,
            },
        })
    }

    /// Fails if the drafter in `folder`, which has this config, was made for another model.
    pub(super) fn check_target(&self, folder: &Path, target: &Target) -> Result<()> {
        let cause = if self.hidden != target.hidden || self.vocabulary != target.vocabulary {
            format!(
                "it has hidden size {} and {} tokens, and the model has {} and {}",
                self.hidden, self.vocabulary, target.hidden, target.vocabulary
            )
        } else if self.origin.fingerprint.as_ref().is_some_and(|print| *print != target.fingerprint) {
            format!(
                "it was trained for {:?}. If this model is a fine-tune of that one, delete {OURS:?} from its {NAME}",
                self.origin.name.as_deref().unwrap_or_default()
            )
        } else {
            return Ok(());
        };
        Err(Error::Refused(format!("{} is a drafter for another model: {cause}", folder.display())))
    }

    /// The same drafter, once it is trained on these taps of `target`.
    pub(crate) fn trained_on(&self, target: &Target, taps: Taps) -> Self {
        Self { taps: Some(taps), origin: Origin::of(target), ..self.clone() }
    }

    pub(super) fn to_json(&self) -> Value {
        let mut json = json!({
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            // By way of its text, since 1e-5 as an f32 is not 1e-5 as an f64.
            "rms_norm_eps": self.norm_epsilon.to_string().parse::<f64>().ok(),
            "rope_theta": self.rope.theta(),
            "rope_scaling": self.rope_scaling,
            "max_position_embeddings": self.context,
            "vocab_size": self.vocabulary,
            "draft_vocab_size": self.draft_vocabulary,
            // Else SGLang would take the target's embedding for the drafter's head.
            "tie_word_embeddings": false,
            "attention_bias": false,
            "torch_dtype": "bfloat16",
            "norm_before_residual": self.variant.norm_before_residual,
            "norm_before_fc": self.variant.norm_before_fc,
            "fc_norm": self.variant.fc_norm,
            "norm_output": self.variant.norm_output,
        });
        if let Some(window) = self.window {
            json["sliding_window"] = json!(window);
            json["layer_types"] = json!(["sliding_attention"]);
        }
        // vLLM reads the list at the top, and SGLang the nested one.
        if let Some(taps) = self.taps {
            let blocks = match (self.origin.is_deepseek_like, self.sglang_list) {
                (None, Some(as_written)) => as_written,
                (is_deepseek_like, _) => sglang_layer_ids(taps, is_deepseek_like == Some(true)),
            };
            json[TAPS] = json!(taps);
            json["eagle_config"] = json!({"use_aux_hidden_state": true, TAPS: blocks});
        }
        let Origin { name, fingerprint, .. } = &self.origin;
        json[OURS] =
            json!({"format_version": FORMAT_VERSION, "target": name, "target_fingerprint": fingerprint});
        json
    }
}
