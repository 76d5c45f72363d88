//! `config.json`: the model's shape, and whether the engine can run it.

mod drafter;
mod rope;

use std::fs;
use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::drafter::DrafterConfig;
use self::rope::RopeSettings;
use crate::{Error, Rope};

/// The shape of a model that the engine can run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The number of transformer blocks.
    pub layers: usize,
    /// The longest sequence that the model was made for, in tokens.
    pub context_length: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) norm_epsilon: f32,
    pub(crate) tied_head: bool,
    pub(crate) rope: Rope,
    /// Only a drafter may have one.
    pub(crate) sliding_window: Option<usize>,
}

/// The file's fields, read one by one so that an error can name its field.
struct Fields<'a> {
    file: &'a Value,
    path: &'a Path,
}

impl Fields<'_> {
    fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        Option::deserialize(&self.file[name])
            .map_err(|problem| Error::damaged(self.path, format!("{name} has an {problem}")))
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize, Error> {
        let size = self.optional::<NonZeroU32>(name)?.map(|size| size.get() as usize);
        size.or(default).ok_or_else(|| Error::damaged(self.path, format!("{name} is missing")))
    }
}

impl ModelConfig {
    /// Reads `config.json` in `folder`, and no other file, so that a model which the engine cannot run is
    /// refused before its weights are fetched.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("config.json");
        let file: Value = read_json(&path)?;
        refuse_other_architectures(&file)?;
        Self::with_positions(&file, &path)
    }

    fn with_positions(file: &Value, path: &Path) -> Result<Self, Error> {
        let rope = RopeSettings { file, path }.read()?;
        Ok(Self { rope, ..Self::shape(file, path)? })
    }

    /// All but how positions are encoded. The defaults are those of `transformers`' `LlamaConfig`.
    fn shape(file: &Value, path: &Path) -> Result<Self, Error> {
        let fields = Fields { file, path };
        let hidden_size = fields.size("hidden_size", None)?;
        let heads = fields.size("num_attention_heads", None)?;
        let config = Self {
            vocab_size: fields.size("vocab_size", None)?,
            hidden_size,
            layers: fields.size("num_hidden_layers", None)?,
            context_length: fields.size("max_position_embeddings", Some(2048))?,
            intermediate_size: fields.size("intermediate_size", None)?,
            heads,
            kv_heads: fields.size("num_key_value_heads", Some(heads))?,
            head_dim: fields.size("head_dim", Some(hidden_size / heads))?,
            norm_epsilon: fields.optional("rms_norm_eps")?.unwrap_or(1e-6),
            tied_head: fields.optional("tie_word_embeddings")?.unwrap_or(false),
            rope: Rope::plain(rope::DEFAULT_THETA),
            sliding_window: None,
        };
        let problem = if !heads.is_multiple_of(config.kv_heads) {
            "num_attention_heads is not a multiple of num_key_value_heads"
        } else if config.head_dim == 0 || !config.head_dim.is_multiple_of(2) {
            "head_dim is not a positive even number"
        } else if config.norm_epsilon < 0.0 {
            "rms_norm_eps is negative"
        } else {
            return Ok(config);
        };
        Err(Error::damaged(path, problem))
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = fs::read_to_string(path).map_err(|cause| Error::read(path, cause))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|problem| Error::damaged(path, problem))
}

fn refuse_other_architectures(file: &Value) -> Result<(), Error> {
    if file["model_type"].is_null() && file["architectures"].is_null() {
        return Err(Error::Unsupported("neither model_type nor architectures in its config.json".into()));
    }
    let supported = [
        ("model_type", json!("llama")),
        ("architectures", json!(["LlamaForCausalLM"])),
        ("hidden_act", json!("silu")),
        ("attention_bias", json!(false)),
        ("mlp_bias", json!(false)),
        ("rope_interleaved", json!(false)),
        ("sliding_window", Value::Null),
    ];
    refuse_other_values(file, &supported)?;
    if !file["quantization_config"].is_null() {
        return Err(Error::Unsupported("a quantization_config".into()));
    }
    Ok(())
}

fn refuse_other_values(file: &Value, supported: &[(&str, Value)]) -> Result<(), Error> {
    for (name, value) in supported {
        let found = &file[name];
        if !found.is_null() && found != value {
            return Err(Error::Unsupported(format!("{name} {found}")));
        }
    }
    Ok(())
}
