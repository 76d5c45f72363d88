//! Walks an output pass by pass, and counts.

use std::collections::BTreeMap;

use truetoken_engine::SimulatedPass;

use super::request::Request;
use crate::eval::Segment;

/// One pass of the model.
#[derive(Clone, Copy, Default)]
pub(super) struct Pass {
    pub(super) drafted: usize,
    pub(super) accepted: usize,
    /// An estimate, in plain passes.
    pub(super) cost: f64,
}

impl From<SimulatedPass> for Pass {
    fn from(pass: SimulatedPass) -> Self {
        Self { drafted: pass.drafted, accepted: pass.accepted, cost: pass.cost.into() }
    }
}

/// Some passes, and the tokens that they yielded.
#[derive(Clone, Copy, Default)]
pub(super) struct Yield {
    pub(super) passes: usize,
    pub(super) tokens: usize,
}

impl Yield {
    pub(super) fn tokens_per_pass(self) -> f64 {
        self.tokens as f64 / self.passes.max(1) as f64
    }

    fn count(&mut self, tokens: usize) {
        self.passes += 1;
        self.tokens += tokens;
    }
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) all: Yield,
    /// A pass belongs to the segment of its first token.
    pub(super) segments: BTreeMap<Segment, Yield>,
    pub(super) passes_with_drafts: usize,
    pub(super) drafted: usize,
    pub(super) accepted: usize,
    pub(super) cost: f64,
}

impl Tally {
    /// Counts the passes that write the request's output. `pass_after(n)` is the one that follows `n` tokens.
    pub(super) fn walk(&mut self, request: &Request, mut pass_after: impl FnMut(usize) -> Pass) {
        // The first token comes with the prompt.
        let mut known = request.prompt_length + 1;
        while known < request.ids.len() {
            let pass = pass_after(known);
            if known < request.counted_until {
                let tokens = (pass.accepted + 1).min(request.counted_until - known);
                self.count(pass, tokens, request.segment_at(known));
            }
            known += pass.accepted + 1;
        }
    }

    fn count(&mut self, pass: Pass, tokens: usize, segment: Option<Segment>) {
        self.all.count(tokens);
        if let Some(segment) = segment {
            self.segments.entry(segment).or_default().count(tokens);
        }
        self.passes_with_drafts += usize::from(pass.drafted > 0);
        self.drafted += pass.drafted;
        self.accepted += pass.accepted.min(tokens);
        self.cost += pass.cost;
    }
}
