//! How much an answer repeats itself. A model in a loop makes any drafts look good.

use std::collections::HashSet;

/// A token is repeated if it ends this many tokens that the answer has had before.
const WINDOW: usize = 16;
/// This many repeated tokens in a row are a loop.
const LOOP_TOKENS: usize = 256;
/// A larger share of repeated tokens is pointed out.
const NOTABLE_SHARE: f64 = 0.2;

/// Follows an answer as it grows.
#[derive(Default)]
pub(super) struct Repetition {
    seen: HashSet<[u32; WINDOW]>,
    repeated: usize,
    in_a_row: usize,
}

impl Repetition {
    /// Notes the last token of `answer`.
    pub(super) fn note(&mut self, answer: &[u32]) {
        if answer.last_chunk().is_some_and(|window| !self.seen.insert(*window)) {
            self.repeated += 1;
            self.in_a_row += 1;
        } else {
            self.in_a_row = 0;
        }
    }

    pub(super) fn is_looping(&self) -> bool {
        self.in_a_row >= LOOP_TOKENS
    }
}

pub(crate) fn repeated_tokens(answer: &[u32]) -> usize {
    let mut repetition = Repetition::default();
    (1..=answer.len()).for_each(|length| repetition.note(&answer[..length]));
    repetition.repeated
}

pub(crate) fn warning(repeated: usize, tokens: usize) -> Option<String> {
    let share = repeated as f64 / tokens.max(1) as f64;
    (share > NOTABLE_SHARE).then(|| {
        format!(
            "{:.0}% of the tokens repeat text from the same answer. If those are loops, the figures flatter every \
             method.",
            100.0 * share
        )
    })
}
