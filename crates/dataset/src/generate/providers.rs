//! Notices a provider that keeps losing a thinking model's reasoning.

use std::collections::HashMap;

/// A provider is given up once it has lost the reasoning of this many turns, and of one turn in `TOLERATED`.
const LOSSES: usize = 5;
const TOLERATED: usize = 4;

/// Counts turns by the provider that a reply names, if it names one.
#[derive(Default)]
pub(super) struct Providers(HashMap<Option<String>, Standing>);

#[derive(Default)]
struct Standing {
    kept: usize,
    lost: usize,
}

impl Providers {
    pub(super) fn kept_reasoning(&mut self, provider: &Option<String>) {
        self.0.entry(provider.clone()).or_default().kept += 1;
    }

    /// Returns whether the provider should be given up. Call it once a turn, or one odd prompt could condemn it.
    pub(super) fn lost_reasoning(&mut self, provider: &Option<String>) -> bool {
        let standing = self.0.entry(provider.clone()).or_default();
        standing.lost += 1;
        standing.lost >= LOSSES && standing.lost * TOLERATED >= standing.lost + standing.kept
    }
}
