//! Works out which states are missing, so that each is computed once.

use std::{mem, ops::Range};

use super::{
    Store,
    index::{Index, PrefixHash, held_from_start},
};
use crate::{corpus::Document, error::Result};

/// A shorter prefix saves too little to be worth a second file's reading.
pub(crate) const MIN_SHARED_TOKENS: usize = 32;

/// Consecutive positions of a document whose states are not stored, and not in an earlier gap.
#[derive(Debug)]
pub(crate) struct Gap {
    /// How many documents the planner was given before this one.
    pub(crate) document: usize,
    pub(crate) positions: Range<usize>,
    /// The earlier gap that computes the tokens just before these.
    pub(crate) follows: Option<usize>,
}

/// Takes documents one by one, and collects their gaps.
pub(crate) struct Planner {
    runs: Vec<RunStates>,
    documents: usize,
    pub(crate) gaps: Vec<Gap>,
}

/// The states that one run has or will have.
struct RunStates {
    /// Its holders are the files, and after them the planner's gaps.
    index: Index,
    /// Each file's tokens, or zero once a document has used it.
    unused_tokens: Vec<usize>,
}

impl Planner {
    pub(crate) fn new(stores: &[Store]) -> Result<Self> {
        let mut runs = Vec::new();
        for store in stores {
            let inventory = store.inventory()?;
            let unused_tokens = inventory.files.iter().map(|file| file.positions.len()).collect();
            runs.push(RunStates { index: inventory.index, unused_tokens });
        }
        Ok(Self { runs, documents: 0, gaps: Vec::new() })
    }

    /// Gives how many tokens' states it needs beyond those of the documents before it, stored or not.
    pub(crate) fn add(&mut self, document: &Document) -> usize {
        let run = &mut self.runs[document.run];
        let files = run.unused_tokens.len();
        let mut spans = run.index.spans(&document.ids[..document.needed_states()]);
        let shared = held_from_start(&spans);
        if shared < MIN_SHARED_TOKENS.min(document.needed_states()) {
            spans.retain(|span| span.positions.start > shared);
        }

        let mut tokens = 0;
        let mut gaps = Vec::new();
        let mut next = Gap { document: self.documents, positions: 0..0, follows: None };
        for span in spans {
            tokens += run.unused_tokens.get_mut(span.holder).map_or(0, mem::take);
            gaps.push(Gap { positions: next.positions.start..span.positions.start, ..next });
            next.positions.start = span.positions.end;
            next.follows = span.holder.checked_sub(files);
        }
        if next.positions.start < document.needed_states() {
            // The last token comes along, since speculators expects it.
            gaps.push(Gap { positions: next.positions.start..document.ids.len(), ..next });
        }

        for gap in gaps.into_iter().filter(|gap| !gap.positions.is_empty()) {
            let prefix = PrefixHash::of(&document.ids[..gap.positions.start]);
            run.index.insert(prefix, document.ids[gap.positions.clone()].into(), files + self.gaps.len());
            tokens += gap.positions.len();
            self.gaps.push(gap);
        }
        self.documents += 1;
        tokens
    }
}
