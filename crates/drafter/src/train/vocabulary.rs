//! Chooses the tokens that a fresh drafter can propose.

use std::cmp::Reverse;

use super::piece::Piece;
use crate::{Corpus, Error, error::Result};

/// The head costs in proportion to its size at every draft step, so by default it covers only this share of the
/// generated tokens.
const COVERAGE: f64 = 0.995;
const MAX_DEFAULT_SIZE: usize = 32_000;
/// Matrix kernels, and servers' shards, like round sizes.
const GRAIN: usize = 256;

/// The markers and the commonest generated tokens of `rows`, in rising order.
pub(super) fn choose(corpus: &Corpus, rows: &[Piece], size: Option<usize>) -> Result<Vec<u32>> {
    let mut counts = vec![0u64; corpus.target.vocabulary];
    for Piece { document, positions, .. } in rows {
        for position in positions.clone() {
            counts[document.ids[position] as usize] += u64::from(document.generated[position]);
        }
    }
    // Among tokens that never occur, a low id is the commoner one in a BPE vocabulary.
    let mut ranked: Vec<u32> = (0..counts.len() as u32).collect();
    ranked.sort_by_cached_key(|&id| {
        let is_marker = corpus.markers.binary_search(&id).is_ok();
        (Reverse(is_marker), Reverse(counts[id as usize]))
    });

    let markers = corpus.markers.len();
    let size = size.unwrap_or_else(|| {
        size_that_covers(&ranked, &counts).min(MAX_DEFAULT_SIZE).max(markers + 1).next_multiple_of(GRAIN)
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

/// How many of the `ranked` ids it takes to reach [`COVERAGE`].
fn size_that_covers(ranked: &[u32], counts: &[u64]) -> usize {
    let wanted = (COVERAGE * counts.iter().sum::<u64>() as f64).ceil() as u64;
    let mut covered = 0;
    for (index, &id) in ranked.iter().enumerate() {
        covered += counts[id as usize];
        if covered >= wanted {
            return index + 1;
        }
    }
    ranked.len()
}
