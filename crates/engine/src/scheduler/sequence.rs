//! One request, from its arrival to its last token.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::kernels::Rows;
use crate::model::Model;
use crate::sampler::Sampler;
use crate::{Event, Finish, Request};

pub(crate) struct Sequence {
    /// The prompt, then the output so far.
    pub(super) tokens: Vec<u32>,
    /// How much of the prompt was found in the cache, once the sequence has first been admitted.
    pub(super) cached_tokens: Option<usize>,
    /// The length of `tokens` at which generation ends.
    limit: usize,
    sampler: Sampler,
    stop_ids: Vec<u32>,
    bar_stop_until: Option<Arc<dyn Fn(u32) -> bool + Send + Sync>>,
    events: UnboundedSender<Event>,
    /// The sequence's place in the queue, given up when it finishes.
    place: Option<OwnedSemaphorePermit>,
}

impl Sequence {
    pub(crate) fn new(
        request: Request,
        context_length: usize,
        events: UnboundedSender<Event>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        let mut sequence = Self {
            limit: request.prompt.len().saturating_add(request.max_tokens).min(context_length),
            sampler: Sampler::new(request.sampling, &request.prompt),
            tokens: request.prompt,
            cached_tokens: None,
            stop_ids: request.stop_ids,
            bar_stop_until: request.bar_stop_until,
            events,
            place: Some(place),
        };
        if request.max_tokens == 0 {
            sequence.finish(Finish::Length);
        }
        sequence
    }

    /// Whether it has finished or been cancelled.
    pub(super) fn is_over(&self) -> bool {
        self.place.is_none() || self.events.is_closed()
    }

    /// Samples and delivers the next token. `logits` has one row, and is used up.
    pub(super) fn advance(&mut self, model: &Model, logits: &mut Rows) {
        let barred = if self.bar_stop_until.is_some() { &self.stop_ids[..] } else { &[] };
        let token = self.sampler.sample(model.arch, logits, model.config.vocab_size, barred);
        self.bar_stop_until.take_if(|lifts_bar| lifts_bar(token));
        self.tokens.push(token);
        self.send(Event::Tokens(vec![token]));
        if self.stop_ids.contains(&token) {
            self.finish(Finish::Stop);
        } else if self.tokens.len() >= self.limit {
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
