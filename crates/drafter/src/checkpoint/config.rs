//! A drafter's `config.json`.
//!
//! Whoever wrote it, it is held in the flat form that both vLLM and SGLang read, with the fields that we don't
//! know still in it.

use std::{num::NonZeroU32, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::rope::Rope;
use crate::{Error, Taps, Target, error::Result, files, target::names_deepseek};

pub(super) const NAME: &str = "config.json";
const ARCHITECTURE: &str = "LlamaForCausalLMEagle3";
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
const OURS: &str = "truetoken";
const FORMAT_VERSION: u64 = 1;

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
    /// How many positions a query sees, its own included.
    pub(crate) window: Option<usize>,
    /// If absent, servers take their default.
    pub(crate) taps: Option<Taps>,
    pub(crate) variant: Variant,
    json: Value,
}

/// The optional norms.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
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

#[derive(Deserialize)]
struct Fields {
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    vocab_size: NonZeroU32,
    draft_vocab_size: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    sliding_window: Option<NonZeroU32>,
    eagle_aux_hidden_state_layer_ids: Option<Taps>,
    #[serde(flatten)]
    variant: Variant,
}

/// SGLang's numbers for taps: the blocks whose outputs they are. Its DeepSeek code reads a list in that way only
/// if it starts with 1, and takes any other for tap numbers.
pub(crate) fn sglang_layer_ids<const N: usize>(taps: [usize; N], is_deepseek_like: bool) -> [usize; N] {
    if is_deepseek_like && taps[0] != 2 { taps } else { taps.map(|tap| tap.saturating_sub(1)) }
}

impl Config {
    /// A plain drafter as wide as `target`.
    pub(crate) fn fresh(target: &Target, taps: Taps, draft_vocabulary: usize) -> Result<Self> {
        let of_target = &target.config;
        let size = |name: &str| of_target[name].as_u64();
        let heads = size("num_attention_heads").unwrap_or(1).max(1);
        // A model with latent attention, such as Kimi, names only the width of its values.
        let head_dim = size("head_dim").or(size("v_head_dim")).unwrap_or(target.hidden as u64 / heads);
        // The drafted token reaches the residual stream through the values alone, so they must not be narrow.
        let kv_heads = size("num_key_value_heads").filter(|kv_heads| kv_heads * head_dim >= 1024);
        let kv_heads = if std::env::var("X_GQA").is_ok() { size("num_key_value_heads") } else { kv_heads };
        let theta = of_target["rope_theta"].as_f64().or(of_target["rope_parameters"]["rope_theta"].as_f64());
        let mut json = json!({
            "architectures": [ARCHITECTURE],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": target.hidden,
            "intermediate_size": size("intermediate_size").unwrap_or(3 * target.hidden as u64),
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads.unwrap_or(heads),
            "head_dim": head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": of_target["rms_norm_eps"].as_f64().unwrap_or(1e-6),
            "rope_theta": theta.unwrap_or(10_000.0),
            "max_position_embeddings": size("max_position_embeddings").unwrap_or(2048),
            "vocab_size": target.vocabulary,
            "draft_vocab_size": draft_vocabulary,
            "tie_word_embeddings": false,
            "attention_bias": false,
            "torch_dtype": "bfloat16",
            "bos_token_id": of_target["bos_token_id"],
            "eos_token_id": of_target["eos_token_id"],
        });
        set_taps(&mut json, taps, target.is_deepseek_like());
        let unfit =
            |problem| Error::Refused(format!("no drafter fits the config of {}: {problem}", target.name));
        Self::parse(json).map_err(unfit)
    }

    /// Reads a config of ours, of speculators, of SpecForge or of TorchSpec.
    pub(crate) fn read(folder: &Path, target: Option<&Target>) -> Result<Self> {
        let path = folder.join(NAME);
        let file: Map<String, Value> = files::read_json(&path)?;
        let flat = flatten(file.into(), target.map(Target::is_deepseek_like));
        flat.and_then(Self::parse).map_err(|problem| Error::read(&path, problem))
    }

    fn parse(json: Value) -> Result<Self, String> {
        let fields = Fields::deserialize(&json).map_err(|error| error.to_string())?;
        let supported = [
            ("num_hidden_layers", json!(1)),
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("bias", json!(false)),
            ("target_hidden_size", json!(fields.hidden_size)),
        ];
        if let Some((name, usual)) =
            supported.iter().find(|(name, usual)| !json[name].is_null() && json[name] != *usual)
        {
            return Err(format!("it sets {name} to {}, and only {usual} is supported", json[name]));
        }
        if json[OURS]["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            return Err("a later release wrote it; upgrade".into());
        }

        let size = |size: NonZeroU32| size.get() as usize;
        let (hidden, heads) = (size(fields.hidden_size), size(fields.num_attention_heads));
        let config = Self {
            hidden,
            intermediate: size(fields.intermediate_size),
            heads,
            kv_heads: fields.num_key_value_heads.map_or(heads, size),
            head_dim: fields.head_dim.map_or(hidden / heads, size),
            vocabulary: size(fields.vocab_size),
            draft_vocabulary: size(fields.draft_vocab_size.unwrap_or(fields.vocab_size)),
            norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
            rope: Rope::read(&json)?,
            window: fields.sliding_window.filter(|_| json["layer_types"][0] == "sliding_attention").map(size),
            taps: fields.eagle_aux_hidden_state_layer_ids,
            variant: fields.variant,
            json,
        };
        let rules = [
            (heads.is_multiple_of(config.kv_heads), "num_key_value_heads must divide num_attention_heads"),
            (config.head_dim > 0 && config.head_dim.is_multiple_of(2), "head_dim must be even"),
            (config.draft_vocabulary <= config.vocabulary, "draft_vocab_size must not exceed vocab_size"),
            (!(config.variant.norm_before_fc && config.variant.fc_norm), "norm_before_fc excludes fc_norm"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(config), |&(_, rule)| Err(rule.into()))
    }

    /// Fails if the drafter in `folder`, which has this config, was made for another model.
    pub(crate) fn check_target(&self, folder: &Path, target: &Target) -> Result<()> {
        let fingerprint = self.json[OURS]["target_fingerprint"].as_str();
        let cause = if (self.hidden, self.vocabulary) != (target.hidden, target.vocabulary) {
            format!(
                "it has hidden size {} and {} tokens, and the model has {} and {}",
                self.hidden, self.vocabulary, target.hidden, target.vocabulary
            )
        } else if fingerprint.is_some_and(|fingerprint| fingerprint != target.fingerprint) {
            format!(
                "it was trained for {}. If this model is a fine-tune of that one, delete {OURS:?} from its {NAME}",
                self.json[OURS]["target"]
            )
        } else {
            return Ok(());
        };
        Err(Error::Refused(format!("{} is a drafter for another model: {cause}", folder.display())))
    }

    /// The file for a drafter that was trained on these taps of `target`.
    pub(crate) fn trained_on(&self, target: &Target, taps: Taps) -> Value {
        let mut json = self.json.clone();
        set_taps(&mut json, taps, target.is_deepseek_like());
        json["torch_dtype"] = json!("bfloat16");
        if let Some(dtype) = json.get_mut("dtype") {
            *dtype = json!("bfloat16");
        }
        json[OURS] = json!({
            "format_version": FORMAT_VERSION,
            "target": target.name,
            "target_fingerprint": target.fingerprint,
        });
        json
    }

    pub(super) fn json(&self) -> &Value {
        &self.json
    }
}

/// vLLM reads the list at the top, and SGLang the nested one.
fn set_taps(json: &mut Value, taps: Taps, is_deepseek_like: bool) {
    json[TAPS] = json!(taps);
    json["eagle_config"] =
        json!({"use_aux_hidden_state": true, TAPS: sglang_layer_ids(taps, is_deepseek_like)});
}

fn flatten(file: Value, is_deepseek_like: Option<bool>) -> Result<Value, String> {
    let is_deepseek_like = is_deepseek_like
        .unwrap_or_else(|| names_deepseek(&file["speculators_config"]["verifier"]["architectures"]));
    let mut flat = match (&file["speculators_model_type"], file["architectures"][0].as_str()) {
        (kind, _) if kind == "eagle3" => from_speculators(&file)?,
        (Value::Null, Some(ARCHITECTURE | "Eagle3LlamaForCausalLM")) => file,
        // The first published drafters carry the target's architecture.
        (Value::Null, Some("LlamaForCausalLM")) if file.get("draft_vocab_size").is_some() => file,
        (kind, architecture) => {
            let kind = kind.as_str().or(architecture).unwrap_or("no architecture");
            return Err(format!("it describes {kind:?}, not an EAGLE-3 drafter with Llama's attention"));
        }
    };
    flat["architectures"] = json!([ARCHITECTURE]);
    // Else SGLang would take the target's embedding for the drafter's head.
    flat["tie_word_embeddings"] = json!(false);

    let nested = flat["eagle_config"].clone();
    if nested["use_aux_hidden_state"] == false {
        return Err(
            "it sets use_aux_hidden_state to false, and only drafters with three taps are supported".into()
        );
    }
    if nested["norm_before_fc"] == true {
        flat["norm_before_fc"] = json!(true);
    }
    let read =
        |list: &Value| Option::<Taps>::deserialize(list).map_err(|_| format!("{TAPS} must be three numbers"));
    let from_sglang =
        |ids: Taps| if is_deepseek_like && ids[0] != 1 { ids } else { ids.map(|id| id.saturating_add(1)) };
    match (read(&flat[TAPS])?, read(&nested[TAPS])?) {
        (Some(_), Some(_)) | (None, None) => {}
        (Some(taps), None) => set_taps(&mut flat, taps, is_deepseek_like),
        (None, Some(ids)) => flat[TAPS] = json!(from_sglang(ids)),
    }
    Ok(flat)
}

fn from_speculators(file: &Value) -> Result<Value, String> {
    let mut flat = file["transformer_layer_config"].clone();
    if flat["model_type"] != "llama" {
        return Err(format!(
            "its layer has model_type {}, and only \"llama\" is supported; train it with --draft-arch llama",
            flat["model_type"]
        ));
    }
    // What vLLM assumes of this format.
    flat["norm_before_residual"] = json!(true);
    let settings = ["draft_vocab_size", "target_hidden_size", TAPS, "dtype", "torch_dtype"];
    for name in
        settings.into_iter().chain(["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"])
    {
        if !file[name].is_null() {
            flat[name] = file[name].clone();
        }
    }
    // `transformers` 4 does not look inside `rope_parameters`.
    if let Some(theta) = flat["rope_parameters"].get("rope_theta") {
        flat["rope_theta"] = theta.clone();
    }
    Ok(flat)
}
