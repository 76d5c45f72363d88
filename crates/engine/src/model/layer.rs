//! One transformer block, in pieces that other networks can arrange differently.

use pulp::Arch;

use super::attention::{Attention, Span};
use super::matrix::{Matrix, Padding, Unpacked};
use super::rotations::Rotations;
use crate::checkpoint::Checkpoint;
use crate::kernels::{LINE, Line, Rows, floats, floats_mut, rms_norm};
use crate::{Error, ModelConfig, tensors};

pub(super) struct Norm {
    weight: Vec<Line>,
    width: usize,
    epsilon: f32,
}

impl Norm {
    pub(super) fn load(
        checkpoint: &Checkpoint,
        name: &str,
        width: Padding,
        epsilon: f32,
    ) -> Result<Self, Error> {
        let tensor = checkpoint.tensor(&format!("{name}.weight"), &[width.len()])?;
        let mut weight = vec![Line::ZERO; width.count * width.padded_size() / LINE];
        for (group, padded) in floats_mut(&mut weight).chunks_mut(width.padded_size()).enumerate() {
            tensor.row(group, width.size).for_each(|index, value| padded[index] = value);
        }
        Ok(Self { weight, width: width.len(), epsilon })
    }

    pub(super) fn fingerprint(&self) -> String {
        tensors::fingerprint(&floats(&self.weight)[..self.width])
    }

    pub(super) fn of(&self, arch: Arch, x: &Rows) -> Rows {
        let mut out = Rows::default();
        self.apply(arch, x, &mut out);
        out
    }

    pub(super) fn apply(&self, arch: Arch, x: &Rows, out: &mut Rows) {
        rms_norm(arch, x, &self.weight, self.width, self.epsilon, out);
    }
}

pub(super) fn linear<'a>(
    checkpoint: &'a Checkpoint,
    name: &str,
    outputs: Padding,
    inputs: Padding,
) -> Result<Unpacked<'a>, Error> {
    let tensor = checkpoint.tensor(&format!("{name}.weight"), &[outputs.len(), inputs.len()])?;
    Ok(Unpacked::new(tensor, outputs, inputs))
}

/// The state of one forward pass. Its buffers are kept from one pass to the next.
#[derive(Default)]
pub(crate) struct Pass {
    /// The residual stream, with a row for each token of each segment.
    pub(super) hidden: Rows,
    pub(super) normed: Rows,
    pub(super) rotations: Rotations,
    qkv: Rows,
    heads: Rows,
    gated: Rows,
    pub(super) logits: Rows,
}

pub(super) struct Layer {
    /// Its place in the KV cache.
    index: usize,
    pub(super) input_norm: Norm,
    qkv: Matrix,
    attention_out: Matrix,
    mlp_norm: Norm,
    gate_up: Matrix,
    down: Matrix,
}

impl Layer {
    /// Loads the tensors under `prefix`. Queries, keys and values are made from rows as wide as `inputs`.
    pub(super) fn load(
        checkpoint: &Checkpoint,
        config: &ModelConfig,
        prefix: &str,
        index: usize,
        inputs: Padding,
    ) -> Result<Self, Error> {
        let hidden = Padding::whole(config.hidden_size);
        let inner = Padding::whole(config.intermediate_size);
        let heads = Padding { count: config.heads, size: config.head_dim };
        let kv_heads = Padding { count: config.kv_heads, ..heads };

        let queries = linear(checkpoint, &format!("{prefix}.self_attn.q_proj"), heads, inputs)?;
        let keys = linear(checkpoint, &format!("{prefix}.self_attn.k_proj"), kv_heads, inputs)?;
        let values = linear(checkpoint, &format!("{prefix}.self_attn.v_proj"), kv_heads, inputs)?;
        let attention_out = linear(checkpoint, &format!("{prefix}.self_attn.o_proj"), hidden, heads)?;
        let gate = linear(checkpoint, &format!("{prefix}.mlp.gate_proj"), inner, hidden)?;
        let up = linear(checkpoint, &format!("{prefix}.mlp.up_proj"), inner, hidden)?;
        let down = linear(checkpoint, &format!("{prefix}.mlp.down_proj"), hidden, inner)?;
        let [qkv, attention_out, gate_up, down] =
            Matrix::pack([queries.chain(keys).chain(values), attention_out, gate.interleave(up), down]);

        let epsilon = config.norm_epsilon;
        let input_norm = Norm::load(checkpoint, &format!("{prefix}.input_layernorm"), hidden, epsilon)?;
        let mlp_norm =
            Norm::load(checkpoint, &format!("{prefix}.post_attention_layernorm"), hidden, epsilon)?;
        Ok(Self { index, input_norm, qkv, attention_out, mlp_norm, gate_up, down })
    }

    pub(super) fn run(&self, arch: Arch, config: &ModelConfig, spans: &mut [Span], pass: &mut Pass) {
        self.input_norm.apply(arch, &pass.hidden, &mut pass.normed);
        self.project(arch, pass);
        self.store(arch, config, spans, pass);
        self.finish(arch, config, spans, pass);
    }

    /// Makes queries, keys and values from `pass.normed`.
    pub(super) fn project(&self, arch: Arch, pass: &mut Pass) {
        self.qkv.multiply(arch, &pass.normed, &mut pass.qkv);
    }

    /// Puts the keys and values in their caches.
    pub(super) fn store(&self, arch: Arch, config: &ModelConfig, spans: &mut [Span], pass: &Pass) {
        Attention { arch, config, layer: self.index, rotations: &pass.rotations, qkv: &pass.qkv }
            .store(spans);
    }

    /// Adds attention, and then the MLP, to the residual stream.
    pub(super) fn finish(&self, arch: Arch, config: &ModelConfig, spans: &[Span], pass: &mut Pass) {
        Attention { arch, config, layer: self.index, rotations: &pass.rotations, qkv: &pass.qkv }
            .run(spans, &mut pass.heads);
        self.attention_out.multiply_add(arch, &pass.heads, &mut pass.hidden);
        self.mlp_norm.apply(arch, &pass.hidden, &mut pass.normed);
        self.gate_up.swiglu(arch, &pass.normed, &mut pass.gated);
        self.down.multiply_add(arch, &pass.gated, &mut pass.hidden);
    }
}
