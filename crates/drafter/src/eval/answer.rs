//! What a model answered, and what its drafter had to do with it.

use std::time::Duration;

use super::Question;

/// All that was measured on one source.
pub(super) struct Trial<'a> {
    pub(super) source: &'a str,
    pub(super) answers: Vec<Answer<'a>>,
    pub(super) tally: Tally,
    pub(super) races: Vec<TimedPair>,
}

pub(super) struct Answer<'a> {
    pub(super) question: &'a Question,
    pub(super) ids: Vec<u32>,
    /// One for each id. Empty if a server answered, as servers report only counts.
    pub(super) origins: Vec<Origin>,
}

/// Who came up with a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The drafter, and the model agreed.
    Accepted,
    /// The model, in place of this draft.
    Corrected(u32),
    /// The model, where there was no draft to check.
    Undrafted,
}

/// The passes that checked drafts, and what they accepted.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    pub(super) passes: u64,
    pub(super) accepted: u64,
    /// How many passes accepted their first draft, their second, and so on. Empty if a server does not say.
    pub(super) by_position: Vec<u64>,
}

impl Tally {
    pub(super) fn for_chains_of(drafts: usize) -> Self {
        Self { by_position: vec![0; drafts], ..Self::default() }
    }

    /// Counts `passes` that accepted this many drafts each.
    pub(super) fn count(&mut self, passes: u64, accepted: usize) {
        let by_position = vec![passes; accepted];
        self.add(&Self { passes, accepted: passes.saturating_mul(accepted as u64), by_position });
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.passes = self.passes.saturating_add(other.passes);
        self.accepted = self.accepted.saturating_add(other.accepted);
        self.by_position.resize(self.by_position.len().max(other.by_position.len()), 0);
        for (sum, more) in self.by_position.iter_mut().zip(&other.by_position) {
            *sum = sum.saturating_add(*more);
        }
    }

    /// The tokens that a pass yields: its accepted drafts, and one of its own.
    pub(super) fn acceptance_length(&self) -> f64 {
        1.0 + self.accepted as f64 / self.passes.max(1) as f64
    }
}

/// One question, answered with the drafter and without.
pub(super) struct TimedPair {
    pub(super) drafted: Timing,
    pub(super) plain: Timing,
    pub(super) is_identical: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Timing {
    /// Until the first token.
    pub(super) prompt: Duration,
    /// From the first token to the last.
    pub(super) decoding: Duration,
    /// The tokens after the first.
    pub(super) tokens: usize,
}

impl Timing {
    pub(super) fn add(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.decoding += other.decoding;
        self.tokens += other.tokens;
    }

    pub(super) fn total(self) -> Duration {
        self.prompt + self.decoding
    }

    pub(super) fn tokens_per_second(self) -> f64 {
        self.tokens as f64 / self.decoding.as_secs_f64()
    }
}
