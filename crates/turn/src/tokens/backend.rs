//! What token mode needs of a model, wherever it runs.

use std::{future::ready, sync::Arc};

use futures_util::{future::BoxFuture, stream::BoxStream};
use serde_json::Value;
use truetoken_codec::ImagePlaceholder;

use crate::{DraftCounts, Error, Logprob, Passthrough, Sampling};

/// Something that continues a sequence of token ids.
pub trait Backend: Send + Sync {
    /// The most tokens that may be asked for after a prompt of this many, which is zero if it does not fit.
    /// `None` if the context's length is unknown.
    fn room(&self, prompt_tokens: usize) -> Option<usize>;

    /// Samples until a stop id or the limit, and ends with [`Sampled::End`]. Dropping the stream cancels the job.
    ///
    /// A constraint may be ignored or refused: the driver checks the output, and asks again without it.
    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>>;

    /// The fields of [`Job::passthrough`] that it sends on.
    fn forwarded_fields(&self) -> &'static [&'static str] {
        &[]
    }

    /// The fields of a request that change the answer or keep callers apart, and that would be lost on the way.
    fn dropped_fields(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether a job may have images. It is asked only once a request has one.
    fn takes_images(&self) -> BoxFuture<'_, Result<bool, Error>> {
        Box::pin(ready(Ok(false)))
    }

    /// What it expands into an image, where the model has a choice.
    fn image_placeholder(&self) -> ImagePlaceholder {
        ImagePlaceholder::Makers
    }

    /// False once it can never generate again.
    fn is_alive(&self) -> bool {
        true
    }
}

/// One request to a [`Backend`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The ids to continue, with one placeholder for each image.
    pub prompt: Vec<u32>,
    /// The images, in order, as `data:` or HTTP URLs.
    pub images: Arc<[String]>,
    /// At least one, and no more than [`Backend::room`]. It is absent only where images have made the prompt's
    /// length unknown, and the output may then fill the context.
    pub max_tokens: Option<usize>,
    /// The settings of the caller and the operator. The server's own defaults come next.
    pub sampling: Sampling,
    /// The settings in the model's files, which come last.
    pub model_sampling: Sampling,
    /// The ids that end the output. The one that does is part of it.
    pub stop_ids: Vec<u32>,
    /// The spelling of a marker among `stop_ids` that does not end the turn, for servers that stop only at text.
    pub pause_at: Option<String>,
    /// What the output should be held to.
    pub constraint: Option<Constraint>,
    /// If set, [`Sampled::Logprobs`] are wanted, each with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The request's fields that only a server can read.
    pub passthrough: Passthrough,
    /// Whether ids are wanted as they are sampled.
    pub stream: bool,
    /// The id of the request that it is for.
    pub request_id: Option<Arc<str>>,
    /// See [`Request::session_key`](crate::Request::session_key).
    pub session_key: Option<u64>,
    /// Whose turn it is, where callers are told apart. What a backend keeps of one's text must not serve another.
    pub caller: Option<u64>,
}

/// A restriction on what is sampled.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// No end of the turn until there has been a token that is not whitespace.
    NotBlank,
    /// Likewise, and that token is not [`Job::pause_at`], which would open a call.
    NoCall,
    /// One JSON value that fits this schema, then a stop id.
    Json(Value),
    /// Text that fits this GBNF grammar, then a stop id.
    Grammar(String),
}

/// A piece of a [`Job`]'s output.
#[derive(Clone, Debug, PartialEq)]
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
    /// The log-probabilities of the next ids that have any.
    Logprobs(Vec<Logprob>),
    /// What speculation did for the job, from a server that counts by request.
    Drafts(DraftCounts),
    /// The last piece.
    End(JobEnd),
}

/// How a [`Job`] ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JobEnd {
    /// Whether the limit or the context ended the output, rather than the model.
    pub cut: bool,
    /// The length of the prompt with its images, if the server says.
    pub prompt_tokens: Option<usize>,
    /// The part of the prompt that was in the cache, if the server says.
    pub cached_tokens: Option<usize>,
}
