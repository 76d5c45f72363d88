//! How often recent drafts were right.

use super::suffix::Guess;

/// Suffix guesses are grouped by their confidence, in this many equal bands.
const BANDS: usize = 8;
/// How far one outcome moves an estimate. It follows about the last 32.
const LEARNING_RATE: f32 = 1.0 / 32.0;
/// What a drafter is taken to achieve until it has shown otherwise. Published ones reach 0.6 to 0.8.
pub(super) const GOOD_DRAFTER: f32 = 0.7;
/// That guess counts as only this many outcomes, so that a drafter which never guesses right is soon found out.
const GUESS_WEIGHT: f32 = 4.0;

/// The chance that a draft is accepted, if those before it in its chain were.
#[derive(Clone, Debug)]
pub(super) struct Acceptance {
    /// For each band, how much more often its guesses were right than their confidence said.
    suffix_corrections: [f32; BANDS],
    drafter: f32,
    /// The number of outcomes behind that.
    drafter_weight: f32,
}

impl Default for Acceptance {
    fn default() -> Self {
        Self { suffix_corrections: [0.0; BANDS], drafter: GOOD_DRAFTER, drafter_weight: GUESS_WEIGHT }
    }
}

impl Acceptance {
    pub(super) fn of_suffix(&self, guess: Guess) -> f32 {
        (guess.confidence + self.suffix_corrections[band(guess)]).clamp(0.0, 1.0)
    }

    pub(super) fn of_drafter(&self) -> f32 {
        self.drafter
    }

    pub(super) fn note_suffix(&mut self, guess: Guess, was_right: bool) {
        let error = f32::from(was_right) - self.of_suffix(guess);
        self.suffix_corrections[band(guess)] += LEARNING_RATE * error;
    }

    pub(super) fn note_drafter(&mut self, was_right: bool) {
        self.drafter_weight = (self.drafter_weight + 1.0).min(LEARNING_RATE.recip());
        self.drafter += (f32::from(was_right) - self.drafter) / self.drafter_weight;
    }
}

fn band(guess: Guess) -> usize {
    ((guess.confidence * BANDS as f32) as usize).min(BANDS - 1)
}
