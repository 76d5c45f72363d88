//! The operator's choices: how far repair goes, and what requests get where they say nothing.

use std::{num::NonZeroU32, str::FromStr, time::Duration};

use serde_json::{Map, Value};
use truetoken_codec::Quoting;

use crate::{Request, Sampling, Thinking};

/// How a [`Driver`](crate::Driver) treats every turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Whether to mend a broken turn. If not, it ends as the model left it, with its faults in
    /// [`Record::defects`](crate::Record::defects). The history is repaired either way.
    pub recover: bool,
    /// The most tries for one turn, the first included.
    pub attempts: NonZeroU32,
    /// In token mode, how long a turn waits for a server that broke off in the middle of it. With zero, it fails.
    pub resume_timeout: Duration,
    /// When a turn of reasoning alone becomes content.
    pub flush_reasoning: FlushReasoning,
    /// Whether to show a streamed turn's calls and JSON answers as they are written, before they are checked. What
    /// has been shown cannot be tried again.
    pub stream_arguments: bool,
    /// What becomes of markers in the caller's strings, in token mode.
    pub quoting: Quoting,
    /// What requests get where they say nothing.
    pub defaults: Defaults,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            recover: true,
            attempts: const { NonZeroU32::new(3).unwrap() },
            resume_timeout: Duration::from_secs(120),
            flush_reasoning: FlushReasoning::default(),
            stream_arguments: false,
            quoting: Quoting::default(),
            defaults: Defaults::default(),
        }
    }
}

impl Policy {
    /// For recording or measuring what a model writes: no turn is mended.
    pub fn without_recovery() -> Self {
        Self { recover: false, ..Self::default() }
    }
}

/// The operator's settings for requests that leave them out. They outrank the server's and the model's own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Defaults {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Whether the model thinks.
    pub thinks: Option<bool>,
    /// How much it does.
    pub thinking: Thinking,
    /// Template variables.
    pub variables: Map<String, Value>,
}

impl Defaults {
    pub(crate) fn fill(&self, request: &mut Request) {
        request.sampling = request.sampling.or(&self.sampling);
        request.conversation.thinking = request.conversation.thinking.or(self.thinks);

        let thinking = &mut request.thinking;
        thinking.effort = thinking.effort.take().or_else(|| self.thinking.effort.clone());
        thinking.budget = thinking.budget.or(self.thinking.budget);
        thinking.keep |= self.thinking.keep;

        for (name, value) in &self.variables {
            request.conversation.variables.entry(name).or_insert_with(|| value.clone());
        }
    }
}

/// The endings after which a turn of reasoning alone becomes content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlushReasoning {
    pub(crate) on_stop: bool,
    pub(crate) on_length: bool,
}

impl Default for FlushReasoning {
    fn default() -> Self {
        Self { on_stop: true, on_length: false }
    }
}

/// Reads `never`, or `stop` and `length` joined by commas.
impl FromStr for FlushReasoning {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut flush = Self { on_stop: false, on_length: false };
        if text == "never" {
            return Ok(flush);
        }
        for ending in text.split(',') {
            match ending.trim() {
                "stop" => flush.on_stop = true,
                "length" => flush.on_length = true,
                _ => return Err("choose `stop`, `stop,length` or `never`"),
            }
        }
        Ok(flush)
    }
}
