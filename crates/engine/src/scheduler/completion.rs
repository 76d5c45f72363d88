//! A request for tokens: how they are chosen, when they end, and where they go.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::kernels::{Rows, floats};
use crate::model::Model;
use crate::sampler::Sampler;
use crate::{Event, Finish, Logprobs, Request, TokenMask};

pub(crate) struct Completion {
    /// How much of the prompt was found in the cache, once the sequence has first been admitted.
    cached_tokens: Option<usize>,
    /// The length of the sequence at which generation ends.
    pub(super) limit: usize,
    sampler: Sampler,
    stop_ids: Vec<u32>,
    bar_stop_until: Option<Arc<dyn Fn(u32) -> bool + Send + Sync>>,
    mask: Option<Box<dyn TokenMask>>,
    /// How many alternatives each token is scored with, if log-probabilities are wanted.
    top_logprobs: Option<usize>,
    report_drafts: bool,
    events: UnboundedSender<Event>,
    /// The sequence's place in the queue, given up when it finishes.
    permit: Option<OwnedSemaphorePermit>,
}

impl Completion {
    pub(crate) fn new(
        request: &Request,
        mask: Option<Box<dyn TokenMask>>,
        context_length: usize,
        events: UnboundedSender<Event>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let mut completion = Self {
            limit: request.prompt.len().saturating_add(request.max_tokens).min(context_length),
            sampler: Sampler::new(request.sampling.clone(), &request.prompt),
            cached_tokens: None,
            stop_ids: request.stop_ids.clone(),
            bar_stop_until: request.bar_stop_until.clone(),
            mask,
            top_logprobs: request.logprobs,
            report_drafts: request.report_drafts,
            events,
            permit: Some(permit),
        };
        if request.max_tokens == 0 {
            completion.finish(Finish::Length);
        }
        completion
    }

    pub(super) fn admit(&mut self, cached: usize) {
        self.cached_tokens.get_or_insert(cached);
    }

    /// Whether it has finished or been cancelled.
    pub(super) fn is_over(&self) -> bool {
        self.permit.is_none() || self.events.is_closed()
    }

    /// Samples and delivers the next token, and one more for as long as the last was the draft in its place.
    /// `logits(n, buffer)` fetches the row that follows the first `n` drafts.
    ///
    /// Each token is sampled just as it would be without drafts, from the same logits, mask and random number. So
    /// a draft is accepted with the model's own probability for it, and cannot change the output.
    pub(super) fn advance(
        &mut self,
        model: &Model,
        tokens: &mut Vec<u32>,
        drafts: &[u32],
        buffer: &mut Rows,
        logits: impl Fn(usize, &mut Rows),
    ) {
        let start = tokens.len();
        let mut accepted = 0;
        let mut logprobs = Vec::new();
        let end = loop {
            logits(accepted, buffer);
            let token = self.sample(model, buffer);
            if let Some(top_count) = self.top_logprobs {
                // Sampling has used the row up.
                logits(accepted, buffer);
                let row = &floats(buffer.lines())[..model.config.vocab_size];
                logprobs.push(Logprobs::new(row, token, top_count));
            }
            tokens.push(token);
            let was_drafted = drafts.get(accepted) == Some(&token);
            accepted += usize::from(was_drafted);
            if self.stop_ids.contains(&token) {
                break Some(Finish::Stop);
            } else if tokens.len() >= self.limit {
                break Some(Finish::Length);
            } else if !was_drafted {
                break None;
            }
        };
        if self.report_drafts && !drafts.is_empty() {
            self.send(Event::Drafted { drafts: drafts.to_vec(), accepted });
        }
        if !logprobs.is_empty() {
            self.send(Event::Logprobs(logprobs));
        }
        self.send(Event::Tokens(tokens[start..].to_vec()));
        if let Some(reason) = end {
            self.finish(reason);
        }
    }

    fn sample(&mut self, model: &Model, logits: &mut Rows) -> u32 {
        let barred = if self.bar_stop_until.is_some() { &self.stop_ids[..] } else { &[] };
        let allowed = self.mask.as_mut().and_then(|mask| mask.allowed());
        let token = self.sampler.sample(model.arch, logits, model.config.vocab_size, barred, allowed);
        self.bar_stop_until.take_if(|lifts_bar| lifts_bar(token));
        if let Some(mask) = &mut self.mask {
            mask.accept(token);
        }
        token
    }

    fn finish(&mut self, reason: Finish) {
        self.permit = None;
        self.send(Event::Finished { reason, cached_tokens: self.cached_tokens.unwrap_or(0) });
    }

    fn send(&self, event: Event) {
        // This fails only when the caller has left, which `is_over` reports.
        let _ = self.events.send(event);
    }
}
