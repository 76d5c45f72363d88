//! Tiny random models, and their files.

use std::collections::BTreeMap;
use std::fs;

use half::{bf16, f16};
use rand_pcg::Pcg64;
use rand_pcg::rand_core::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_engine::{Engine, Options, Speculation};

// No size is a multiple of the kernels' 64 columns.
pub(crate) const VOCAB: usize = 150;
const HIDDEN: usize = 72;
/// The memory of 64 tokens in the cache of the default shape: two layers of two key and two value heads.
pub(crate) const PAGE_BYTES: usize = 2 * 4 * 64 * 64 * 4;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Vec<f32>,
}

#[derive(Clone)]
pub(crate) struct Tiny {
    pub(crate) config: Value,
    pub(crate) tensors: BTreeMap<String, Tensor>,
}

pub(crate) fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut random = Pcg64::seed_from_u64(seed);
    (0..length).map(|_| random.next_u32() % VOCAB as u32).collect()
}

impl Tiny {
    pub(crate) fn new() -> Self {
        Self::with(json!({}))
    }

    /// A model with these `changes` to its config.
    pub(crate) fn with(changes: Value) -> Self {
        let config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB,
            "hidden_size": HIDDEN, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 6,
            "num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 1024, "rms_norm_eps": 0.01,
            "rope_theta": 10000, "tie_word_embeddings": false,
        });
        let model = Self { config, tensors: BTreeMap::new() }.configured(changes);
        let shapes = model.shapes();
        model.filled(1, shapes)
    }

    /// A drafter for the default model that can propose these tokens, with these `changes` to its config.
    pub(crate) fn drafter(vocabulary: &[u32], changes: Value) -> Self {
        let eagle = json!({
            "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "intermediate_size": 90,
            "draft_vocab_size": vocabulary.len(), "eagle_aux_hidden_state_layer_ids": [0, 2, 1],
        });
        let drafter = Self { tensors: BTreeMap::new(), ..Self::new() }.configured(eagle).configured(changes);
        let mut shapes = drafter.block_shapes("midlayer", 2 * HIDDEN);
        shapes.extend([
            ("fc".into(), vec![HIDDEN, 3 * HIDDEN]),
            ("lm_head".into(), vec![vocabulary.len(), HIDDEN]),
        ]);
        shapes.extend(["midlayer.hidden_norm", "norm"].map(|name| (name.into(), vec![HIDDEN])));
        if drafter.has("norm_before_fc") {
            shapes.push(("input_norm".into(), vec![3 * HIDDEN]));
        }
        if drafter.has("fc_norm") {
            shapes.extend((0..3).map(|tap| (format!("fc_norm.{tap}"), vec![HIDDEN])));
        }
        let mut drafter = drafter.filled(2, shapes);
        let values = (0..).zip(vocabulary).map(|(index, id)| (id - index) as f32).collect();
        drafter.tensors.insert("d2t".into(), Tensor { shape: vec![vocabulary.len()], values });
        drafter
    }

    fn filled(mut self, seed: u64, shapes: Vec<(String, Vec<usize>)>) -> Self {
        let mut random = Pcg64::seed_from_u64(seed);
        for (name, shape) in shapes {
            let values =
                (0..shape.iter().product::<usize>()).map(|_| random_weight(&mut random, &shape)).collect();
            self.tensors.insert(name + ".weight", Tensor { shape, values });
        }
        self
    }

    /// A model whose greedy tokens change with the last bit of any sum.
    ///
    /// The two halves of its residual stream are equal, and each token's weights in the head are opposite
    /// on them. Every logit is thus zero but for rounding, and rounding alone picks the token.
    pub(crate) fn bit_sensitive() -> Self {
        let mut model = Self::new();
        for (name, Tensor { values, .. }) in &mut model.tensors {
            if name.contains("o_proj") || name.contains("down_proj") || name == "model.norm.weight" {
                let half = values.len() / 2;
                values.copy_within(..half, half);
            } else if name.contains("embed_tokens") || name.contains("lm_head") {
                let sign = if name.contains("lm_head") { -1.0 } else { 1.0 };
                for row in values.chunks_mut(HIDDEN) {
                    let (low, high) = row.split_at_mut(HIDDEN / 2);
                    high.iter_mut().zip(low).for_each(|(high, low)| *high = sign * *low);
                }
            }
        }
        model
    }

    /// The same weights under a changed config.
    pub(crate) fn configured(mut self, changes: Value) -> Self {
        self.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self
    }

    pub(crate) fn has(&self, flag: &str) -> bool {
        self.config[flag] == true
    }

    pub(crate) fn size(&self, field: &str) -> usize {
        self.config[field].as_u64().unwrap() as usize
    }

    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let mut shapes = vec![("model.norm".to_owned(), vec![HIDDEN])];
        shapes.push(("model.embed_tokens".into(), vec![VOCAB, HIDDEN]));
        if self.config["tie_word_embeddings"] == false {
            shapes.push(("lm_head".into(), vec![VOCAB, HIDDEN]));
        }
        for layer in 0..self.size("num_hidden_layers") {
            shapes.extend(self.block_shapes(&format!("model.layers.{layer}"), HIDDEN));
        }
        shapes
    }

    fn block_shapes(&self, prefix: &str, inputs: usize) -> Vec<(String, Vec<usize>)> {
        let inner = self.size("intermediate_size");
        let queries = self.size("num_attention_heads") * self.size("head_dim");
        let keys = self.size("num_key_value_heads") * self.size("head_dim");
        let parts = [
            ("input_layernorm", vec![HIDDEN]),
            ("self_attn.q_proj", vec![queries, inputs]),
            ("self_attn.k_proj", vec![keys, inputs]),
            ("self_attn.v_proj", vec![keys, inputs]),
            ("self_attn.o_proj", vec![HIDDEN, queries]),
            ("post_attention_layernorm", vec![HIDDEN]),
            ("mlp.gate_proj", vec![inner, HIDDEN]),
            ("mlp.up_proj", vec![inner, HIDDEN]),
            ("mlp.down_proj", vec![HIDDEN, inner]),
        ];
        parts.map(|(part, shape)| (format!("{prefix}.{part}"), shape)).into()
    }

    pub(crate) fn save(&self) -> TempDir {
        self.save_as(Dtype::BF16, 1)
    }

    pub(crate) fn save_as(&self, dtype: Dtype, shards: usize) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        let mut weight_map = BTreeMap::new();
        for shard in 0..shards {
            let file = if shards == 1 { "model.safetensors".into() } else { format!("{shard}.safetensors") };
            let tensors = self.tensors.iter().skip(shard).step_by(shards);
            let encoded: Vec<_> = tensors
                .map(|(name, tensor)| (name, tensor, tensor.encode(stored_dtype(name, dtype))))
                .collect();
            let views = encoded.iter().map(|(name, tensor, bytes)| {
                (
                    name.as_str(),
                    TensorView::new(stored_dtype(name, dtype), tensor.shape.clone(), bytes).unwrap(),
                )
            });
            fs::write(folder.path().join(&file), safetensors::serialize(views, None).unwrap()).unwrap();
            weight_map.extend(encoded.iter().map(|&(name, ..)| (name, file.clone())));
        }
        if shards > 1 {
            let index = json!({ "weight_map": weight_map });
            fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        }
        folder
    }

    pub(crate) fn engine(&self, options: Options) -> Engine {
        Engine::load(self.save().path(), options).unwrap()
    }

    /// An engine whose every pass checks a whole chain from `drafter`.
    pub(crate) fn speculating(&self, drafter: &Self, options: Options) -> Engine {
        self.with_drafter(drafter, Options { speculation: Speculation::Fixed, ..options })
    }

    pub(crate) fn with_drafter(&self, drafter: &Self, options: Options) -> Engine {
        let folder = drafter.save();
        self.engine(Options { drafter: Some(folder.path().into()), ..options })
    }
}

/// A value for a tensor of this shape: near 0 in a matrix, and near 1 in a norm.
fn random_weight(random: &mut Pcg64, shape: &[usize]) -> f32 {
    let noise = random.next_u32() as f32 / 2f32.powi(31) - 1.0;
    let value = match *shape {
        [_, inputs] => 3.0 / (inputs as f32).sqrt() * noise,
        _ => 1.0 + 0.5 * noise,
    };
    // On this grid every value is exact in bf16 and in f16.
    bf16::from_f32((value * 4096.0).round() / 4096.0).to_f32()
}

fn stored_dtype(name: &str, weights: Dtype) -> Dtype {
    if name == "d2t" { Dtype::I64 } else { weights }
}

impl Tensor {
    fn encode(&self, dtype: Dtype) -> Vec<u8> {
        let values = self.values.iter();
        match dtype {
            Dtype::BF16 => values.flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F32 => values.flat_map(|value| value.to_le_bytes()).collect(),
            Dtype::I64 => values.flat_map(|&value| (value as i64).to_le_bytes()).collect(),
            _ => vec![0; values.len() * dtype.bitsize() / 8],
        }
    }
}
