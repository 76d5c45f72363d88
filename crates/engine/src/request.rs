//! What a caller asks for, and what comes back.

use std::fmt;
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::{Error, Logprobs};

/// One completion to generate. Build it with `..Default::default()`, as it will gain fields.
#[derive(Clone)]
pub struct Request {
    /// At least one token, and fewer than the context length.
    pub prompt: Vec<u32>,
    /// The most tokens to generate; the context length also ends a completion. By default there is no limit.
    pub max_tokens: usize,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The tokens that end the completion. The one that does is delivered.
    pub stop_ids: Vec<u32>,
    /// If set, no stop id can be sampled until a token has been for which this is true. It is called between
    /// passes on the engine's threads, so it must be quick and must not panic.
    pub bar_stop_until: Option<Arc<dyn Fn(u32) -> bool + Send + Sync>>,
    /// If set, [`Event::Logprobs`] is sent, with this many of the likeliest tokens: at most [`Logprobs::MAX_TOP`].
    pub logprobs: Option<usize>,
    /// Whether to send [`Event::Drafted`].
    pub report_drafts: bool,
    /// Whose request it is. It reuses the cached prefixes, and drafts from the outputs, of this caller alone.
    pub caller: u64,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            prompt: Vec::new(),
            max_tokens: usize::MAX,
            sampling: Sampling::default(),
            stop_ids: Vec::new(),
            bar_stop_until: None,
            logprobs: None,
            report_drafts: false,
            caller: 0,
        }
    }
}

/// Leaves the prompt out, so that it cannot reach a log.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("max_tokens", &self.max_tokens)
            .field("sampling", &self.sampling)
            .field("stop_ids", &self.stop_ids)
            .finish_non_exhaustive()
    }
}

/// How a token is chosen from the logits. The settings apply in the order of the fields, and the default
/// samples from the model's own distribution. Build it with `..Default::default()`, as it will gain fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output.
    pub repetition_penalty: f32,
    /// Subtracted from a token's logit if it is in the output.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it is in the output.
    pub frequency_penalty: f32,
    /// Divides the logits. Zero takes the likeliest token, and the lowest id among equals.
    pub temperature: f32,
    /// Drops tokens that are less likely than this share of the likeliest.
    pub min_p: f32,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens that hold this share of the remaining probability, and at least one.
    pub top_p: f32,
    /// The same request with the same seed gives the same tokens.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 1.0,
            min_p: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
        }
    }
}

impl Request {
    pub(crate) fn check(&self, vocab_size: usize, context_length: usize) -> Result<(), Error> {
        let sampling = &self.sampling;
        check_prompt(&self.prompt, vocab_size, context_length)?;
        check_ids("stop_ids", self.stop_ids.iter().copied(), vocab_size)?;
        check_ids("logit_bias", sampling.logit_bias.iter().map(|&(id, _)| id), vocab_size)?;
        if self.logprobs.is_some_and(|count| count > Logprobs::MAX_TOP) {
            return refuse(format!("logprobs must be at most {}", Logprobs::MAX_TOP));
        }

        let rules = [
            (sampling.logit_bias.iter().all(|(_, bias)| bias.is_finite()), "logit_bias must be finite"),
            (
                sampling.repetition_penalty.is_finite() && sampling.repetition_penalty > 0.0,
                "repetition_penalty must be finite and above 0",
            ),
            (sampling.presence_penalty.is_finite(), "presence_penalty must be finite"),
            (sampling.frequency_penalty.is_finite(), "frequency_penalty must be finite"),
            (
                (0.0..f32::INFINITY).contains(&sampling.temperature),
                "temperature must be finite and at least 0",
            ),
            ((0.0..=1.0).contains(&sampling.min_p), "min_p must be from 0 to 1"),
            (sampling.top_k != Some(0), "top_k must be at least 1"),
            ((0.0..=1.0).contains(&sampling.top_p), "top_p must be from 0 to 1"),
        ];
        for (holds, rule) in rules {
            if !holds {
                return refuse(rule.into());
            }
        }
        Ok(())
    }
}

pub(crate) fn check_prompt(prompt: &[u32], vocab_size: usize, context_length: usize) -> Result<(), Error> {
    let length = prompt.len();
    if length == 0 {
        return refuse("the prompt is empty; it needs at least one token".into());
    }
    if length >= context_length {
        return refuse(format!(
            "the prompt has {length} tokens, but the maximum context length is {context_length} tokens, \
             the answer included; shorten the prompt"
        ));
    }
    check_ids("prompt", prompt.iter().copied(), vocab_size)
}

fn check_ids(field: &str, mut ids: impl Iterator<Item = u32>, vocab_size: usize) -> Result<(), Error> {
    match ids.find(|&id| id as usize >= vocab_size) {
        Some(id) => {
            refuse(format!("{field} has the token id {id}, but the model's ids are below {vocab_size}"))
        }
        None => Ok(()),
    }
}

fn refuse(reason: String) -> Result<(), Error> {
    Err(Error::BadRequest(reason))
}

/// A step in a [`Generation`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The guesses that a pass checked, if it had any. Only sent if [`Request::report_drafts`] is set.
    Drafted {
        /// The chain of guesses.
        drafts: Vec<u32>,
        /// How many of them, from the first, were right.
        accepted: usize,
    },
    /// One for each token of the next event. Only sent if [`Request::logprobs`] is set.
    Logprobs(Vec<Logprobs>),
    /// One or more new tokens.
    Tokens(Vec<u32>),
    /// The last event.
    Finished {
        /// Why the completion ended.
        reason: Finish,
        /// How many of the prompt's tokens were found in the cache.
        cached_tokens: usize,
    },
}

/// Why a completion ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// Its last token is a stop id.
    Stop,
    /// It reached `max_tokens` or the context length.
    Length,
}

/// A request in progress. Dropping it cancels the request.
///
/// If the events end before [`Event::Finished`], the engine was dropped or has stopped.
#[derive(Debug)]
pub struct Generation {
    pub(crate) events: UnboundedReceiver<Event>,
}

impl Generation {
    /// Waits for the next event. It is cancel safe, and works in any async runtime.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// Blocks until the next event.
    ///
    /// # Panics
    ///
    /// If it is called from async code on a tokio runtime.
    pub fn blocking_next(&mut self) -> Option<Event> {
        self.events.blocking_recv()
    }
}
