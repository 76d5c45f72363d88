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
    /// For each step, its right guesses and all its guesses.
    steps: Vec<[usize; 2]>,
    passes: usize,
    accepted: usize,
}

impl Tally {
    pub(super) fn add(&mut self, batch: &Batch, outcome: &Outcome) {
        let (rows, steps) = (batch.reach.len(), outcome.guesses.len());
        self.loss += outcome.loss * rows as f64;
        self.rows += rows;
        let reach = |row: usize| steps.min(batch.reach[row] as usize);
        let is_right = |row: usize, step: usize| outcome.guesses[step][row] == batch.labels[row + step];

        self.steps.resize(steps, [0, 0]);
        for row in 0..rows {
            for (step, [right, all]) in self.steps.iter_mut().enumerate().take(reach(row)) {
                *right += usize::from(is_right(row, step));
                *all += 1;
            }
        }
        // A server drafts again just after each miss, where guessing is harder than on average, so walk as it does.
        let mut row = 0;
        while row < rows {
            let accepted = (0..reach(row)).take_while(|&step| is_right(row, step)).count();
            self.passes += 1;
            self.accepted += accepted;
            row += (accepted + 1).min(batch.reach[row] as usize);
        }
    }

    pub(super) fn finish(self) -> Validation {
        let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        Validation {
            loss: self.loss / self.rows as f64,
            accuracy: self.steps.iter().map(|&[right, all]| share(right, all)).collect(),
            acceptance_length: 1.0 + share(self.accepted, self.passes),
        }
    }
}
