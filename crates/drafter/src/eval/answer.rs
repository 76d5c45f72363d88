//! What a model answered, and what its drafter had to do with it.

use std::time::Duration;

use truetoken_turn::DraftCounts;

use super::Question;

/// All that was measured on one source.
pub(super) struct Trial<'a> {
    pub(super) source: &'a str,
    pub(super) answers: Vec<Answer<'a>>,
    pub(super) tally: DraftCounts,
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
