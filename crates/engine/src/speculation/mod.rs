//! Which drafts a pass checks. These are pure decisions: the scheduler runs the networks, and times them.
//!
//! Before a pass each sequence [offers](Speculator::offer) a chain from its better source, with the chance of each
//! draft. A [`Plan`] takes as much of the offers as repays its [`Costs`].

mod acceptance;
mod costs;
mod history;
mod plan;
mod simulation;
mod suffix;

use std::iter::successors;
use std::slice;

use self::acceptance::{Acceptance, GOOD_DRAFTER};
pub(crate) use self::costs::{Costs, TimedPass};
pub(crate) use self::history::{Histories, History};
pub(crate) use self::plan::{Offer, Plan, Source};
pub use self::simulation::{SimulatedPass, Simulation};
use self::suffix::{Guess, LONGEST_MATCH, SuffixIndex};
use crate::Options;

/// A drafter that has stopped paying is tried again after this many passes, in case the text has changed.
const PASSES_BETWEEN_TRIALS: usize = 32;

/// How the engine drafts. None of these changes a token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// From the request's text and its caller's earlier outputs, or from the drafter if there is one and it promises
    /// more; and only as far as recent acceptance repays the cost.
    #[default]
    Adaptive,
    /// A whole chain from the drafter for every pass, whatever it costs, as vLLM and SGLang do. It is for measuring
    /// a drafter.
    Fixed,
    /// Not at all.
    Off,
}

/// The most drafts that a sequence can use in a pass.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub(crate) any: usize,
    /// Zero without a drafter.
    pub(crate) drafter: usize,
}

/// One sequence's side of speculation.
pub(crate) struct Speculator {
    /// Its prompt, and its output so far.
    text: SuffixIndex,
    acceptance: Acceptance,
    /// The suffix chain for the coming pass, whether or not that checks it.
    guesses: Vec<Guess>,
    passes_until_trial: usize,
}

impl Speculator {
    pub(crate) fn new(tokens: &[u32], history: &History) -> Self {
        let mut text = SuffixIndex::default();
        text.extend(tokens);
        Self { text, acceptance: history.acceptance.clone(), guesses: Vec::new(), passes_until_trial: 0 }
    }

    /// The better of its two chains, for a pass of this many `sequences`.
    pub(crate) fn offer(&mut self, history: &History, room: Room, sequences: usize, costs: &Costs) -> Offer {
        let least_chance = plan::least_useful_chance(sequences, costs);
        let suffix = self.suffix_offer(history, room.any.min(Options::MAX_DRAFT_TOKENS), least_chance);
        let drafter = self.drafter_offer(room.drafter.min(room.any));
        if speed_alone(&drafter, costs) > speed_alone(&suffix, costs) { drafter } else { suffix }
    }

    /// The first drafts of the suffix chain that was last offered.
    pub(crate) fn suffix_drafts(&self, count: usize) -> Vec<u32> {
        self.guesses[..count].iter().map(|guess| guess.token).collect()
    }

    /// Learns from the `tokens` that a pass yielded, after checking the `drafts` from this `source`.
    pub(crate) fn advance(&mut self, tokens: &[u32], source: Source, drafts: &[u32]) {
        // The model's own token shows whether a guess was right, so suffixes are judged even while none is drafted.
        for (guess, &token) in self.guesses.drain(..).zip(tokens) {
            self.acceptance.note_suffix(guess, guess.token == token);
            if guess.token != token {
                break;
            }
        }
        self.passes_until_trial = self.passes_until_trial.saturating_sub(1);
        if source == Source::Drafter {
            for (draft, token) in drafts.iter().zip(tokens) {
                self.acceptance.note_drafter(draft == token);
            }
            if drafts.first().is_some_and(|draft| Some(draft) != tokens.first()) {
                self.passes_until_trial = PASSES_BETWEEN_TRIALS;
            }
        }
        self.text.extend(tokens);
    }

    fn suffix_offer(&mut self, history: &History, room: usize, least_chance: f32) -> Offer {
        let mut context = history::last(self.text.tokens(), LONGEST_MATCH).to_vec();
        let mut chances = Vec::new();
        let mut chance = 1.0;
        self.guesses.clear();
        while chances.len() < room && chance > least_chance {
            let Some(guess) = suffix::guess(&context, &self.text, &history.outputs) else { break };
            chance *= self.acceptance.of_suffix(guess);
            chances.push(chance);
            context.push(guess.token);
            self.guesses.push(guess);
        }
        Offer { source: Source::Suffix, chances }
    }

    fn drafter_offer(&self, room: usize) -> Offer {
        let acceptance = self.acceptance.of_drafter();
        // A trial takes the first draft for a good one, and goes on until one is rejected.
        let first = if self.passes_until_trial == 0 { acceptance.max(GOOD_DRAFTER) } else { acceptance };
        let chances = successors(Some(first), |chance| Some(chance * acceptance));
        Offer { source: Source::Drafter, chances: chances.take(room).collect() }
    }
}

fn speed_alone(offer: &Offer, costs: &Costs) -> f32 {
    Plan::best(slice::from_ref(offer), costs).speed
}
