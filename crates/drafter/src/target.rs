//! The model that a drafter drafts for. Only its embedding, final norm and head are ever read.

use std::{
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use half::bf16;
use serde::Deserialize;
use serde_json::Value;
use truetoken_engine::tensors::{self, Stored, Weights};

use crate::{Error, error::Result, files};

/// What the names of a model's tensors begin with.
struct Prefixes {
    body: &'static str,
    head: &'static str,
}

/// A plain model, Kimi K2.5, and Qwen's multimodal models.
const LAYOUTS: [Prefixes; 3] = [
    Prefixes { body: "model.", head: "" },
    Prefixes { body: "language_model.model.", head: "language_model." },
    Prefixes { body: "model.language_model.", head: "" },
];
const EMBEDDING: &str = "embed_tokens.weight";
const NORM: &str = "norm.weight";
const HEAD: &str = "lm_head.weight";

/// The three places whose residual streams a drafter reads. Tap `k` is the stream that enters block `k`.
pub type Taps = [usize; 3];

/// The model that wrote a run's rows.
#[derive(Debug)]
pub struct Target {
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    /// The language model's part of `config.json`.
    pub(crate) config: Value,
    pub(crate) hidden: usize,
    pub(crate) layers: usize,
    pub(crate) vocabulary: usize,
    pub(crate) norm_epsilon: f32,
    pub(crate) norm: Vec<f32>,
    /// Tells this model from others of its shape, and survives quantisation, which spares the norms.
    pub(crate) fingerprint: String,
    weights: Weights,
    embedding: String,
    head: String,
}

#[derive(Deserialize)]
struct Shape {
    hidden_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    vocab_size: NonZeroU32,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    model_type: String,
}

impl Target {
    /// Opens the model in `folder`. Checkpoints and launch lines will call it `name`.
    pub fn open(name: &str, folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let whole: Value = files::read_json(&path)?;
        let config = whole.get("text_config").unwrap_or(&whole).clone();
        let shape = Shape::deserialize(&config).map_err(|error| Error::read(&path, error))?;
        let hidden = shape.hidden_size.get() as usize;
        let layers = shape.num_hidden_layers.get() as usize;
        let vocabulary = shape.vocab_size.get() as usize;
        // Their final norm multiplies by one plus its weight, so the teacher would be wrong.
        if ["gemma", "qwen3_next", "qwen3_5"].iter().any(|kind| shape.model_type.starts_with(kind)) {
            let kind = shape.model_type;
            return Err(Error::Refused(format!(
                "a {kind:?} model has no plain RMSNorm before its head; export the rows, and train with speculators"
            )));
        }

        let weights = Weights::open(folder, Self::reads_tensor)?;
        let prefixes =
            LAYOUTS.iter().find(|layout| weights.get(&format!("{}{EMBEDDING}", layout.body)).is_some());
        let prefixes = prefixes.ok_or_else(|| missing_tensor(folder, EMBEDDING))?;
        let embedding = format!("{}{EMBEDDING}", prefixes.body);
        let is_tied = config.get("tie_word_embeddings").unwrap_or(&whole["tie_word_embeddings"]) == true;
        let head = if is_tied { embedding.clone() } else { format!("{}{HEAD}", prefixes.head) };
        find(&weights, folder, &embedding)?.shaped(&[vocabulary, hidden])?;
        find(&weights, folder, &head)?.shaped(&[vocabulary, hidden])?;
        let norm =
            find(&weights, folder, &format!("{}{NORM}", prefixes.body))?.shaped(&[hidden])?.floats()?;

        Ok(Self {
            name: name.into(),
            folder: folder.into(),
            config,
            hidden,
            layers,
            vocabulary,
            norm_epsilon: shape.rms_norm_eps.unwrap_or(1e-6),
            fingerprint: tensors::fingerprint(&norm),
            norm,
            weights,
            embedding,
            head,
        })
    }

    /// Whether [`Target::open`] may read the tensor of this name. Shards without such a tensor can be absent.
    pub fn reads_tensor(name: &str) -> bool {
        LAYOUTS.iter().any(|Prefixes { body, head }| {
            matches!(name.strip_prefix(body), Some(EMBEDDING | NORM)) || name.strip_prefix(head) == Some(HEAD)
        })
    }

    /// `chosen` if the model has those taps, or else the ones that vLLM and SGLang take by default.
    pub(crate) fn taps(&self, chosen: Option<Taps>) -> Result<Taps> {
        let layers = self.layers;
        // Below seven blocks, the usual three would not be distinct.
        let usual = if layers >= 7 { [2, layers / 2, layers - 3] } else { [1, layers / 2, layers - 1] };
        match chosen.unwrap_or(usual) {
            taps @ [low, middle, high] if 0 < low && low < middle && middle < high && high < layers => {
                Ok(taps)
            }
            taps => Err(Error::Refused(format!(
                "{} has {layers} blocks, so its taps must rise from 1 to {} at most, which {taps:?} do not",
                self.name,
                layers - 1
            ))),
        }
    }

    /// A positive number in its config.
    pub(crate) fn size(&self, name: &str) -> Option<usize> {
        let size = NonZeroU32::deserialize(&self.config[name]).ok()?;
        Some(size.get() as usize)
    }

    pub(crate) fn embed(&self, ids: &[u32]) -> Result<Vec<bf16>> {
        self.rows(&self.embedding, ids)
    }

    pub(crate) fn head_rows(&self, ids: &[u32]) -> Result<Vec<bf16>> {
        self.rows(&self.head, ids)
    }

    fn rows(&self, matrix: &str, ids: &[u32]) -> Result<Vec<bf16>> {
        let matrix = find(&self.weights, &self.folder, matrix)?;
        let mut values = Vec::with_capacity(ids.len() * self.hidden);
        for &id in ids {
            values.extend(matrix.row(id as usize)?.into_iter().map(bf16::from_f32));
        }
        Ok(values)
    }
}

fn find<'a>(weights: &'a Weights, folder: &Path, name: &str) -> Result<Stored<'a>> {
    weights.get(name).ok_or_else(|| missing_tensor(folder, name))
}

pub(crate) fn missing_tensor(folder: &Path, name: &str) -> Error {
    Error::read(folder, format!("its weights have no {name}"))
}

/// Whether SGLang runs such a model with its DeepSeek code, which numbers taps in its own way.
pub(crate) fn names_deepseek(architectures: &Value) -> bool {
    architectures[0].as_str().is_some_and(|name| name.starts_with("Deepseek") || name.starts_with("Kimi"))
}
