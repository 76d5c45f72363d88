//! Finds, for any tokens, the stretches that something holds the states of.

use std::{
    collections::{BTreeMap, HashMap},
    ops::{Bound, Range},
};

use serde::{Deserialize, Serialize};
use truetoken_codec::shared_length;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Stands for all the tokens before some position. Files store it, so it must never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct PrefixHash(pub(super) u64);

impl PrefixHash {
    pub(super) fn of(ids: &[u32]) -> Self {
        Self::default().extended(ids)
    }

    pub(super) fn extended(self, ids: &[u32]) -> Self {
        Self(ids.iter().fold(self.0, |hash, id| xxh3_64_with_seed(&id.to_le_bytes(), hash)))
    }
}

/// Stretches of tokens, each with the number of its holder.
#[derive(Default)]
pub(super) struct Index {
    /// By the tokens before them, and then in the order of their own.
    stretches: HashMap<PrefixHash, BTreeMap<Vec<u32>, usize>>,
}

/// Some positions, and what holds their states.
#[derive(Debug, PartialEq)]
pub(super) struct Span {
    pub(super) holder: usize,
    pub(super) positions: Range<usize>,
}

impl Index {
    pub(super) fn insert(&mut self, prefix: PrefixHash, ids: Vec<u32>, holder: usize) {
        self.stretches.entry(prefix).or_default().insert(ids, holder);
    }

    /// All the positions of `ids` that are held, in order and without overlap.
    pub(super) fn spans(&self, ids: &[u32]) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut covered = 0;
        let mut prefix = PrefixHash::default();
        for start in 0..ids.len() {
            if let Some((length, holder)) = self.longest_match(prefix, &ids[start..])
                && start + length > covered.max(start)
            {
                spans.push(Span { holder, positions: covered.max(start)..start + length });
                covered = start + length;
            }
            prefix = prefix.extended(&ids[start..=start]);
        }
        spans
    }

    /// Among the stretches after `prefix`, how far the best agrees with `ids`, and its holder.
    fn longest_match(&self, prefix: PrefixHash, ids: &[u32]) -> Option<(usize, usize)> {
        let stretches = self.stretches.get(&prefix)?;
        // In sorted order, the best is one of the two neighbours.
        let before = stretches.range::<[u32], _>((Bound::Unbounded, Bound::Excluded(ids))).next_back();
        let after = stretches.range::<[u32], _>((Bound::Included(ids), Bound::Unbounded)).next();
        let neighbours = before.into_iter().chain(after);
        let matches = neighbours.map(|(stretch, &holder)| (shared_length(stretch, ids), holder));
        matches.max_by_key(|&(length, _)| length)
    }
}

/// How many positions the spans cover before their first gap.
pub(super) fn held_from_start(spans: &[Span]) -> usize {
    let mut end = 0;
    for span in spans {
        if span.positions.start == end {
            end = span.positions.end;
        }
    }
    end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_is_found_only_after_its_own_prefix() {
        let mut index = Index::default();
        index.insert(PrefixHash::of(&[]), vec![1, 2, 3], 0);
        index.insert(PrefixHash::of(&[]), vec![1, 7], 1);
        index.insert(PrefixHash::of(&[1, 2]), vec![3, 4, 5], 2);
        index.insert(PrefixHash::of(&[1, 2, 3, 4, 5, 6]), vec![7, 8], 3);
        let span = |holder, positions| Span { holder, positions };

        assert_eq!(index.spans(&[1, 2]), [span(0, 0..2)]);
        assert_eq!(index.spans(&[1, 7, 3, 4, 5]), [span(1, 0..2)]);
        assert_eq!(index.spans(&[1, 2, 3, 4, 5, 6, 7, 9]), [span(0, 0..3), span(2, 3..5), span(3, 6..7)]);
        assert_eq!(index.spans(&[9, 2, 3, 4]), []);
    }
}
