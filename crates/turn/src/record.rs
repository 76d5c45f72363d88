//! What a turn gives: text as it is written, and a record of the whole at its end.

use serde_json::{Map, Value, json};
use truetoken_codec::{Conversation, Family, Fault, Faults, Message, Start, ToolCall};

use crate::{DraftCounts, Route, TokenCounts, Usage};

/// A step in a turn. The text of all its steps is the text of [`Record::message`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// More reasoning. None follows any content or call.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A call: whole, or under [`Policy::stream_arguments`](crate::Policy::stream_arguments) as far as it is
    /// written.
    Call(ToolCall),
    /// More of the arguments of the call that was begun last.
    Arguments(String),
    /// The last event.
    Done(Box<Record>),
}

/// A finished turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The name under which the model was asked.
    pub model: String,
    /// The family by which its output was read.
    pub family: Family,
    /// The conversation as the model saw it, with its history repaired.
    pub conversation: Conversation,
    /// The turn as delivered. Its calls are whole. They have fresh ids if the turn had a
    /// [`Session`](crate::Session), and else those that the model or its server gave them.
    pub message: Message,
    /// Why it ended.
    pub finish: Finish,
    /// The caller's stop string that ended it.
    pub stop_string: Option<String>,
    /// How many tries it took.
    pub attempts: u32,
    /// The delivered turn's prompt and output, unless the server gave no count. Charges are summed over attempts.
    pub usage: Option<Usage>,
    /// What the model wrote in the attempt that was delivered.
    pub output: Output,
    /// The reply's fields that we only hand on, log-probabilities among them.
    pub extras: Extras,
    /// What was wrong, and was put right.
    pub repairs: Faults,
    /// What is still wrong with the output.
    pub defects: Faults,
}

impl Record {
    /// The log-probabilities of the output's tokens in the chat API's form, if they were asked for and given.
    pub fn logprobs(&self) -> Option<&Vec<Value>> {
        self.extras.choice.get("logprobs")?["content"].as_array()
    }
}

/// How a turn has gone so far. Unlike a [`Record`], a failed or cancelled turn has one too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnLog {
    /// The way to the model.
    pub route: Route,
    /// The length of the prompt, where it is known before the model has answered.
    pub prompt_tokens: Option<usize>,
    /// Whether the prompt begins with the last turn's prompt and sampled ids. Absent in chat mode, without a
    /// [`Session`](crate::Session), and for a first turn.
    pub extends_stream: Option<bool>,
    /// Every attempt that has ended.
    pub attempts: Vec<AttemptLog>,
    /// How often the turn went on after its server broke off.
    pub resumes: u32,
}

impl TurnLog {
    /// The tokens that all attempts took together, as far as the server counted them.
    pub fn tokens_spent(&self) -> TokenCounts {
        self.attempts.iter().map(|attempt| attempt.tokens).sum()
    }
}

/// One try at a turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttemptLog {
    /// What was wrong with its output. An attempt that failed or was cancelled before its end has none.
    pub fault: Option<Fault>,
    /// What it took of the server.
    pub tokens: TokenCounts,
}

/// Why a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or a stop string did.
    Stop,
    /// The model ended it, and calls are delivered.
    ToolCalls,
    /// The token limit or the context cut it.
    Length,
    /// The provider's filter cut it.
    ContentFilter,
}

impl Finish {
    /// The chat API's word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Length => "length",
            Self::ContentFilter => "content_filter",
        }
    }
}

/// A model's output before we read it.
#[derive(Clone, Debug)]
pub enum Output {
    /// From token mode.
    Tokens(TokenOutput),
    /// From chat mode: the server's own message, with nothing repaired.
    Chat(Message),
}

/// The ids of a turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenOutput {
    /// The rendered conversation.
    pub prompt: Vec<u32>,
    /// Where the prompt left the model.
    pub start: Start,
    /// What followed the prompt, with the end token if the model wrote one.
    pub ids: Vec<u32>,
    /// For each of `ids`, whether the model chose it. The others are a prefill, or markup that we put in.
    pub chosen: Vec<bool>,
    /// False if the server left some ids out, and their text was encoded again.
    pub exact: bool,
    /// What speculation did for all of the turn's jobs. It is zero unless the server counts by request.
    pub drafts: DraftCounts,
}

/// Fields that we only hand on, by where they stand in a chat reply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Extras {
    /// At the top, such as OpenRouter's `provider`.
    pub reply: Map<String, Value>,
    /// In the choice, such as `logprobs`.
    pub choice: Map<String, Value>,
    /// In the message, such as `annotations`.
    pub message: Map<String, Value>,
}

impl Extras {
    /// Whether the message answers in a field that is neither content nor calls.
    pub(crate) fn is_answer(&self) -> bool {
        let answers = ["refusal", "function_call", "audio", "images"].map(|field| self.message.get(field));
        answers.into_iter().flatten().any(|answer| answer != "" && *answer != json!([]))
    }
}
