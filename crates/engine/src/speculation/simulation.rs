//! The engine's drafting, on outputs that are already known.

use std::slice;

use super::suffix::SEPARATOR;
use super::{Costs, History, Plan, Room, Source, Speculator};

/// Replays [`Speculation::Adaptive`](crate::Speculation::Adaptive) for one caller and one stream, without a model.
///
/// It makes the engine's own decisions, at the costs that the engine assumes before it has timed a pass.
#[derive(Default)]
pub struct Simulation {
    history: History,
    costs: Costs,
    drafter_chain: usize,
}

impl Simulation {
    /// With a drafter that guesses at most `draft_tokens` for a pass.
    pub fn with_drafter(draft_tokens: usize) -> Self {
        Self { drafter_chain: draft_tokens, ..Self::default() }
    }

    /// Writes `tokens` from `prompt_length` on, and gives each pass after the first token: how many drafts it checked,
    /// and how many it accepted. `drafter(n)` is how many of the drafter's guesses after `n` tokens are right.
    pub fn request(
        &mut self,
        tokens: &[u32],
        prompt_length: usize,
        drafter: impl Fn(usize) -> usize,
    ) -> Vec<SimulatedPass> {
        let mut known = prompt_length + 1;
        let Some(start) = tokens.get(..known) else { return Vec::new() };
        let mut speculator = Speculator::new(start, &self.history);
        let room = Room { any: usize::MAX, drafter: self.drafter_chain };
        let mut passes = Vec::new();
        while known < tokens.len() {
            let future = &tokens[known..];
            let offer = speculator.offer(&self.history, room, 1, &self.costs);
            let drafted = Plan::best(slice::from_ref(&offer), &self.costs).counts[0];
            let drafts = match offer.source {
                Source::Suffix => speculator.suffix_drafts(drafted),
                Source::Drafter => {
                    let mut drafts: Vec<u32> = future.iter().copied().take(drafter(known)).collect();
                    drafts.resize(drafted, SEPARATOR);
                    drafts
                }
            };
            let accepted = drafts.iter().zip(future).take_while(|(draft, token)| draft == token).count();
            let yielded = &future[..future.len().min(accepted + 1)];
            speculator.advance(yielded, offer.source, &drafts);
            known += yielded.len();
            let drafter_steps = if offer.source == Source::Drafter { drafted } else { 0 };
            let cost = self.costs.of_pass(1 + drafted) + drafter_steps as f32 * self.costs.of_drafter_step(1);
            passes.push(SimulatedPass { drafted, accepted, cost });
        }
        self.history.remember(speculator, prompt_length);
        passes
    }
}

/// One pass of a [`Simulation`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SimulatedPass {
    /// The drafts that it checked.
    pub drafted: usize,
    /// Those that were right.
    pub accepted: usize,
    /// What the engine takes it to cost, in passes without drafts.
    pub cost: f32,
}
