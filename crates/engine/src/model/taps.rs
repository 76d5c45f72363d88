//! Copies of the residual stream, taken as a sequence passes through the network.

use std::ops::Range;

use crate::kernels::Rows;

/// Tap `k` is the stream as it enters block `k`. The one after the last block precedes the final norm.
pub(crate) struct Taps {
    numbers: Vec<usize>,
    width: usize,
    /// `[token, tap, width]`
    pub(crate) states: Vec<f32>,
}

impl Taps {
    pub(crate) fn new(numbers: &[usize], width: usize) -> Self {
        Self { numbers: numbers.to_vec(), width, states: Vec::new() }
    }

    /// Forgets the states of all but this many of the latest tokens.
    pub(crate) fn keep_last(&mut self, tokens: usize) {
        self.states.drain(..self.states.len().saturating_sub(tokens * self.stride()));
    }

    /// The numbers that one token takes.
    fn stride(&self) -> usize {
        self.numbers.len() * self.width
    }

    /// Makes room for the tokens of a pass.
    pub(super) fn grow(&mut self, tokens: usize) {
        self.states.resize(self.states.len() + tokens * self.stride(), 0.0);
    }

    /// Keeps the states of this many tokens.
    pub(crate) fn truncate(&mut self, tokens: usize) {
        self.states.truncate(tokens * self.stride());
    }

    /// Takes the last tokens' states from these `rows` of `hidden`, if tap `number` is wanted.
    pub(super) fn record(&mut self, number: usize, hidden: &Rows, rows: Range<usize>) {
        let stride = self.stride();
        let start = self.states.len() - rows.len() * stride;
        for (slot, _) in self.numbers.iter().enumerate().filter(|&(_, &wanted)| wanted == number) {
            for (row, states) in rows.clone().zip(self.states[start..].chunks_mut(stride)) {
                hidden.copy_to(row, &mut states[slot * self.width..][..self.width]);
            }
        }
    }
}
