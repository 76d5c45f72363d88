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

use crate::{
    Target,
    corpus::{Document, draft_positions},
    error::Result,
    states::{Inventory, SLOTS},
};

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

/// Consecutive tokens of a document. The first takes position 0.
pub(crate) struct Excerpt {
    pub(crate) ids: Vec<u32>,
    pub(crate) generated: Vec<bool>,
    /// `[T, 4, H]`. The last token needs none.
    pub(crate) states: Vec<bf16>,
}

impl Excerpt {
    /// What it takes to draft at these `positions`, from the first token that they attend to. Rotary attention
    /// depends only on distances, so it does no harm that this token then takes position 0.
    pub(crate) fn read(
        states: &Inventory,
        document: &Document,
        positions: Range<usize>,
        window: Option<usize>,
    ) -> Result<Self> {
        let start = first_visible(positions.start, window);
        // The last position reads the next token and its final state, and guesses the token after.
        let end = positions.end + 2;
        let mut generated = document.generated[start..end].to_vec();
        generated[..=positions.start - start].fill(false);
        Ok(Self {
            ids: document.ids[start..end].into(),
            generated,
            states: states.read(document, start..end - 1)?,
        })
    }
}

/// The first position that a query at `position` attends to.
pub(crate) fn first_visible(position: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window))
}

/// Stands for a position's row until it has one.
const UNPLACED: u32 = u32::MAX;

/// A position in one of a batch's documents.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    source: usize,
    position: usize,
}

impl Place {
    fn ahead(self, tokens: usize) -> Self {
        Self { position: self.position + tokens, ..self }
    }

    fn token(self, sources: &[Excerpt]) -> u32 {
        sources[self.source].ids[self.position]
    }

    fn states(self, sources: &[Excerpt], slots: Range<usize>, hidden: usize) -> &[bf16] {
        let states = &sources[self.source].states;
        let first_slot = self.position * SLOTS;
        &states[(first_slot + slots.start) * hidden..(first_slot + slots.end) * hidden]
    }
}

impl Batch {
    pub(crate) fn pack(sources: &[Excerpt], target: &Target) -> Result<Self> {
        let mut places: Vec<Place> = Vec::new();
        let mut documents = Vec::new();
        for (source, excerpt) in sources.iter().enumerate() {
            let start = places.len();
            places.extend(draft_positions(&excerpt.generated).map(|position| Place { source, position }));
            let rows = vec![UNPLACED; places.last().map_or(0, |place| place.position + 1)];
            documents.push(Packed { drafting: start..places.len(), rows });
        }
        let drafting = places.len();
        for (source, packed) in documents.iter_mut().enumerate() {
            for row in packed.drafting.clone() {
                packed.rows[places[row].position] = row as u32;
            }
            for (position, row) in packed.rows.iter_mut().enumerate() {
                if *row == UNPLACED {
                    *row = places.len() as u32;
                    places.push(Place { source, position });
                }
            }
        }

        let mut reach = vec![1; drafting];
        for row in (1..drafting).rev() {
            if places[row] == places[row - 1].ahead(1) {
                reach[row - 1] += reach[row];
            }
        }

        let hidden = target.hidden;
        let mut taps = Vec::with_capacity(places.len() * (SLOTS - 1) * hidden);
        for place in &places {
            taps.extend_from_slice(place.states(sources, 0..SLOTS - 1, hidden));
        }
        let mut finals = Vec::with_capacity(drafting * hidden);
        for place in &places[..drafting] {
            finals.extend_from_slice(place.ahead(1).states(sources, SLOTS - 1..SLOTS, hidden));
        }
        let tokens: Vec<u32> = places.iter().map(|place| place.ahead(1).token(sources)).collect();
        Ok(Self {
            positions: places.iter().map(|place| place.position as u32).collect(),
            taps,
            embeddings: target.embed(&tokens)?,
            finals,
            labels: places[..drafting].iter().map(|place| place.ahead(2).token(sources)).collect(),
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
