//! The APIs that agents speak. A turn in any of them is read into the chat API's terms, so that one judge serves all.

mod messages;
mod responses;

use serde_json::{Value, json};
use truetoken_codec::{Conversation, Message, Role};
use truetoken_turn::{Exchange, Server, Usage};

use crate::{judge::Symptom, stats::Mode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Chat,
    /// Anthropic's, which Claude Code speaks.
    Messages,
    /// OpenAI's newer one, which Codex speaks.
    Responses,
}

/// A turn as the Messages or Responses API framed it.
#[derive(Default)]
pub(crate) struct Frames {
    /// Its content blocks or output items, as a client would send them back.
    pub(crate) items: Vec<Value>,
    /// The first thing in the framing that would break a client.
    pub(crate) defect: Option<String>,
}

/// What a request in the Messages or Responses API is made of.
pub(crate) struct Opening<'a> {
    pub(crate) model: &'a str,
    /// At most a system message, and then a question.
    pub(crate) conversation: &'a Conversation,
    pub(crate) max_tokens: usize,
    /// Whether the limit may be raised to make room for thinking.
    pub(crate) thinks: bool,
}

impl Api {
    pub(crate) fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Messages => "/v1/messages",
            Self::Responses => "/v1/responses",
        }
    }

    pub(crate) fn headers(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Messages => &[("anthropic-version", "2023-06-01")],
            Self::Chat | Self::Responses => &[],
        }
    }

    /// What a client meets when this API's framing is wrong.
    pub(crate) fn framing_symptom(self) -> Symptom {
        match self {
            Self::Chat => Symptom::BrokenReply,
            Self::Messages => Symptom::MisframedMessage,
            Self::Responses => Symptom::MisframedResponse,
        }
    }

    /// The first request of a conversation, unless this is the chat API, whose dialects the server knows.
    pub(crate) fn first_request(self, opening: &Opening<'_>) -> Option<Value> {
        match self {
            Self::Chat => None,
            Self::Messages => Some(messages::first_request(opening)),
            Self::Responses => Some(responses::first_request(opening)),
        }
    }

    /// Adds a turn's `items` and its calls' `results` to a request that [`Api::first_request`] began.
    pub(crate) fn add_round(self, body: &mut Value, items: &[Value], results: &[Message]) {
        let (field, added) = match self {
            Self::Chat => return,
            Self::Messages => ("messages", messages::round(items, results)),
            Self::Responses => ("input", responses::round(items, results)),
        };
        if let Some(history) = body[field].as_array_mut() {
            history.extend(added);
        }
    }

    pub(crate) fn in_mode(self, body: &Value, mode: Mode) -> Value {
        let mut body = body.clone();
        body["stream"] = (mode == Mode::Streamed).into();
        if mode == Mode::Streamed && self == Self::Chat {
            body["stream_options"] = json!({"include_usage": true});
        }
        body
    }

    pub(crate) async fn send(self, server: &Server, body: &Value) -> Exchange {
        match self {
            Self::Chat => server.exchange(body).await,
            Self::Messages | Self::Responses => server.exchange_at(self.route(), self.headers(), body).await,
        }
    }

    /// Fills in the message, finish reason and usage of an exchange from its events.
    pub(crate) fn read(self, exchange: &mut Exchange) -> Frames {
        match self {
            Self::Chat => Frames::default(),
            Self::Messages => messages::read(exchange),
            Self::Responses => responses::read(exchange),
        }
    }
}

impl Opening<'_> {
    fn text_of(&self, role: Role) -> Option<String> {
        let message = self.conversation.messages.iter().find(|message| message.role == role)?;
        Some(message.text())
    }

    /// The `function` of each tool.
    fn functions(&self) -> impl Iterator<Item = &Value> {
        self.conversation.tools.iter().map(|tool| &tool.as_json()["function"])
    }
}

impl Frames {
    fn note(&mut self, defect: impl Into<String>) {
        self.defect.get_or_insert_with(|| defect.into());
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Both APIs name their counts alike.
fn usage(counts: &Value) -> Option<Usage> {
    let mut usage = Usage::default();
    usage.prompt_tokens = counts["input_tokens"].as_u64()?.try_into().ok()?;
    usage.completion_tokens = counts["output_tokens"].as_u64()?.try_into().ok()?;
    usage.details.extend(counts.get("cost").map(|cost| ("cost".into(), cost.clone())));
    Some(usage)
}
