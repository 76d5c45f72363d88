//! A request for tokens: how they are chosen, when they end, and where they go.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::kernels::Rows;
use crate::model::Model;
use crate::sampler::Sampler;
use crate::{Event, Finish, Request};

pub(crate) struct Completion {
    /// How much of the prompt was found in the cache, once the sequence has first been admitted.
    cached_tokens: Option<usize>,
    /// The length of the sequence at which generation ends.
    limit: usize,
    sampler: Sampler,
    stop_ids: Vec<u32>,
    bar_stop_until: Option<Arc<dyn Fn(u32) -> bool + Send + Sync>>,
    events: UnboundedSender<Event>,
    /// The sequence's place in the queue, given up when it finishes.
    place: Option<OwnedSemaphorePermit>,
}

impl Completion {
    pub(crate) fn new(
        request: &Request,
        context_length: usize,
        events: UnboundedSender<Event>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        let mut completion = Self {
            limit: request.prompt.len().saturating_add(request.max_tokens).min(context_length),
            sampler: Sampler::new(request.sampling.clone(), &request.prompt),
            cached_tokens: None,
            stop_ids: request.stop_ids.clone(),
            bar_stop_until: request.bar_stop_until.clone(),
            events,
            place: Some(place),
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
        self.place.is_none() || self.events.is_closed()
    }

    /// Samples and delivers the next token. `logits` has one row, and is used up.
    pub(super) fn advance(&mut self, model: &Model, tokens: &mut Vec<u32>, logits: &mut Rows) {
        let barred = if self.bar_stop_until.is_some() { &self.stop_ids[..] } else { &[] };
        let token = self.sampler.sample(model.arch, logits, model.config.vocab_size, barred);
        self.bar_stop_until.take_if(|lifts_bar| lifts_bar(token));
        tokens.push(token);
        self.send(Event::Tokens(vec![token]));
        if self.stop_ids.contains(&token) {
            self.finish(Finish::Stop);
        } else if tokens.len() >= self.limit {
            self.finish(Finish::Length);
        }
    }

    fn finish(&mut self, reason: Finish) {
        self.place = None;
        self.send(Event::Finished { reason, cached_tokens: self.cached_tokens.unwrap_or(0) });
    }

    fn send(&self, event: Event) {
        // This fails only when the caller has left, which `is_over` reports.
        let _ = self.events.send(event);
    }
}
