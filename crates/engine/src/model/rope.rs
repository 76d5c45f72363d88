//! Rotary position embeddings, in the half-split form of Hugging Face's checkpoints.

use std::f64::consts::TAU;

use crate::config::{ModelConfig, RopeScaling};

pub(super) struct Rope {
    /// Radians per position, for each pair of a head's dimensions.
    frequencies: Vec<f64>,
}

/// The sines and cosines for the rows of one pass, which all layers and heads share.
#[derive(Default)]
pub(super) struct Rotations {
    sines: Vec<f32>,
    cosines: Vec<f32>,
    pairs: usize,
}

impl Rope {
    pub(super) fn new(config: &ModelConfig) -> Self {
        let frequency = |pair: usize| {
            let plain = config.rope_theta.powf(-2.0 * pair as f64 / config.head_dim as f64);
            match config.rope_scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear { factor } => plain / factor,
                // Slow waves are stretched, fast ones are kept, and those between are blended.
                RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => {
                    let turns = original_context * plain / TAU;
                    let kept =
                        ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
                    kept * plain + (1.0 - kept) * plain / factor
                }
            }
        };
        Self { frequencies: (0..config.head_dim / 2).map(frequency).collect() }
    }

    pub(super) fn at(&self, positions: impl Iterator<Item = usize>) -> Rotations {
        let angles = positions.flat_map(|position| self.frequencies.iter().map(move |f| f * position as f64));
        let (sines, cosines) = angles.map(f64::sin_cos).map(|(sin, cos)| (sin as f32, cos as f32)).unzip();
        Rotations { sines, cosines, pairs: self.frequencies.len() }
    }
}

impl Rotations {
    /// Turns one head's query or key to the position of `row`.
    pub(super) fn rotate(&self, row: usize, head: &mut [f32]) {
        let (low, high) = head.split_at_mut(self.pairs);
        let angles = self.sines[row * self.pairs..].iter().zip(&self.cosines[row * self.pairs..]);
        for ((low, high), (sin, cos)) in low.iter_mut().zip(high).zip(angles) {
            (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
        }
    }
}
