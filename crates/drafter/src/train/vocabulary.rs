//! Chooses the tokens that a fresh drafter can propose.

use std::cmp::Reverse;

use crate::{Corpus, Error, corpus::Document, error::Result};

/// The head costs in proportion to its size at every draft step, so by default it covers only this share of the
/// generated tokens.
const COVERAGE: f64 = 0.995;
const MAX_DEFAULT_SIZE: usize = 32_000;
/// Matrix kernels, and servers' shards, like round sizes.
const GRAIN: usize = 256;

/// The markers and the commonest generated tokens of `documents`, in rising order.
pub(super) fn choose(corpus: &Corpus, documents: &[&Document], size: Option<usize>) -> Result<Vec<u32>> {
    let mut counts = vec![0u64; corpus.target.vocabulary];
    for document in documents {
        let generated = document.ids.iter().zip(&document.generated).filter(|(_, generated)| **generated);
        generated.for_each(|(&id, _)| counts[id as usize] += 1);
    }
    let is_marker = |id: u32| corpus.markers.binary_search(&id).is_ok();
    // Among tokens that never occur, a low id is the commoner one in a BPE vocabulary.
    let mut ranked: Vec<u32> = (0..counts.len() as u32).collect();
    ranked.sort_by_cached_key(|&id| (!is_marker(id), Reverse(counts[id as usize])));

    let markers = corpus.markers.len();
    let size = size.unwrap_or_else(|| {
        let mut uncovered = (COVERAGE * counts.iter().sum::<u64>() as f64).ceil() as u64;
        let last = ranked.iter().position(|&id| {
            uncovered = uncovered.saturating_sub(counts[id as usize]);
            uncovered == 0
        });
        last.map_or(0, |last| last + 1).min(MAX_DEFAULT_SIZE).max(markers + 1).next_multiple_of(GRAIN)
    });
    if size <= markers {
        return Err(Error::Refused(format!(
            "--draft-vocabulary must be above {markers}, to hold the model's markers"
        )));
    }
    ranked.truncate(size);
    ranked.sort_unstable();
    Ok(ranked)
}
