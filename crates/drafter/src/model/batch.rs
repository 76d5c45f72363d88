//! Documents packed into one batch. This is where tokens, states and teachers are aligned.
//!
//! Row `t` of a document reads the taps at `t` and token `t + 1`, and is taught by the target's final state at
//! `t + 1`, which predicts token `t + 2`. The rows at which a server would draft come first in a batch. The
//! others, mostly prompts, only give keys and values to the first step, and nothing else is computed for them.
//!
//! At step `j`, a drafting row takes the token and the teacher of the row `j` places on. That is right as long as
//! the rows between are consecutive, which is what a row's *reach* counts; past it, the row has no loss.

use std::ops::Range;

use half::bf16;

use crate::{Target, corpus::Document, error::Result, states::SLOTS};

/// A batch on the host. It has no padding between documents.
pub(crate) struct Batch {
    /// For every row: its position in its document, its taps `[3H]` and its token's embedding `[H]`.
    pub(super) positions: Vec<u32>,
    pub(super) taps: Vec<bf16>,
    pub(super) embeddings: Vec<bf16>,
    /// For every drafting row: the teacher's state `[H]`, the token that came next, and its reach.
    pub(super) finals: Vec<bf16>,
    pub(crate) labels: Vec<u32>,
    pub(crate) reach: Vec<u32>,
    pub(super) documents: Vec<Packed>,
}

/// Where a document's rows went.
pub(super) struct Packed {
    pub(super) drafting: Range<usize>,
    /// The row of each position, up to the last that drafts.
    pub(super) rows: Vec<u32>,
}

impl Batch {
    /// Packs documents, each with its `[T, 4, H]` states.
    pub(crate) fn pack(sources: &[(&Document, Vec<bf16>)], target: &Target) -> Result<Self> {
        // Each row, as its document's index and its position.
        let mut places: Vec<(usize, usize)> = Vec::new();
        let mut documents = Vec::new();
        for (index, (document, _)) in sources.iter().enumerate() {
            let start = places.len();
            places.extend(document.draft_positions().map(|t| (index, t)));
            let rows = vec![u32::MAX; places.last().map_or(0, |&(_, t)| t + 1)];
            documents.push(Packed { drafting: start..places.len(), rows });
        }
        let drafting = places.len();
        for (index, packed) in documents.iter_mut().enumerate() {
            packed.drafting.clone().for_each(|row| packed.rows[places[row].1] = row as u32);
            for (t, row) in packed.rows.iter_mut().enumerate().filter(|(_, row)| **row == u32::MAX) {
                *row = places.len() as u32;
                places.push((index, t));
            }
        }

        let mut reach = vec![1; drafting];
        for row in (1..drafting).rev() {
            if places[row] == (places[row - 1].0, places[row - 1].1 + 1) {
                reach[row - 1] += reach[row];
            }
        }
        let tokens = |places: &[(usize, usize)], ahead: usize| -> Vec<u32> {
            places.iter().map(|&(index, t)| sources[index].0.ids[t + ahead]).collect()
        };
        let states = |places: &[(usize, usize)], ahead: usize, slots: Range<usize>| -> Vec<bf16> {
            let at = |t: usize, slot: usize| ((t + ahead) * SLOTS + slot) * target.hidden;
            let rows =
                places.iter().map(|&(index, t)| &sources[index].1[at(t, slots.start)..at(t, slots.end)]);
            rows.collect::<Vec<_>>().concat()
        };
        Ok(Self {
            positions: places.iter().map(|&(_, t)| t as u32).collect(),
            taps: states(&places, 0, 0..SLOTS - 1),
            embeddings: target.embed(&tokens(&places, 1))?,
            finals: states(&places[..drafting], 1, SLOTS - 1..SLOTS),
            labels: tokens(&places[..drafting], 2),
            reach,
            documents,
        })
    }

    /// The drafting rows' taps, one after another.
    pub(crate) fn drafting_taps(&self) -> &[bf16] {
        &self.taps[..self.taps.len() / self.positions.len() * self.reach.len()]
    }

    /// Multiplies each row's taps by `scales`, which are powers of two, so that nothing is rounded.
    pub(crate) fn scale_taps(&mut self, scales: &[f32]) {
        for row in self.taps.chunks_mut(scales.len()) {
            for (tap, scale) in row.iter_mut().zip(scales) {
                *tap = bf16::from_bits(((super::widen(*tap) * scale).to_bits() >> 16) as u16);
            }
        }
    }
}
