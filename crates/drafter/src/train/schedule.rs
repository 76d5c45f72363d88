//! What is held out, and the order in which the rest is packed into batches.
//!
//! Both follow from hashes, so a resumed run needs no generator's state.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::piece::Piece;
use crate::{Error, corpus::Document, error::Result};

/// One turn in this many is held out, up to [`MAX_HELD_OUT`] and the rest of the last conversation.
const HELD_OUT_ONE_IN: usize = 20;
const MAX_HELD_OUT: usize = 256;

pub(super) type Group<'a> = Vec<Piece<'a>>;

pub(super) struct Split<'a> {
    pub(super) training: Group<'a>,
    pub(super) validation: Group<'a>,
}

impl<'a> Split<'a> {
    /// Holds out this `share` of the turns, or the default. A conversation's rows repeat each other's text, so they
    /// stay together, unless the corpus has no other.
    pub(super) fn new(documents: &'a [Document], share: Option<f64>) -> Result<Self> {
        if let [only] = documents {
            return Self::of_one(only, share);
        }
        let is_single = documents.iter().all(|document| document.conversation == documents[0].conversation);
        let mut groups = BTreeMap::<u64, Group>::new();
        for document in documents {
            let key = if is_single { document.row as u64 } else { document.conversation };
            groups.entry(key).or_default().push(Piece::whole(document));
        }
        let all_turns = documents.iter().map(|document| document.turns).sum();
        let wanted = held_out(all_turns, share).min(if share.is_some() { usize::MAX } else { MAX_HELD_OUT });
        // The longest conversation is always learnt from, as it may be most of the corpus.
        let greatest = groups.iter().max_by_key(|(_, group)| turns(group)).map(|(&key, _)| key);

        let mut split = Self { training: Vec::new(), validation: Vec::new() };
        let mut held_out_turns = 0;
        for (key, group) in groups {
            if held_out_turns < wanted && Some(key) != greatest {
                held_out_turns += turns(&group);
                split.validation.extend(group);
            } else {
                split.training.extend(group);
            }
        }
        Ok(split)
    }

    /// Holds out the end of the only document.
    fn of_one(document: &'a Document, share: Option<f64>) -> Result<Self> {
        let positions: Vec<usize> = Piece::whole(document).draft_positions().collect();
        let learnt = positions.len().saturating_sub(held_out(positions.len(), share));
        if learnt == 0 {
            return Err(Error::Refused(
                "the only row is too short to hold some of it out; generate more".into(),
            ));
        }
        Ok(Self {
            training: vec![Piece::new(document, 0..positions[learnt], None)],
            validation: vec![Piece::new(document, positions[learnt]..document.ids.len(), None)],
        })
    }

    /// The same, with each long row in [pieces](Piece::cut).
    pub(super) fn cut(&self, batch_tokens: usize, window: Option<usize>) -> Self {
        let cut = |rows: &Group<'a>| rows.iter().flat_map(|row| row.cut(batch_tokens, window)).collect();
        Self { training: cut(&self.training), validation: cut(&self.validation) }
    }
}

fn held_out(count: usize, share: Option<f64>) -> usize {
    match share {
        Some(share) => ((count as f64 * share).round() as usize).max(1),
        None => count.div_ceil(HELD_OUT_ONE_IN),
    }
}

fn turns(rows: &[Piece]) -> usize {
    rows.iter().map(|row| row.document.turns).sum()
}

/// Packs pieces, in order, into batches of as near `batch_tokens` generated tokens as they come.
pub(super) fn pack<'a>(pieces: &[Piece<'a>], batch_tokens: usize) -> Vec<Group<'a>> {
    let mut batches = Vec::<Group>::new();
    let mut filled = 0;
    for piece in pieces {
        match batches.last_mut() {
            Some(batch) if filled + piece.size / 2 < batch_tokens => batch.push(piece.clone()),
            _ => {
                batches.push(vec![piece.clone()]);
                filled = 0;
            }
        }
        filled += piece.size;
    }
    batches
}

/// One epoch's batches.
pub(super) fn epoch<'a>(
    pieces: &[Piece<'a>],
    batch_tokens: usize,
    seed: u64,
    epoch: usize,
) -> Vec<Group<'a>> {
    let mut shuffled = pieces.to_vec();
    shuffled.sort_by_cached_key(|piece| {
        let place = (piece.positions.start as u64) << 32 | piece.document.row as u64;
        xxh3_64_with_seed([epoch as u64, place].map(u64::to_le_bytes).as_flattened(), seed)
    });
    pack(&shuffled, batch_tokens)
}
