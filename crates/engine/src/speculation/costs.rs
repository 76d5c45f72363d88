//! What drafts cost on this machine, learnt from the times of real passes.

use std::time::Duration;

use crate::kernels::TILE_ROWS;

/// How far one pair of passes moves the cost of a row.
const LEARNING_RATE: f32 = 0.05;
/// Other work on the machine can make a pass take any time, so no pair is taken to be further off than this share.
const LARGEST_ERROR: f32 = 0.2;
/// A row is never taken to be free, nor so dear that no draft would be tried again to find out.
const CHEAPEST_ROW: f32 = 0.005;
const DEAREST_ROW: f32 = 0.8;

/// Costs, in passes of one row.
#[derive(Clone, Debug)]
pub(crate) struct Costs {
    /// Of each further row in the first tile, where a pass is mostly bound by memory, and of each row past it.
    rows: [f32; 2],
    /// Of one step of the drafter, for one sequence.
    drafter_step: f32,
    /// The last pass, if the next can be compared with it.
    last: Option<TimedPass>,
}

/// A pass in which every sequence was generating.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimedPass {
    pub(crate) sequences: usize,
    pub(crate) rows: usize,
    pub(crate) time: Duration,
}

/// Those of SmolLM2-135M on two cores with AVX-512.
impl Default for Costs {
    fn default() -> Self {
        Self { rows: [0.05, 0.1], drafter_step: 0.1, last: None }
    }
}

impl Costs {
    pub(super) fn of_pass(&self, rows: usize) -> f32 {
        let [in_tile, past_tile] = further_rows(rows);
        1.0 + self.rows[0] * in_tile + self.rows[1] * past_tile
    }

    /// Of one step of the drafter for this many sequences at once.
    pub(super) fn of_drafter_step(&self, sequences: usize) -> f32 {
        if sequences == 0 { 0.0 } else { self.drafter_step * self.of_pass(sequences) }
    }

    /// Learns from a pass by comparing it with the one before, which had the same contexts and the same load on
    /// the machine. `None` is a pass that read a prompt.
    pub(crate) fn note_pass(&mut self, pass: Option<TimedPass>) {
        let last = std::mem::replace(&mut self.last, pass);
        let Some((last, pass)) = last.zip(pass) else { return };
        if last.sequences != pass.sequences || last.time.is_zero() {
            return;
        }
        // One step of normalised least mean squares, on the logarithm of the two passes' ratio.
        let expected = self.of_pass(pass.rows) / self.of_pass(last.rows);
        let error = (pass.time.div_duration_f32(last.time) / expected).ln();
        let slopes = [0, 1].map(|kind| self.slope(pass.rows, kind) - self.slope(last.rows, kind));
        let norm = 1.0 + slopes.iter().map(|slope| slope * slope).sum::<f32>();
        let step = LEARNING_RATE * error.clamp(-LARGEST_ERROR, LARGEST_ERROR) / norm;
        for (cost, slope) in self.rows.iter_mut().zip(slopes) {
            *cost = (*cost + step * slope).clamp(CHEAPEST_ROW, DEAREST_ROW);
        }
    }

    /// Learns from the `time` that the drafter took for chains of these lengths, before `pass` checked them.
    pub(crate) fn note_drafting(&mut self, chains: &[usize], time: Duration, pass: TimedPass) {
        let Some(&longest) = chains.iter().max().filter(|_| !pass.time.is_zero()) else { return };
        let sequences_by_step = (0..longest).map(|step| chains.iter().filter(|&&chain| chain > step).count());
        let expected: f32 = sequences_by_step.map(|sequences| self.of_drafter_step(sequences)).sum();
        let measured = time.div_duration_f32(pass.time) * self.of_pass(pass.rows);
        let error = (measured / expected - 1.0).min(1.0);
        self.drafter_step = (self.drafter_step * (1.0 + LEARNING_RATE * error)).clamp(CHEAPEST_ROW, 1.0);
    }

    /// How the logarithm of a pass's cost rises with the cost of one kind of row.
    fn slope(&self, rows: usize, kind: usize) -> f32 {
        further_rows(rows)[kind] / self.of_pass(rows)
    }
}

/// The rows after the first, in the first tile and past it.
fn further_rows(rows: usize) -> [f32; 2] {
    [(rows.clamp(1, TILE_ROWS) - 1) as f32, rows.saturating_sub(TILE_ROWS) as f32]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(machine: &Costs, rows: usize, milliseconds: f32) -> TimedPass {
        TimedPass {
            sequences: 1,
            rows,
            time: Duration::from_secs_f32(machine.of_pass(rows) * milliseconds / 1e3),
        }
    }

    #[test]
    fn a_machines_costs_are_learnt_through_stalls_and_a_growing_context() {
        for rows in [[0.01, 0.03], [0.4, 0.6]] {
            let machine = Costs { rows, drafter_step: 0.3, last: None };
            let mut learnt = Costs::default();
            for index in 0..1500 {
                let stall = if index % 23 == 0 { 9.0 } else { 1.0 };
                let one_row = 5.0 + index as f32 / 100.0;
                let pass = timed(&machine, [1, 4, 2, 17, 1, 9, 6][index % 7], one_row * stall);
                learnt.note_pass(Some(pass));
                learnt.note_drafting(&[2], Duration::from_secs_f32(0.6 * one_row / 1e3), pass);
            }
            for rows in [2, 6, 17] {
                assert!((learnt.of_pass(rows) / machine.of_pass(rows) - 1.0).abs() < 0.1, "{learnt:?}");
            }
            assert!((learnt.drafter_step - 0.3).abs() < 0.04, "{learnt:?}");
        }
    }
}
