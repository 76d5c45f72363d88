//! The drafter's trained tensors, and their names in a checkpoint.

use std::collections::BTreeMap;

use super::Config;

/// One trained tensor. Matrices that read the same input are stacked, so that one product serves both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Parameter {
    TapsNorm,
    TapNorm(usize),
    Fc,
    EmbeddingNorm,
    FeatureNorm,
    Query,
    KeyValue,
    Output,
    MlpNorm,
    GateUp,
    Down,
    FinalNorm,
    Head,
}

/// Something for each of a drafter's parameters.
pub(crate) type PerParameter<T> = BTreeMap<Parameter, T>;

impl Parameter {
    pub(crate) fn all(config: &Config) -> Vec<Self> {
        use Parameter::*;
        let mut all = vec![
            Fc,
            EmbeddingNorm,
            FeatureNorm,
            Query,
            KeyValue,
            Output,
            MlpNorm,
            GateUp,
            Down,
            FinalNorm,
            Head,
        ];
        if config.variant.norm_before_fc {
            all.push(TapsNorm);
        }
        if config.variant.fc_norm {
            all.extend((0..3).map(TapNorm));
        }
        all
    }

    /// How many weights all of them have.
    pub(crate) fn count(config: &Config) -> usize {
        Self::all(config).into_iter().map(|one| one.shape(config).iter().product::<usize>()).sum()
    }

    /// The tensors that are stacked in it, which all have one shape.
    pub(crate) fn names(self) -> &'static [&'static str] {
        match self {
            Self::TapsNorm => &["input_norm.weight"],
            Self::TapNorm(tap) => &["fc_norm.0.weight", "fc_norm.1.weight", "fc_norm.2.weight"][tap..=tap],
            Self::Fc => &["fc.weight"],
            Self::EmbeddingNorm => &["midlayer.input_layernorm.weight"],
            Self::FeatureNorm => &["midlayer.hidden_norm.weight"],
            Self::Query => &["midlayer.self_attn.q_proj.weight"],
            Self::KeyValue => &["midlayer.self_attn.k_proj.weight", "midlayer.self_attn.v_proj.weight"],
            Self::Output => &["midlayer.self_attn.o_proj.weight"],
            Self::MlpNorm => &["midlayer.post_attention_layernorm.weight"],
            Self::GateUp => &["midlayer.mlp.gate_proj.weight", "midlayer.mlp.up_proj.weight"],
            Self::Down => &["midlayer.mlp.down_proj.weight"],
            Self::FinalNorm => &["norm.weight"],
            Self::Head => &["lm_head.weight"],
        }
    }

    /// The shape of each of its named tensors: `[outputs, inputs]`, or a norm's `[width]`.
    pub(crate) fn part_shape(self, config: &Config) -> Vec<usize> {
        let &Config { hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        match self {
            Self::TapsNorm => vec![3 * hidden],
            Self::TapNorm(_) | Self::EmbeddingNorm | Self::FeatureNorm | Self::MlpNorm | Self::FinalNorm => {
                vec![hidden]
            }
            Self::Fc => vec![hidden, 3 * hidden],
            Self::Query => vec![heads * head_dim, 2 * hidden],
            Self::KeyValue => vec![kv_heads * head_dim, 2 * hidden],
            Self::Output => vec![hidden, heads * head_dim],
            Self::GateUp => vec![intermediate, hidden],
            Self::Down => vec![hidden, intermediate],
            Self::Head => vec![config.draft_vocabulary, hidden],
        }
    }

    pub(crate) fn shape(self, config: &Config) -> Vec<usize> {
        let mut shape = self.part_shape(config);
        shape[0] *= self.names().len();
        shape
    }
}
