//! One transformer block, in pieces that other networks can arrange differently.

use pulp::Arch;

use super::Segment;
use super::attention::Attention;
use super::matrix::{Matrix, Padding, Unpacked};
use super::rope::Rotations;
use crate::checkpoint::Checkpoint;
use crate::kernels::{LINE, Line, Rows, floats_mut, rms_norm};
use crate::{Error, ModelConfig};

pub(super) struct Norm {
    weight: Vec<Line>,
    width: usize,
    epsilon: f32,
}

impl Norm {
    pub(super) fn load(checkpoint: &Checkpoint, name: &str, config: &ModelConfig) -> Result<Self, Error> {
        let width = config.hidden_size;
        let tensor = checkpoint.tensor(&format!("{name}.weight"), &[width])?;
        let mut weight = vec![Line::ZERO; width.div_ceil(LINE)];
        tensor.for_each(|index, value| floats_mut(&mut weight)[index] = value);
        Ok(Self { weight, width, epsilon: config.norm_epsilon })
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
    index: usize,
    input_norm: Norm,
    qkv: Matrix,
    attention_out: Matrix,
    mlp_norm: Norm,
    gate_up: Matrix,
    down: Matrix,
}

impl Layer {
    pub(super) fn load(checkpoint: &Checkpoint, config: &ModelConfig, index: usize) -> Result<Self, Error> {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let read = |part: &str, outputs, inputs| linear(checkpoint, &name(part), outputs, inputs);
        let (hidden, inner) = (Padding::whole(config.hidden_size), Padding::whole(config.intermediate_size));
        let heads = Padding { count: config.heads, size: config.head_dim };
        let kv_heads = Padding { count: config.kv_heads, ..heads };

        let [qkv, attention_out, gate_up, down] = Matrix::pack([
            read("self_attn.q_proj", heads, hidden)?
                .chain(read("self_attn.k_proj", kv_heads, hidden)?)
                .chain(read("self_attn.v_proj", kv_heads, hidden)?),
            read("self_attn.o_proj", hidden, heads)?,
            read("mlp.gate_proj", inner, hidden)?.interleave(read("mlp.up_proj", inner, hidden)?),
            read("mlp.down_proj", hidden, inner)?,
        ]);
        let input_norm = Norm::load(checkpoint, &name("input_layernorm"), config)?;
        let mlp_norm = Norm::load(checkpoint, &name("post_attention_layernorm"), config)?;
        Ok(Self { index, input_norm, qkv, attention_out, mlp_norm, gate_up, down })
    }

    pub(super) fn run(&self, arch: Arch, config: &ModelConfig, segments: &mut [Segment], pass: &mut Pass) {
        self.input_norm.apply(arch, &pass.hidden, &mut pass.normed);
        self.add_attention(arch, config, segments, pass);
        self.add_mlp(arch, pass);
    }

    /// Adds attention over `pass.normed` to the residual stream.
    fn add_attention(&self, arch: Arch, config: &ModelConfig, segments: &mut [Segment], pass: &mut Pass) {
        self.qkv.multiply(arch, &pass.normed, &mut pass.qkv);
        Attention { arch, config, layer: self.index, rotations: &pass.rotations, qkv: &pass.qkv }
            .run(segments, &mut pass.heads);
        self.attention_out.multiply_add(arch, &pass.heads, &mut pass.hidden);
    }

    fn add_mlp(&self, arch: Arch, pass: &mut Pass) {
        self.mlp_norm.apply(arch, &pass.hidden, &mut pass.normed);
        self.gate_up.swiglu(arch, &pass.normed, &mut pass.gated);
        self.down.multiply_add(arch, &pass.gated, &mut pass.hidden);
    }
}
