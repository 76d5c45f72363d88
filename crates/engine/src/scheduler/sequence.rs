//! One request, from its arrival to its end.

use std::mem;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::completion::Completion;
use crate::model::Taps;

pub(crate) struct Sequence {
    /// The prompt, then the output so far.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_length: usize,
    /// See [`Request::caller`](crate::Request::caller).
    pub(super) caller: u64,
    pub(super) job: Job,
}

pub(super) enum Job {
    Complete(Box<Completion>),
    HiddenStates(StatesRequest),
}

/// A request for the hidden states of its tokens.
pub(super) struct StatesRequest {
    pub(super) taps: Taps,
    /// The states of the tokens before this position are not wanted, so those may come from a cache.
    start: usize,
    shares_cache: bool,
    /// With the sequence's place in the queue. Both are given up when it finishes.
    reply: Option<(OwnedSemaphorePermit, oneshot::Sender<Vec<f32>>)>,
}

impl StatesRequest {
    pub(super) fn finish(&mut self) {
        if let Some((permit, reply)) = self.reply.take() {
            drop(permit);
            // This fails only when the caller has left.
            let _ = reply.send(mem::take(&mut self.taps.states));
        }
    }
}

impl Sequence {
    pub(crate) fn completing(prompt: Vec<u32>, caller: u64, completion: Completion) -> Self {
        Self { prompt_length: prompt.len(), tokens: prompt, caller, job: Job::Complete(Box::new(completion)) }
    }

    pub(crate) fn for_states(
        tokens: Vec<u32>,
        start: usize,
        shares_cache: bool,
        taps: Taps,
        reply: oneshot::Sender<Vec<f32>>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let job =
            Job::HiddenStates(StatesRequest { taps, start, shares_cache, reply: Some((permit, reply)) });
        Self { prompt_length: tokens.len(), tokens, caller: 0, job }
    }

    pub(super) fn generates(&self) -> bool {
        matches!(self.job, Job::Complete(_))
    }

    /// Whether others may start from its cache. That of a request for states would lack a drafter's rows.
    pub(super) fn shares_cache(&self) -> bool {
        match &self.job {
            Job::Complete(_) => true,
            Job::HiddenStates(request) => request.shares_cache,
        }
    }

    /// Drops the states that were not asked for, once this many tokens are read.
    pub(super) fn drop_unwanted_states(&mut self, read: usize) {
        if let Job::HiddenStates(request) = &mut self.job {
            request.taps.keep_last(read.saturating_sub(request.start));
        }
    }

    /// The tokens that may be taken from another sequence's cache.
    pub(super) fn reusable(&self) -> &[u32] {
        match &self.job {
            // The last token is always read again, for its logits.
            Job::Complete(_) => &self.tokens[..self.tokens.len() - 1],
            Job::HiddenStates(request) => &self.tokens[..request.start],
        }
    }

    /// Notes that the sequence starts, or starts again, with this many tokens in its cache.
    pub(super) fn admit(&mut self, cached: usize) {
        match &mut self.job {
            Job::Complete(completion) => completion.admit(cached),
            Job::HiddenStates(request) => request.taps.states.clear(),
        }
    }

    /// Whether it has finished or been cancelled.
    pub(super) fn is_over(&self) -> bool {
        match &self.job {
            Job::Complete(completion) => completion.is_over(),
            Job::HiddenStates(request) => request.reply.as_ref().is_none_or(|(_, reply)| reply.is_closed()),
        }
    }
}
