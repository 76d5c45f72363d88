//! Applies rotary positions, in the half-split form of Hugging Face's checkpoints.

use super::attention::Span;
use crate::ModelConfig;

/// The cosines and sines for the rows of one pass, which all layers and heads share.
#[derive(Default)]
pub(super) struct Rotations {
    table: Vec<f32>,
    head_dim: usize,
}

impl Rotations {
    pub(super) fn new(config: &ModelConfig, spans: &[Span]) -> Self {
        let positions = spans.iter().flat_map(|span| span.positions.clone());
        Self { table: config.rope.table(positions, config.head_dim), head_dim: config.head_dim }
    }

    /// Turns one head's query or key to the position of `row`.
    pub(super) fn rotate(&self, row: usize, head: &mut [f32]) {
        let pairs = self.head_dim / 2;
        let (cosines, sines) = self.table[row * self.head_dim..][..self.head_dim].split_at(pairs);
        let (low, high) = head.split_at_mut(pairs);
        for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
            let turned_low = *low * cos - *high * sin;
            *high = *high * cos + *low * sin;
            *low = turned_low;
        }
    }
}
