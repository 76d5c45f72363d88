//! What each caller's earlier requests have left for its later ones to draft from.

use std::collections::VecDeque;

use super::Speculator;
use super::acceptance::Acceptance;
use super::suffix::{SEPARATOR, SuffixIndex};

/// Past this, a caller's older half is forgotten.
const MAX_TOKENS_PER_CALLER: usize = 1 << 17;
/// Past either of these, the caller whose last request ended longest ago is forgotten.
const MAX_TOKENS: usize = 1 << 20;
const MAX_CALLERS: usize = 1024;
/// The prompt's tokens that are kept before an output, so that its start can be found.
const LEAD_IN: usize = 8;

/// One caller's outputs, and how well drafts did on them.
#[derive(Default)]
pub(crate) struct History {
    pub(super) outputs: SuffixIndex,
    pub(super) acceptance: Acceptance,
}

impl History {
    /// Keeps what a request that has ended wrote after its first `prompt_length` tokens, and what it learnt.
    pub(super) fn remember(&mut self, request: Speculator, prompt_length: usize) {
        let output = &request.text.tokens()[prompt_length.saturating_sub(LEAD_IN)..];
        let output = last(output, MAX_TOKENS_PER_CALLER / 2 - 1);
        if self.outputs.tokens().len() + output.len() >= MAX_TOKENS_PER_CALLER {
            let old = std::mem::take(&mut self.outputs);
            self.outputs.extend(last(old.tokens(), MAX_TOKENS_PER_CALLER / 2));
        }
        self.outputs.extend(output);
        self.outputs.extend(&[SEPARATOR]);
        self.acceptance = request.acceptance;
    }
}

/// Every caller's [`History`]. Drafts show in a reply's timing, so no caller drafts from another's.
#[derive(Default)]
pub(crate) struct Histories {
    /// The least recent first.
    callers: VecDeque<(u64, History)>,
    empty: History,
}

impl Histories {
    pub(crate) fn of(&self, caller: u64) -> &History {
        self.place_of(caller).map_or(&self.empty, |place| &self.callers[place].1)
    }

    /// See [`History::remember`].
    pub(crate) fn remember(&mut self, caller: u64, request: Speculator, prompt_length: usize) {
        let known = self.place_of(caller).and_then(|place| self.callers.remove(place));
        let (_, mut history) = known.unwrap_or_default();
        history.remember(request, prompt_length);
        self.callers.push_back((caller, history));
        while self.callers.len() > MAX_CALLERS || self.tokens() > MAX_TOKENS {
            self.callers.pop_front();
        }
    }

    fn place_of(&self, caller: u64) -> Option<usize> {
        self.callers.iter().rposition(|(known, _)| *known == caller)
    }

    fn tokens(&self) -> usize {
        self.callers.iter().map(|(_, history)| history.outputs.tokens().len()).sum()
    }
}

pub(super) fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(histories: &mut Histories, caller: u64, output: &[u32]) {
        let request = Speculator::new(output, histories.of(caller));
        histories.remember(caller, request, 0);
    }

    #[test]
    fn the_newest_text_stays_within_every_limit() {
        let mut histories = Histories::default();
        for token in 0..5 {
            write(&mut histories, 0, &vec![token; 50_000]);
            let kept = histories.of(0).outputs.tokens();
            assert!(kept.len() <= MAX_TOKENS_PER_CALLER && kept.ends_with(&[token, SEPARATOR]));
        }
        for caller in 1..=20 {
            write(&mut histories, caller, &vec![7; 70_000]);
        }
        assert!(histories.tokens() <= MAX_TOKENS);
        assert!(histories.of(0).outputs.tokens().is_empty());
        for caller in 21..2000 {
            write(&mut histories, caller, &[7]);
        }
        assert_eq!(histories.callers.len(), MAX_CALLERS);
        assert_eq!(histories.of(1999).outputs.tokens(), [7, SEPARATOR]);
    }
}
