//! A part of a document that is small enough for one update.
//!
//! Memory grows with the positions that draft, so a long session is learnt from a piece at a time. A piece attends
//! to all that a server's drafter would: the tokens before it, as far back as the window reaches.

use std::ops::Range;

use crate::{
    corpus::{Document, draft_positions},
    error::Result,
    model::{Excerpt, first_visible},
    states::Inventory,
};

/// A prompt's token costs far less than a generated one, but it takes memory.
const TOKENS_PER_GENERATED_TOKEN: usize = 8;

#[derive(Clone)]
pub(super) struct Piece<'a> {
    pub(super) document: &'a Document,
    /// It drafts at those of the document's draft positions that lie here, and has at least one.
    pub(super) positions: Range<usize>,
    /// How much of a batch it fills, in generated tokens.
    pub(super) size: usize,
}

impl<'a> Piece<'a> {
    /// One that attends to the `window` tokens before each position, or to all.
    pub(super) fn new(document: &'a Document, positions: Range<usize>, window: Option<usize>) -> Self {
        let tokens = positions.end - first_visible(positions.start, window);
        let mut piece = Self { document, positions, size: 0 };
        piece.size = piece.draft_positions().count().max(tokens / TOKENS_PER_GENERATED_TOKEN);
        piece
    }

    pub(super) fn whole(document: &'a Document) -> Self {
        Self::new(document, 0..document.ids.len(), None)
    }

    pub(super) fn draft_positions(&self) -> impl Iterator<Item = usize> {
        let Range { start, end } = self.positions;
        let generated = &self.document.generated;
        draft_positions(&generated[start..generated.len().min(end + 2)]).map(move |t| start + t)
    }

    /// Its start, up to where it has `count` draft positions.
    pub(super) fn start_with(&self, count: usize) -> Self {
        let end = self.draft_positions().nth(count).unwrap_or(self.positions.end);
        Self::new(self.document, self.positions.start..end, None)
    }

    /// Equal pieces, each with as near `batch_tokens` draft positions as they come.
    pub(super) fn cut(&self, batch_tokens: usize, window: Option<usize>) -> Vec<Self> {
        let all: Vec<usize> = self.draft_positions().collect();
        let count = ((all.len() + batch_tokens / 2) / batch_tokens).max(1);
        let most_positions = all.len().div_ceil(count);
        // Short answers between long tool results would else stretch a piece over the whole session.
        let most_tokens =
            window.map_or(usize::MAX, |_| batch_tokens.saturating_mul(TOKENS_PER_GENERATED_TOKEN));

        let mut pieces = Vec::new();
        let mut rest = &all[..];
        while let Some(&first) = rest.first() {
            let taken = rest.partition_point(|&t| t - first < most_tokens).min(most_positions);
            pieces.push(Self::new(self.document, first..rest[taken - 1] + 1, window));
            rest = &rest[taken..];
        }
        pieces
    }

    /// `states` has one for each run.
    pub(super) fn read(&self, states: &[Inventory], window: Option<usize>) -> Result<Excerpt> {
        let first = self.draft_positions().next().expect("a piece drafts");
        let last = self.draft_positions().last().unwrap_or(first);
        Excerpt::read(&states[self.document.run], self.document, first..last + 1, window)
    }
}
