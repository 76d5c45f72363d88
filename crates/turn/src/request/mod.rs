//! What a caller asks of one turn, whichever API it came by.

mod format;
mod passthrough;
mod sampling;

use std::{any::Any, sync::Arc};

use truetoken_codec::{Conversation, Faults};

pub(crate) use self::passthrough::FieldEffect;
pub use self::{format::Format, passthrough::Passthrough, sampling::Sampling};

/// One turn to generate.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// What logs know it by. See [`Endpoint::on_behalf_of`](crate::Endpoint::on_behalf_of).
    pub id: Option<Arc<str>>,
    /// The same for every turn of a session. Routers keep a session on one worker by it.
    pub session_key: Option<u64>,
    /// The history, the tools, the switch for thinking and the caller's own template variables.
    pub conversation: Conversation,
    /// Those of the conversation's tools that one of its messages loaded.
    pub loaded_tools: Vec<LoadedTool>,
    /// How the caller's API lays out a history.
    pub history_form: HistoryForm,
    /// Whether the last message is the start of the turn, which the model is to continue.
    pub prefill: bool,
    /// The model that the caller named. A name that the upstream does not list stands for the served model.
    pub model: Option<String>,
    /// The most tokens to sample, over all attempts. Without it, the context is the limit.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// How much the model should think, where it does.
    pub thinking: Thinking,
    /// What the answer must look like.
    pub format: Format,
    /// If set, each token's log-probability is wanted, and those of this many of the likeliest tokens in its place.
    pub logprobs: Option<usize>,
    /// Strings that end the turn when they appear in its content.
    pub stop: Vec<String>,
    /// Which calls are allowed or required.
    pub tool_choice: ToolChoice,
    /// Whether to deliver only the first call.
    pub single_call: bool,
    /// Whether to deliver text as it is written.
    pub stream: bool,
    /// The fields that have no place above.
    pub passthrough: Passthrough,
    /// What was put right while the request was read. The turn's own repairs are added to these.
    pub repairs: Faults,
    /// Dropped with the request, such as its share of a memory budget. That can be after its turn is dropped, since
    /// rendering cannot be interrupted.
    pub memory_guard: Option<Arc<dyn Any + Send + Sync>>,
}

/// A tool that the model was not offered from the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadedTool {
    /// Its name.
    pub name: String,
    /// The index of the message in or after which it was loaded.
    pub message: usize,
}

/// How an API lays out a history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HistoryForm {
    /// As chat templates take it. It reaches the model in that order and with those roles.
    #[default]
    Chat,
    /// As the blocks of the Messages and Responses APIs, which allow system text anywhere and images in results.
    Blocks,
}

/// How much the model should think. Whether it does at all is [`Conversation::thinking`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thinking {
    /// The effort in the caller's words, such as `high`. The model gets the nearest that it takes.
    pub effort: Option<String>,
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
    /// Whether the prompt should keep the reasoning of earlier turns, where the template has that choice.
    pub keep: bool,
}

/// Which calls are allowed or required.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// No call.
    None,
    /// At least one call.
    Required,
    /// A call to this tool.
    Named(String),
}

impl ToolChoice {
    /// Whether the turn must hold a call.
    pub(crate) fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }

    /// Whether a call to this name may be delivered.
    pub(crate) fn allows(&self, name: &str) -> bool {
        match self {
            Self::Auto | Self::Required => true,
            Self::None => false,
            Self::Named(only) => name == only,
        }
    }
}
