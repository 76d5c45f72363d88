//! Continuous batching. Each step is one forward pass over the next token of every sequence that is
//! generating, with any drafts that follow it, and a bounded chunk of the prompts that are still being read.

mod completion;
mod drafts;
mod prefixes;
mod running;
mod sequence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;

use rayon::prelude::*;

pub(crate) use self::completion::Completion;
use self::prefixes::Prefixes;
use self::running::Running;
pub(crate) use self::sequence::Sequence;
use crate::cache::PagePool;
use crate::kernels::Rows;
use crate::model::{Drafter, Model, Pass};
use crate::speculation::{Costs, Histories, Speculator, TimedPass};
use crate::{Options, Speculation};

/// Well before this many rows a pass is bound by arithmetic, so more would only slow each stream.
const MAX_RUNNING: usize = 64;
/// Prompt tokens in one step, which bounds the pause that a long prompt causes in other streams.
const PREFILL_CHUNK: usize = 96;

pub(crate) struct Scheduler {
    model: Model,
    drafter: Option<Drafter>,
    speculation: Speculation,
    /// The drafter's longest chain.
    draft_tokens: usize,
    costs: Costs,
    histories: Histories,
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
        options: &Options,
        pool: Arc<PagePool>,
    ) -> Self {
        let prefixes = Prefixes::new(pool, usize::from(drafter.is_some()));
        Self {
            model,
            drafter,
            speculation: options.speculation,
            draft_tokens: options.draft_tokens,
            costs: Costs::default(),
            histories: Histories::default(),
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
        let is_any_over = self.running.iter().any(|running| running.sequence.is_over());
        if is_any_over || !self.waiting.is_empty() || self.drafter_is_far_behind() {
            self.catch_up();
        }
        let over: Vec<_> = self.running.extract_if(.., |running| running.sequence.is_over()).collect();
        over.into_iter().for_each(|running| self.retire(running));
        if self.grow_caches() {
            self.admit();
        }
        if !self.running.is_empty() {
            self.advance();
        }
    }

    /// Keeps what the caller's next requests can use of a sequence that has ended.
    fn retire(&mut self, Running { sequence, cache, speculator, .. }: Running) {
        if sequence.shares_cache() {
            self.prefixes.keep(sequence.caller, cache);
        }
        if let Some(speculator) = speculator.filter(|_| sequence.tokens.len() > sequence.prompt_length) {
            self.histories.remember(sequence.caller, speculator, sequence.prompt_length);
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
                continue;
            }
            self.catch_up();
            if let Some(youngest) = self.running.pop() {
                if youngest.sequence.shares_cache() {
                    self.prefixes.keep(youngest.sequence.caller, youngest.cache);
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
            let caller = self.waiting[index].caller;
            let sharing = self.running.iter().filter(|running| running.shares_cache_with(caller));
            // Agents that start together share a long system prompt, and only the first should read it.
            if sharing.clone().any(|running| running.will_read_for(reusable)) {
                index += 1;
                continue;
            }
            let mut cache = self.prefixes.longest(caller, reusable, sharing.map(|running| &running.cache));
            // A turn takes over the cache of the one that it continues, which spares copying the last page.
            if self.waiting[index].shares_cache() {
                self.prefixes.forget_starts_of(caller, tokens);
            }
            // A spare page for each running sequence, or the newcomer would soon be sent back.
            if !self.prefixes.reserve(&mut cache, tokens.len(), self.running.len()) {
                return;
            }
            let Some(mut sequence) = self.waiting.remove(index) else { return };
            sequence.admit(cache.len());
            let drafter = self.drafter.as_ref().filter(|_| sequence.shares_cache());
            let drafting = drafter.map(|drafter| drafter.start(&self.model, cache.len()));
            let is_adaptive = self.speculation == Speculation::Adaptive && sequence.generates();
            let speculator =
                is_adaptive.then(|| Speculator::new(&sequence.tokens, self.histories.of(caller)));
            self.running.push(Running::new(sequence, cache, drafting, speculator));
        }
    }

    /// Runs one pass, and samples for each sequence that has then read all of its tokens.
    fn advance(&mut self) {
        let sequences = self.running.len();
        let unread: Vec<usize> = self.running.iter().map(Running::unread).collect();
        let counts = share_rows(&unread);
        // A pass that reads a prompt is bound by arithmetic. A draft then costs as much as a token, and may be wrong.
        let drafter_work = unread.iter().all(|&count| count == 1).then(|| self.draft());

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
        let rows = segments.iter().map(|segment| segment.tokens.len()).sum();
        let started = Instant::now();
        let logits = self.model.forward(segments, &mut self.pass);
        let timed = TimedPass { sequences, rows, time: started.elapsed() };
        self.costs.note_pass(drafter_work.is_some().then_some(timed));
        if let Some(work) = drafter_work {
            self.costs.note_drafting(&work.chains, work.time, timed);
        }

        let with_logits = self.running.par_iter_mut().zip(first_logits);
        with_logits.for_each_init(Rows::default, |buffer, (running, first)| {
            running.conclude(&self.model, buffer, |row, buffer| {
                buffer.reshape(1, logits.panels());
                buffer.set_row(0, logits.row(first + row));
            });
        });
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
