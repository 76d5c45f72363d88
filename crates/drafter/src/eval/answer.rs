//! What a model answered, and what its drafter had to do with it.

use std::time::Duration;

use truetoken_turn::DraftCounts;

use super::dialogue::Question;

/// All that was measured on one source.
#[derive(Default)]
pub(super) struct Trial<'a> {
    pub(super) source: &'a str,
    pub(super) answers: Vec<Answer>,
    pub(super) tally: DraftCounts,
    pub(super) races: Vec<TimedPair>,
    pub(super) left_out: LeftOut,
}

impl<'a> Trial<'a> {
    pub(super) fn new(source: &'a str) -> Self {
        Self { source, ..Self::default() }
    }

    /// Takes in the answers and counts of one conversation.
    pub(super) fn merge(&mut self, other: Self) {
        self.answers.extend(other.answers);
        self.tally.add(&other.tally);
        self.left_out.too_long += other.left_out.too_long;
        self.left_out.off_script += other.left_out.off_script;
    }
}

/// The turns that were not answered.
#[derive(Clone, Copy, Default)]
pub(super) struct LeftOut {
    pub(super) too_long: usize,
    /// Those of a script that could not go on from the turn before.
    pub(super) off_script: usize,
}

pub(super) struct Answer {
    pub(super) question: Question,
    pub(super) ids: Vec<u32>,
    /// One for each id. Empty if a server answered, as servers report only counts.
    pub(super) origins: Vec<Origin>,
}

/// Who came up with a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// A draft, and the model agreed.
    Accepted,
    /// The model, in place of this draft.
    Corrected(u32),
    /// The model, where there was no draft to check.
    Undrafted,
}

/// One question, answered with drafts and without.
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
    /// The tokens after the first pass, and the passes that yielded them.
    pub(super) tokens: usize,
    pub(super) passes: usize,
}

impl Timing {
    /// Notes a pass that yielded this many tokens, `elapsed` after the request was made.
    pub(super) fn note(&mut self, tokens: usize, elapsed: Duration) {
        if self.prompt.is_zero() {
            self.prompt = elapsed;
        } else {
            self.decoding = elapsed - self.prompt;
            self.tokens += tokens;
            self.passes += 1;
        }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.decoding += other.decoding;
        self.tokens += other.tokens;
        self.passes += other.passes;
    }

    pub(super) fn total(self) -> Duration {
        self.prompt + self.decoding
    }

    pub(super) fn tokens_per_second(self) -> f64 {
        self.tokens as f64 / self.decoding.as_secs_f64()
    }
}
