//! Rotary position embeddings, as `transformers` defines each kind in modeling_rope_utils.py.

use std::f64::consts::TAU;

/// The angles by which a model or a drafter turns its queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub(crate) theta: f64,
    pub(crate) scaling: Scaling,
    /// How much slower a stretched wave turns.
    pub(crate) factor: f64,
    /// Multiplies every sine and cosine.
    pub(crate) amplitude: f64,
}

/// Which waves are stretched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
    /// All of them.
    Linear,
    /// The blend is linear in a wave's turns.
    Llama3(Blend),
    /// The blend is linear in a wave's index. With `truncate`, it starts and ends at whole ones.
    Yarn { blend: Blend, truncate: bool },
}

/// A wave is kept if it makes at least `fast` turns in the original `context`, stretched if it makes at most
/// `slow`, and blended between those.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Blend {
    pub(crate) context: f64,
    pub(crate) fast: f64,
    pub(crate) slow: f64,
}

impl Rope {
    /// With this base, and no scaling.
    pub fn plain(theta: f64) -> Self {
        Self { theta, scaling: Scaling::Linear, factor: 1.0, amplitude: 1.0 }
    }

    /// The base.
    pub fn theta(&self) -> f64 {
        self.theta
    }

    /// `[position, head_dim]`: the cosines for a head's pairs of dimensions, then the sines.
    pub fn table(&self, positions: impl Iterator<Item = usize>, head_dim: usize) -> Vec<f32> {
        let pairs = head_dim / 2;
        let frequencies: Vec<f64> =
            (0..pairs).map(|pair| self.frequency(pair as f64, head_dim as f64)).collect();
        let mut table = Vec::new();
        for position in positions {
            let start = table.len();
            table.resize(start + head_dim, 0.0);
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (frequency * position as f64).sin_cos();
                table[start + pair] = (self.amplitude * cos) as f32;
                table[start + pairs + pair] = (self.amplitude * sin) as f32;
            }
        }
        table
    }

    /// Radians per position.
    fn frequency(&self, pair: f64, head_dim: f64) -> f64 {
        let plain = self.theta.powf(-2.0 * pair / head_dim);
        let stretched_share = match self.scaling {
            Scaling::Linear => 1.0,
            Scaling::Llama3(Blend { context, fast, slow }) => (fast - context * plain / TAU) / (fast - slow),
            Scaling::Yarn { blend, truncate } => {
                let mut first = self.pair_that_turns(blend.fast, blend.context, head_dim).max(0.0);
                let mut last = self.pair_that_turns(blend.slow, blend.context, head_dim).min(head_dim - 1.0);
                if truncate {
                    first = first.floor();
                    last = last.ceil();
                }
                (pair - first) / (last - first).max(0.001)
            }
        };
        plain + stretched_share.clamp(0.0, 1.0) * (plain / self.factor - plain)
    }

    /// The index, with a fraction, of the wave that makes this many `turns` in `context`.
    fn pair_that_turns(&self, turns: f64, context: f64, head_dim: f64) -> f64 {
        head_dim / 2.0 * (context / (turns * TAU)).log(self.theta)
    }
}
