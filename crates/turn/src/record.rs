//! What a turn gives: text as it is written, and a record of the whole at its end.

use serde_json::{Map, Value, json};
use truetoken_codec::{Conversation, Family, Fault, Faults, Message, Start, ToolCall};

/// A step in a turn. The text of all its steps is the text of [`Record::message`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// More reasoning. None follows any content or call.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A call as far as it is written, under [`Policy::stream_arguments`](crate::Policy::stream_arguments). If
    /// the turn finishes with calls, those that were begun are its first.
    Call(ToolCall),
    /// More of the arguments of the call that was begun last.
    Arguments(String),
    /// An attempt had this fault, and another begins.
    Retrying(Fault),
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
    /// The turn as delivered. Its calls are whole, and have the ids that the model or its server gave them.
    pub message: Message,
    /// Why it ended.
    pub finish: Finish,
    /// The caller's stop string that ended it.
    pub stop_string: Option<String>,
    /// How many tries it took.
    pub attempts: u32,
    /// The sum over all attempts, unless the server gave no count.
    pub usage: Option<Usage>,
    /// What the model wrote in the attempt that was delivered.
    pub output: Output,
    /// The reply's fields that we don't know, in chat mode.
    pub extras: Extras,
    /// What was wrong, and was put right.
    pub repairs: Faults,
    /// What is still wrong with the output.
    pub defects: Faults,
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
    /// For each of `ids`, whether the model chose it. Recovery put in the others.
    pub chosen: Vec<bool>,
    /// False if the server left some ids out, and their text was encoded again.
    pub exact: bool,
}

/// Fields that we don't know, by where they stood in a chat reply.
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

/// What a turn cost.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The tokens that were sent.
    pub prompt_tokens: usize,
    /// The tokens that were sampled.
    pub completion_tokens: usize,
    /// The other fields of the chat API's `usage`.
    pub details: Map<String, Value>,
}

impl Usage {
    pub(crate) fn counted(
        prompt_tokens: usize,
        completion_tokens: usize,
        cached_tokens: Option<usize>,
    ) -> Self {
        let cached =
            cached_tokens.map(|count| ("prompt_tokens_details".into(), json!({"cached_tokens": count})));
        Self { prompt_tokens, completion_tokens, details: cached.into_iter().collect() }
    }

    pub(crate) fn from_json(mut fields: Map<String, Value>) -> Self {
        let mut take =
            |name| fields.shift_remove(name).and_then(|count| usize::try_from(count.as_u64()?).ok());
        let [prompt, completion, _] = ["prompt_tokens", "completion_tokens", "total_tokens"].map(&mut take);
        // Only Moonshot has this one at the top.
        let mut usage = Self::counted(prompt.unwrap_or(0), completion.unwrap_or(0), take("cached_tokens"));
        usage.details.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
        usage
    }

    /// The part of the prompt that the server had in its cache, if it says.
    pub fn cached_tokens(&self) -> Option<u64> {
        self.details.get("prompt_tokens_details")?["cached_tokens"].as_u64()
    }

    /// The charge, if the provider gives one.
    pub fn cost(&self) -> Option<f64> {
        self.details.get("cost")?.as_f64()
    }

    /// The chat API's form.
    pub fn to_json(&self) -> Value {
        let counts = [
            ("prompt_tokens", self.prompt_tokens),
            ("completion_tokens", self.completion_tokens),
            ("total_tokens", self.prompt_tokens.saturating_add(self.completion_tokens)),
        ];
        let counts = counts.into_iter().map(|(name, count)| (name.into(), count.into()));
        Value::Object(counts.chain(self.details.clone()).collect())
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(other.completion_tokens);
        add_fields(&mut self.details, other.details);
    }
}

fn add_fields(totals: &mut Map<String, Value>, more: Map<String, Value>) {
    for (name, value) in more {
        match (totals.entry(name).or_insert(Value::Null), value) {
            (Value::Object(totals), Value::Object(more)) => add_fields(totals, more),
            (total @ Value::Number(_), Value::Number(more)) => {
                *total = match total.as_u64().zip(more.as_u64()) {
                    Some((total, more)) => total.saturating_add(more).into(),
                    None => total.as_f64().zip(more.as_f64()).map(|(total, more)| total + more).into(),
                };
            }
            (total, value) => *total = value,
        }
    }
}
