//! The model that a drafter drafts for. Only its embedding, final norm and head are ever read.

use std::{num::NonZeroU32, path::Path};

use half::bf16;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Error,
    error::Result,
    files,
    tensors::{Stored, Weights},
};

/// The prefixes of the body's tensors and of the head: a plain model, Kimi K2.5, and Qwen's multimodal models.
const LAYOUTS: [(&str, &str); 3] =
    [("model.", ""), ("language_model.model.", "language_model."), ("model.language_model.", "")];
const EMBEDDING: &str = "embed_tokens.weight";
const NORM: &str = "norm.weight";
const HEAD: &str = "lm_head.weight";

/// The three places whose residual streams a drafter reads. Tap `k` is the stream that enters block `k`.
pub type Taps = [usize; 3];

/// The model that wrote a run's rows.
#[derive(Debug)]
pub struct Target {
    pub(crate) name: String,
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
        let [hidden, layers, vocabulary] =
            [shape.hidden_size, shape.num_hidden_layers, shape.vocab_size].map(|size| size.get() as usize);
        // Their final norm multiplies by one plus its weight, so the teacher would be wrong.
        if ["gemma", "qwen3_next", "qwen3_5"].iter().any(|kind| shape.model_type.starts_with(kind)) {
            let kind = shape.model_type;
            return Err(Error::Refused(format!(
                "a {kind:?} model has no plain RMSNorm before its head; export the rows, and train with speculators"
            )));
        }

        let weights = Weights::open(folder, Self::reads_tensor)?;
        let missing = |name: &str| Error::read(folder, format!("its weights have no {name}"));
        let layout = LAYOUTS.iter().find(|(body, _)| weights.get(&format!("{body}{EMBEDDING}")).is_some());
        let (body, top) = layout.ok_or_else(|| missing(EMBEDDING))?;
        let embedding = format!("{body}{EMBEDDING}");
        let is_tied = config.get("tie_word_embeddings").unwrap_or(&whole["tie_word_embeddings"]) == true;
        let head = if is_tied { embedding.clone() } else { format!("{top}{HEAD}") };
        let find =
            |name: &str, shape: &[usize]| weights.get(name).ok_or_else(|| missing(name))?.shaped(shape);
        find(&embedding, &[vocabulary, hidden])?;
        find(&head, &[vocabulary, hidden])?;
        let norm = find(&format!("{body}{NORM}"), &[hidden])?.floats()?;

        Ok(Self {
            name: name.into(),
            config,
            hidden,
            layers,
            vocabulary,
            norm_epsilon: shape.rms_norm_eps.unwrap_or(1e-6),
            fingerprint: fingerprint(&norm),
            norm,
            weights,
            embedding,
            head,
        })
    }

    /// Whether [`Target::open`] may read the tensor of this name. Shards without such a tensor can be absent.
    pub fn reads_tensor(name: &str) -> bool {
        LAYOUTS.iter().any(|(body, top)| {
            matches!(name.strip_prefix(body), Some(EMBEDDING | NORM)) || name.strip_prefix(top) == Some(HEAD)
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

    pub(crate) fn embed(&self, ids: &[u32]) -> Result<Vec<bf16>> {
        self.matrix(&self.embedding).rows(ids)
    }

    pub(crate) fn head_rows(&self, ids: &[u32]) -> Result<Vec<bf16>> {
        self.matrix(&self.head).rows(ids)
    }

    fn matrix(&self, name: &str) -> Stored<'_> {
        self.weights.get(name).expect("it was found when the model was opened")
    }
}

/// Whether SGLang runs such a model with its DeepSeek code, which numbers taps in its own way.
pub(crate) fn names_deepseek(architectures: &Value) -> bool {
    architectures[0].as_str().is_some_and(|name| name.starts_with("Deepseek") || name.starts_with("Kimi"))
}

/// FNV-1a of the weights as bf16.
fn fingerprint(weights: &[f32]) -> String {
    let bytes = weights.iter().flat_map(|&weight| bf16::from_f32(weight).to_le_bytes());
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", bytes.fold(0xcbf2_9ce4_8422_2325, step))
}
