//! Continuous batching. Each step is one forward pass over the next token of every sequence that is
//! generating, with any drafts that follow it, and a bounded chunk of the prompts that are still being read.

mod completion;
mod prefixes;
mod running;
mod sequence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use rayon::prelude::*;

pub(crate) use self::completion::Completion;
use self::prefixes::Prefixes;
use self::running::Running;
pub(crate) use self::sequence::Sequence;
use crate::cache::PagePool;
use crate::kernels::{Rows, TILE_ROWS};
use crate::model::{Drafter, Model, Pass};

/// Well before this many rows a pass is bound by arithmetic, so more would only slow each stream.
const MAX_RUNNING: usize = 64;
/// Prompt tokens in one step, which bounds the pause that a long prompt causes in other streams.
const PREFILL_CHUNK: usize = 96;
/// Beyond one tile of rows a pass is bound by arithmetic. A draft then costs as much as a token, and may be wrong.
const MAX_ROWS_WITH_DRAFTS: usize = TILE_ROWS;

pub(crate) struct Scheduler {
    model: Model,
    drafter: Option<Drafter>,
    /// The longest chain of drafts.
    draft_tokens: usize,
    pass: Pass,
    prefixes: Prefixes,
    waiting: VecDeque<Sequence>,
    /// In order of admission.
    running: Vec<Running>,
}

impl Scheduler {
    pub(crate) fn new(
        model: Model,
        drafter: Option<Drafter>,
        draft_tokens: usize,
        pool: Arc<PagePool>,
    ) -> Self {
        let prefixes = Prefixes::new(pool, usize::from(drafter.is_some()));
        Self {
            model,
            drafter,
            draft_tokens,
            pass: Pass::default(),
            prefixes,
            waiting: VecDeque::new(),
            running: Vec::new(),
        }
    }

    /// Serves what arrives until the sender is dropped, and sleeps when there is nothing to do.
    pub(crate) fn run(mut self, arrivals: Receiver<Sequence>) {
        loop {
            let idle = self.running.is_empty() && self.waiting.is_empty();
            let arrival =
                if idle { arrivals.recv().map_err(TryRecvError::from) } else { arrivals.try_recv() };
            match arrival {
                Ok(sequence) => self.waiting.push_back(sequence),
                Err(TryRecvError::Empty) => self.step(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn step(&mut self) {
        self.waiting.retain(|sequence| !sequence.is_over());
        let over = self.running.extract_if(.., |running| running.sequence.is_over());
        for over in over.filter(|over| over.sequence.shares_cache()) {
            self.prefixes.keep(over.cache);
        }
        if self.grow_caches() {
            self.admit();
        }
        if !self.running.is_empty() {
            self.advance();
        }
    }

    /// Makes room for every running sequence's unread tokens. When memory runs out the youngest go back to
    /// wait, which costs time but changes none of their tokens. Returns whether all could stay.
    fn grow_caches(&mut self) -> bool {
        let mut index = 0;
        let count = self.running.len();
        while let Some(Running { sequence, cache, .. }) = self.running.get_mut(index) {
            if self.prefixes.reserve(cache, sequence.tokens.len(), 0) {
                index += 1;
            } else if let Some(youngest) = self.running.pop() {
                if youngest.sequence.shares_cache() {
                    self.prefixes.keep(youngest.cache);
                }
                self.waiting.push_front(youngest.sequence);
            }
        }
        self.running.len() == count
    }

    /// Starts waiting sequences in order, for as long as their prompts fit in memory.
    fn admit(&mut self) {
        let mut index = 0;
        while self.running.len() < MAX_RUNNING && index < self.waiting.len().min(MAX_RUNNING) {
            let tokens = &self.waiting[index].tokens;
            let reusable = self.waiting[index].reusable();
            // Agents that start together share a long system prompt, and only the first should read it.
            if self.running.iter().any(|running| running.will_read_for(reusable)) {
                index += 1;
                continue;
            }
            let running = self
                .running
                .iter()
                .filter(|running| running.sequence.shares_cache())
                .map(|running| &running.cache);
            let mut cache = self.prefixes.longest(reusable, running);
            // A turn takes over the cache of the one that it continues, which spares copying the last page.
            if self.waiting[index].shares_cache() {
                self.prefixes.forget_starts_of(tokens);
            }
            // A spare page for each running sequence, or the newcomer would soon be sent back.
            if !self.prefixes.reserve(&mut cache, tokens.len(), self.running.len()) {
                return;
            }
            let Some(mut sequence) = self.waiting.remove(index) else { return };
            sequence.admit(cache.len());
            let drafter = self.drafter.as_ref().filter(|_| sequence.shares_cache());
            let drafting = drafter.map(|drafter| drafter.start(&self.model, cache.len()));
            self.running.push(Running { sequence, cache, drafting });
        }
    }

    /// Runs one pass, and samples for each sequence that has then read all of its tokens.
    fn advance(&mut self) {
        let counts = share_rows(&self.running.iter().map(Running::unread).collect::<Vec<_>>());
        self.draft(counts.iter().sum());

        let mut segments = Vec::new();
        let mut first_logits = Vec::new();
        let mut next = 0;
        for (running, count) in self.running.iter_mut().zip(counts) {
            first_logits.push(next);
            if count > 0 {
                let segment = running.segment(count);
                next += segment.logits;
                segments.push(segment);
            }
        }
        let logits = self.model.forward(segments, &mut self.pass);

        let with_logits = self.running.par_iter_mut().zip(first_logits);
        with_logits.for_each_init(Rows::default, |buffer, (running, first)| {
            running.conclude(&self.model, buffer, |row, buffer| {
                buffer.reshape(1, logits.panels());
                buffer.set_row(0, logits.row(first + row));
            });
        });
        if let Some(drafter) = &self.drafter {
            let streams = self.running.iter_mut().filter_map(Running::stream).collect();
            drafter.catch_up(&self.model, streams, &mut self.pass);
        }
    }

    /// Adds as many drafts to a pass of this many `rows` as it can check almost for free, shared evenly.
    fn draft(&mut self, rows: usize) {
        let Some(drafter) = &self.drafter else { return };
        let mut spare = MAX_ROWS_WITH_DRAFTS.max(1 + self.draft_tokens).saturating_sub(rows);
        let able: Vec<_> = self.running.iter_mut().filter(|running| running.room_for_drafts() > 0).collect();
        let mut streams = Vec::new();
        for (left, running) in (1..=able.len()).rev().zip(able) {
            let count = spare.div_ceil(left).min(self.draft_tokens).min(running.room_for_drafts());
            // Drafts are never worth sending another sequence back to wait.
            if count > 0
                && self.prefixes.reserve(&mut running.cache, running.sequence.tokens.len() + count, 0)
            {
                spare -= count;
                streams.extend(running.stream().map(|stream| (stream, count)));
            }
        }
        drafter.draft(&self.model, streams, &mut self.pass);
    }
}

/// How many of its `unread` tokens each running sequence reads in this step.
///
/// Those that are generating read their one. Half of the chunk goes to the oldest prompt, so that none
/// starves, and the rest to the shortest, so that a quick question does not wait behind a long file.
fn share_rows(unread: &[usize]) -> Vec<usize> {
    let mut counts: Vec<usize> = unread.iter().map(|&unread| usize::from(unread == 1)).collect();
    let mut prompts: Vec<usize> = (0..unread.len()).filter(|&index| unread[index] > 1).collect();
    let Some(&oldest) = prompts.first() else { return counts };
    counts[oldest] = unread[oldest].min(PREFILL_CHUNK / 2);
    let mut left = PREFILL_CHUNK - counts[oldest];
    prompts.sort_by_key(|&index| unread[index]);
    for index in prompts {
        let more = left.min(unread[index] - counts[index]);
        counts[index] += more;
        left -= more;
    }
    counts
}
