//! What token mode needs of a model, wherever it runs.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use serde_json::Value;

use crate::{Error, Sampling};

/// Something that continues a sequence of token ids.
pub trait Backend: Send + Sync {
    /// The most tokens that may be asked for after a prompt of this many, which is zero if it does not fit.
    /// `None` if the context's length is unknown.
    fn room(&self, prompt_tokens: usize) -> Option<usize>;

    /// Samples until a stop id or the limit, and ends with [`Sampled::End`]. Dropping the stream cancels the job.
    ///
    /// A constraint may be ignored or refused: the driver checks the output, and asks again without it.
    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>>;

    /// False once it can never generate again.
    fn is_alive(&self) -> bool {
        true
    }
}

/// One request to a [`Backend`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The ids to continue.
    pub prompt: Vec<u32>,
    /// At least one, and no more than [`Backend::room`].
    pub max_tokens: usize,
    /// Every setting has a value, except perhaps the seed.
    pub sampling: Sampling,
    /// The ids that end the output. The one that does is part of it.
    pub stop_ids: Vec<u32>,
    /// The spelling of a marker among `stop_ids` at which the turn goes on, for servers that stop only at text.
    pub pause_at: Option<&'static str>,
    /// What the output should be held to.
    pub constraint: Option<Constraint>,
    /// Whether ids are wanted as they are sampled.
    pub stream: bool,
    /// The id of the request that it is for.
    pub request_id: Option<Arc<str>>,
}

/// A restriction on what is sampled.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// No stop id until there has been a token that is not whitespace.
    NotBlank,
    /// One JSON value that fits this schema, then a stop id.
    Json(Value),
    /// Text that fits this GBNF grammar, then a stop id.
    Grammar(String),
}

/// A piece of a [`Job`]'s output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sampled {
    /// The next ids.
    Ids(Vec<u32>),
    /// The next tokens, whose ids the server left out.
    Gap {
        /// What they spell.
        text: String,
        /// How many they were.
        tokens: usize,
    },
    /// The next id, which ended the output whether or not it is a stop id.
    EndToken(u32),
    /// The last piece.
    End {
        /// Whether the limit or the context ended the output, rather than the model.
        cut: bool,
        /// The part of the prompt that was in the cache, if known.
        cached_tokens: Option<usize>,
    },
}
