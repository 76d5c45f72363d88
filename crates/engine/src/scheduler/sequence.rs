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
        taps: Taps,
        reply: oneshot::Sender<Vec<f32>>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let job = Job::HiddenStates(StatesRequest { taps, reply: Some((permit, reply)) });
        Self { prompt_length: tokens.len(), tokens, caller: 0, job }
    }

    /// Whether others may start from its cache. That of a request for states lacks the drafter's rows.
    pub(super) fn shares_cache(&self) -> bool {
        matches!(self.job, Job::Complete(_))
    }

    /// The tokens that may be taken from another sequence's cache.
    pub(super) fn reusable(&self) -> &[u32] {
        match self.job {
            // The last token is always read again, for its logits.
            Job::Complete(_) => &self.tokens[..self.tokens.len() - 1],
            Job::HiddenStates(_) => &[],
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
