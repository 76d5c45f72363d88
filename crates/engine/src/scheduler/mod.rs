//! Continuous batching. Each step is one forward pass over the next token of every sequence that is
//! generating, and a bounded chunk of the prompts that are still being read.

mod completion;
mod prefixes;
mod sequence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use rayon::prelude::*;

pub(crate) use self::completion::Completion;
use self::prefixes::Prefixes;
use self::sequence::Job;
pub(crate) use self::sequence::Sequence;
use crate::cache::{KvCache, PAGE_TOKENS, PagePool};
use crate::kernels::Rows;
use crate::model::{Model, Pass, Segment};

/// Well before this many rows a pass is bound by arithmetic, so more would only slow each stream.
const MAX_RUNNING: usize = 64;
/// Prompt tokens in one step, which bounds the pause that a long prompt causes in other streams.
const PREFILL_CHUNK: usize = 96;

struct Running {
    sequence: Sequence,
    cache: KvCache,
}

impl Running {
    fn unread(&self) -> usize {
        self.sequence.tokens.len() - self.cache.len()
    }

    /// Whether this sequence is about to read a page's worth of what `tokens` would have to read too.
    fn will_read_for(&self, tokens: &[u32]) -> bool {
        self.sequence
            .tokens
            .get(..self.cache.len() + PAGE_TOKENS)
            .is_some_and(|start| tokens.starts_with(start))
    }
}

pub(crate) struct Scheduler {
    model: Model,
    pass: Pass,
    prefixes: Prefixes,
    waiting: VecDeque<Sequence>,
    /// In order of admission.
    running: Vec<Running>,
}

impl Scheduler {
    pub(crate) fn new(model: Model, pool: Arc<PagePool>) -> Self {
        let prefixes = Prefixes::new(pool);
        Self { model, pass: Pass::default(), prefixes, waiting: VecDeque::new(), running: Vec::new() }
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
        for over in self.running.extract_if(.., |running| running.sequence.is_over()) {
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
        let (mut index, count) = (0, self.running.len());
        while let Some(Running { sequence, cache }) = self.running.get_mut(index) {
            if self.prefixes.reserve(cache, sequence.tokens.len(), 0) {
                index += 1;
            } else if let Some(youngest) = self.running.pop() {
                self.prefixes.keep(youngest.cache);
                self.waiting.push_front(youngest.sequence);
            }
        }
        self.running.len() == count
    }

    /// Starts waiting sequences in order, for as long as their prompts fit in memory.
    fn admit(&mut self) {
        let mut index = 0;
        while self.running.len() < MAX_RUNNING && index < self.waiting.len().min(MAX_RUNNING) {
            let (tokens, reusable) = (&self.waiting[index].tokens, self.waiting[index].reusable());
            // Agents that start together share a long system prompt, and only the first should read it.
            if self.running.iter().any(|running| running.will_read_for(reusable)) {
                index += 1;
                continue;
            }
            let running = self.running.iter().map(|running| &running.cache);
            let mut cache = self.prefixes.longest(reusable, running);
            // A spare page for each running sequence, or the newcomer would soon be sent back.
            if !self.prefixes.reserve(&mut cache, tokens.len(), self.running.len()) {
                return;
            }
            let Some(mut sequence) = self.waiting.remove(index) else { return };
            sequence.admit(cache.len());
            self.running.push(Running { sequence, cache });
        }
    }

    /// Runs one pass, and samples for each sequence that has then read all of its tokens.
    fn advance(&mut self) {
        let counts = share_rows(&self.running.iter().map(Running::unread).collect::<Vec<_>>());
        let mut segments = Vec::new();
        for (Running { sequence, cache }, count) in self.running.iter_mut().zip(counts) {
            let unread = &sequence.tokens[cache.len()..];
            if count > 0 {
                let (logits, taps) = match &mut sequence.job {
                    Job::Complete(_) => (usize::from(count == unread.len()), None),
                    Job::Read(reading) => (0, Some(&mut reading.taps)),
                };
                segments.push(Segment { cache, tokens: &unread[..count], logits, taps });
            }
        }
        let logits = self.model.forward(&mut segments, &mut self.pass);

        let mut ready = Vec::new();
        for Running { sequence, .. } in self.running.iter_mut().filter(|running| running.unread() == 0) {
            match &mut sequence.job {
                Job::Complete(completion) => ready.push((completion, &mut sequence.tokens)),
                Job::Read(reading) => reading.finish(),
            }
        }
        ready.into_par_iter().enumerate().for_each_init(Rows::default, |own, (row, (completion, tokens))| {
            own.reshape(1, logits.panels());
            own.row_mut(0).zip(logits.row(row)).for_each(|(to, from)| *to = *from);
            completion.advance(&self.model, tokens, own);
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
