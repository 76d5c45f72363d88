//! Notices a provider that keeps losing a thinking model's reasoning.

use std::collections::HashMap;

/// A provider is given up once it has lost the reasoning of this many turns,
const MIN_LOSSES: usize = 5;
/// and of at least one turn in this many.
const TURNS_PER_LOSS: usize = 4;

/// Counts turns by the provider that a reply names, if it names one.
#[derive(Default)]
pub(super) struct ReasoningLosses(HashMap<Option<String>, Counts>);

#[derive(Default)]
struct Counts {
    kept: usize,
    lost: usize,
}

impl ReasoningLosses {
    pub(super) fn count_kept(&mut self, provider: &Option<String>) {
        self.0.entry(provider.clone()).or_default().kept += 1;
    }

    /// Returns whether the provider should be given up. Call it once a turn, or one odd prompt could exclude it.
    pub(super) fn count_lost(&mut self, provider: &Option<String>) -> bool {
        let counts = self.0.entry(provider.clone()).or_default();
        counts.lost += 1;
        let turns = counts.lost + counts.kept;
        counts.lost >= MIN_LOSSES && counts.lost * TURNS_PER_LOSS >= turns
    }
}
