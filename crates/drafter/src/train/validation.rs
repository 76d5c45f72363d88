//! How well a drafter guesses rows that it was not trained on.

use serde::{Deserialize, Serialize};

use crate::model::{Batch, Outcome};

/// A drafter's results on the held-out rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    /// The loss that training lowers.
    pub loss: f64,
    /// For each draft step, the share of its guesses that are the token which the model wrote, given the right
    /// tokens before it.
    pub accuracy: Vec<f64>,
    /// The tokens that each pass of the target would yield if it wrote these rows again, with a chain of as many
    /// drafts as there are steps.
    pub acceptance_length: f64,
}

#[derive(Default)]
pub(super) struct Tally {
    loss: f64,
    rows: usize,
    steps: Vec<Guesses>,
    passes: usize,
    accepted: usize,
}

/// Those of one draft step.
#[derive(Clone, Copy, Default)]
struct Guesses {
    right: usize,
    all: usize,
}

impl Tally {
    pub(super) fn add(&mut self, batch: &Batch, outcome: &Outcome) {
        let rows = batch.reach.len();
        self.loss += outcome.loss * rows as f64;
        self.rows += rows;

        self.steps.resize(outcome.guesses.len(), Guesses::default());
        for row in 0..rows {
            for (guesses, is_right) in self.steps.iter_mut().zip(verdicts(batch, outcome, row)) {
                guesses.right += usize::from(is_right);
                guesses.all += 1;
            }
        }
        // A server drafts again just after each miss, where guessing is harder than on average, so walk as it does.
        let mut row = 0;
        while row < rows {
            let accepted = verdicts(batch, outcome, row).take_while(|&is_right| is_right).count();
            self.passes += 1;
            self.accepted += accepted;
            row += (accepted + 1).min(batch.reach[row] as usize);
        }
    }

    pub(super) fn finish(self) -> Validation {
        Validation {
            loss: self.loss / self.rows as f64,
            accuracy: self.steps.iter().map(|guesses| share(guesses.right, guesses.all)).collect(),
            acceptance_length: 1.0 + share(self.accepted, self.passes),
        }
    }
}

/// Whether each step's guess from `row` was right, as far as the row reaches.
fn verdicts(batch: &Batch, outcome: &Outcome, row: usize) -> impl Iterator<Item = bool> {
    let steps = outcome.guesses.len().min(batch.reach[row] as usize);
    (0..steps).map(move |step| outcome.guesses[step][row] == batch.labels[row + step])
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}
