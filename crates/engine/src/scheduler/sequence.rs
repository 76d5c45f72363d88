//! One request, from its arrival to its end.

use std::mem;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::completion::Completion;
use crate::model::Taps;

pub(crate) struct Sequence {
    /// The prompt, then the output so far.
    pub(super) tokens: Vec<u32>,
    pub(super) job: Job,
}

pub(super) enum Job {
    Complete(Box<Completion>),
    Read(Reading),
}

/// A request for the hidden states of its tokens.
pub(super) struct Reading {
    pub(super) taps: Taps,
    /// With the sequence's place in the queue. Both are given up when it finishes.
    reply: Option<(OwnedSemaphorePermit, oneshot::Sender<Vec<f32>>)>,
}

impl Reading {
    pub(super) fn finish(&mut self) {
        if let Some((place, reply)) = self.reply.take() {
            drop(place);
            // This fails only when the caller has left.
            let _ = reply.send(mem::take(&mut self.taps.states));
        }
    }
}

impl Sequence {
    pub(crate) fn completing(prompt: Vec<u32>, completion: Completion) -> Self {
        Self { tokens: prompt, job: Job::Complete(Box::new(completion)) }
    }

    pub(crate) fn reading(
        tokens: Vec<u32>,
        taps: Taps,
        reply: oneshot::Sender<Vec<f32>>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self { tokens, job: Job::Read(Reading { taps, reply: Some((place, reply)) }) }
    }

    /// Whether others may start from its cache. A reading's lacks the drafter's rows.
    pub(super) fn shares_cache(&self) -> bool {
        matches!(self.job, Job::Complete(_))
    }

    /// The tokens that may be taken from another sequence's cache.
    pub(super) fn reusable(&self) -> &[u32] {
        match self.job {
            // The last token is always read again, for its logits.
            Job::Complete(_) => &self.tokens[..self.tokens.len() - 1],
            Job::Read(_) => &[],
        }
    }

    /// Notes that the sequence starts, or starts again, with this many tokens in its cache.
    pub(super) fn admit(&mut self, cached: usize) {
        match &mut self.job {
            Job::Complete(completion) => completion.admit(cached),
            Job::Read(reading) => reading.taps.states.clear(),
        }
    }

    /// Whether it has finished or been cancelled.
    pub(super) fn is_over(&self) -> bool {
        match &self.job {
            Job::Complete(completion) => completion.is_over(),
            Job::Read(reading) => reading.reply.as_ref().is_none_or(|(_, reply)| reply.is_closed()),
        }
    }
}
