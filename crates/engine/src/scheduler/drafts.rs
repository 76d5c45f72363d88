//! Puts drafts into a pass, and keeps the drafter's rows up with the model's.

use std::time::{Duration, Instant};

use super::Scheduler;
use super::running::Running;
use crate::Speculation;
use crate::speculation::{Offer, Plan, Source};

/// The drafter makes its rows only when it needs them, or has this many to make. An idle one then costs little.
const MAX_PENDING_ROWS: usize = 64;

/// What the drafter did for a pass.
#[derive(Default)]
pub(super) struct DrafterWork {
    /// The length of each chain.
    pub(super) chains: Vec<usize>,
    pub(super) time: Duration,
}

impl Scheduler {
    /// Gives the running sequences their drafts. Each must have just one unread token.
    pub(super) fn draft(&mut self) -> DrafterWork {
        let wanted = match self.speculation {
            Speculation::Adaptive => self.plan_drafts(),
            Speculation::Fixed | Speculation::Off => self.whole_chains(),
        };
        let mut drafter_counts = Vec::new();
        for (running, (source, count)) in self.running.iter_mut().zip(wanted) {
            // Drafts are never worth sending another sequence back to wait.
            let length = running.sequence.tokens.len() + count;
            let count = if self.prefixes.reserve(&mut running.cache, length, 0) { count } else { 0 };
            running.source = source;
            if let (Source::Suffix, Some(speculator)) = (source, &running.speculator) {
                running.drafts = speculator.suffix_drafts(count);
            }
            drafter_counts.push(if source == Source::Drafter { count } else { 0 });
        }
        self.run_drafter(&drafter_counts)
    }

    /// Has the drafter make all the rows that it lacks. It must before a cache is shared, as its rows are in there.
    pub(super) fn catch_up(&mut self) {
        let Some(drafter) = &self.drafter else { return };
        let streams = self.running.iter_mut().filter_map(Running::stream).collect();
        drafter.catch_up(&self.model, streams, &mut self.pass);
    }

    pub(super) fn drafter_is_far_behind(&self) -> bool {
        self.running.iter().any(|running| running.pending_drafter_rows() >= MAX_PENDING_ROWS)
    }

    fn plan_drafts(&mut self) -> Vec<(Source, usize)> {
        let sequences = self.running.len();
        let mut offers = Vec::new();
        for running in &mut self.running {
            let room = running.room_for_drafts(self.draft_tokens);
            let history = self.histories.of(running.sequence.caller);
            offers.push(match &mut running.speculator {
                Some(speculator) => speculator.offer(history, room, sequences, &self.costs),
                None => Offer::default(),
            });
        }
        offers.iter().map(|offer| offer.source).zip(Plan::best(&offers, &self.costs).counts).collect()
    }

    fn whole_chains(&self) -> Vec<(Source, usize)> {
        let rooms = self.running.iter().map(|running| running.room_for_drafts(self.draft_tokens));
        rooms.map(|room| (Source::Drafter, room.drafter.min(room.any))).collect()
    }

    /// Has the drafter guess this many tokens for each running sequence.
    fn run_drafter(&mut self, counts: &[usize]) -> DrafterWork {
        let chains: Vec<usize> = counts.iter().copied().filter(|&count| count > 0).collect();
        if chains.is_empty() {
            return DrafterWork::default();
        }
        let started = Instant::now();
        self.catch_up();
        if let Some(drafter) = &self.drafter {
            let streams = self.running.iter_mut().zip(counts);
            let streams = streams.filter_map(|(running, &count)| Some((running.stream()?, count)));
            drafter.draft(&self.model, streams.collect(), &mut self.pass);
        }
        DrafterWork { chains, time: started.elapsed() }
    }
}
