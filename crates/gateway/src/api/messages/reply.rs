//! Writes a Messages reply, whole or as events.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};
use truetoken_turn::{Finish, Record, Usage};

use crate::{
    api::blocks::{Block, BlockWording, Kind, write_event},
    failure::Failure,
    turn::fresh_id,
};

/// Clients drop a thinking block that has no signature. Ours proves nothing, and none is checked.
const SIGNATURE: &str = "truetoken";

pub(crate) fn error_json(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        504 => "timeout_error",
        _ if failure.code == "overloaded" => "overloaded_error",
        _ => "api_error",
    };
    // Claude Code compacts its conversation when it sees these words.
    let cue = if failure.is_context_overflow() { "prompt is too long: " } else { "" };
    json!({"type": "error", "error": {"type": kind, "message": format!("{cue}{}", failure.message)}})
}

pub(super) struct Reply {
    id: String,
    model: String,
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<Content<'a>>,
    #[serde(flatten)]
    ending: Ending<'a>,
    usage: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Content<'a> {
    Thinking {
        thinking: &'a str,
        signature: &'a str,
    },
    Text {
        text: &'a str,
    },
    /// The input is raw, so that the model's bytes are kept.
    ToolUse {
        id: &'a str,
        name: &'a str,
        input: &'a RawValue,
    },
}

impl<'a> Content<'a> {
    /// The block as it stands, which at its beginning is empty.
    fn of(Block { kind, text, .. }: &'a Block) -> Self {
        match kind {
            Kind::Reasoning => {
                Self::Thinking { thinking: text, signature: if text.is_empty() { "" } else { SIGNATURE } }
            }
            Kind::Text => Self::Text { text },
            Kind::Call { id, name } => {
                let input = serde_json::from_str(if text.is_empty() { "{}" } else { text });
                Self::ToolUse { id, name, input: input.expect("the driver delivers only valid JSON") }
            }
        }
    }
}

#[derive(Default, Serialize)]
struct Ending<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl<'a> Ending<'a> {
    fn of(record: &'a Record) -> Self {
        let reason = match record.finish {
            Finish::ToolCalls => "tool_use",
            Finish::Length => "max_tokens",
            Finish::ContentFilter => "refusal",
            _ if record.stop_string.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        Self { stop_reason: Some(reason), stop_sequence: record.stop_string.as_deref() }
    }
}

/// Here the cached part of a prompt is not among the input tokens, and clients add the two.
fn usage_json(usage: Option<&Usage>) -> Value {
    let (prompt, output) =
        usage.map_or((0, 0), |usage| (usage.prompt_tokens as u64, usage.completion_tokens));
    let cached = usage.and_then(Usage::cached_tokens).unwrap_or(0).min(prompt);
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    })
}

impl Reply {
    pub(super) fn new(model: &str) -> Self {
        Self { id: fresh_id("msg_"), model: model.into() }
    }

    fn empty_message(&self) -> Message<'_> {
        Message {
            id: &self.id,
            r#type: "message",
            role: "assistant",
            model: &self.model,
            content: Vec::new(),
            ending: Ending::default(),
            usage: usage_json(None),
        }
    }
}

fn write_delta(block: &Block, delta: Value, events: &mut String) {
    write_event(&json!({"type": "content_block_delta", "index": block.index, "delta": delta}), events);
}

impl BlockWording for Reply {
    fn whole(self, record: &Record) -> Response {
        let blocks: Vec<_> = Block::all_of(&record.message).collect();
        let message = Message {
            content: blocks.iter().map(Content::of).collect(),
            ending: Ending::of(record),
            usage: usage_json(record.usage.as_ref()),
            ..self.empty_message()
        };
        Json(message).into_response()
    }

    fn open(&mut self, events: &mut String) {
        write_event(&json!({"type": "message_start", "message": self.empty_message()}), events);
    }

    fn begin_block(&mut self, block: &Block, events: &mut String) {
        let (index, content) = (block.index, Content::of(block));
        write_event(
            &json!({"type": "content_block_start", "index": index, "content_block": content}),
            events,
        );
    }

    fn extend_block(&mut self, block: &Block, more: &str, events: &mut String) {
        let delta = match block.kind {
            Kind::Reasoning => json!({"type": "thinking_delta", "thinking": more}),
            Kind::Text => json!({"type": "text_delta", "text": more}),
            Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": more}),
        };
        write_delta(block, delta, events);
    }

    fn end_block(&mut self, block: &Block, events: &mut String) {
        if block.kind == Kind::Reasoning {
            write_delta(block, json!({"type": "signature_delta", "signature": SIGNATURE}), events);
        }
        write_event(&json!({"type": "content_block_stop", "index": block.index}), events);
    }

    fn close(&mut self, record: &Record, events: &mut String) {
        let usage = usage_json(record.usage.as_ref());
        write_event(&json!({"type": "message_delta", "delta": Ending::of(record), "usage": usage}), events);
        write_event(&json!({"type": "message_stop"}), events);
    }

    fn fail(&mut self, failure: &Failure, events: &mut String) {
        write_event(&error_json(failure), events);
    }

    fn keep_alive(&mut self, events: &mut String) {
        write_event(&json!({"type": "ping"}), events);
    }
}
