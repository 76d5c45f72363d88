//! Writes a Messages reply, whole or as events.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};
use truetoken_turn::{Finish, Record, Usage, fresh_id};

use crate::{
    api::blocks::{Block, BlockEncoder, BlockKind, write_event},
    failure::Failure,
};

/// Clients drop a thinking block that has no signature. Ours proves nothing, and none is checked.
const SIGNATURE: &str = "truetoken";

pub(super) fn error_json(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        504 => "timeout_error",
        _ if failure.is_overloaded() => "overloaded_error",
        _ => "api_error",
    };
    // Claude Code compacts its conversation when it sees these words.
    let cue = if failure.is_context_overflow() { "prompt is too long: " } else { "" };
    json!({"type": "error", "error": {"type": kind, "message": format!("{cue}{}", failure.message())}})
}

pub(super) struct MessagesEncoder {
    id: String,
    model: String,
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<ContentBlock<'a>>,
    #[serde(flatten)]
    stop: StopReason<'a>,
    usage: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock<'a> {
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

impl<'a> ContentBlock<'a> {
    /// The block as it stands, which at its beginning is empty.
    fn of(Block { kind, text, .. }: &'a Block) -> Self {
        match kind {
            BlockKind::Reasoning => {
                Self::Thinking { thinking: text, signature: if text.is_empty() { "" } else { SIGNATURE } }
            }
            BlockKind::Text => Self::Text { text },
            BlockKind::Call { id, name } => {
                let input = serde_json::from_str(if text.is_empty() { "{}" } else { text });
                Self::ToolUse { id, name, input: input.expect("the driver delivers only valid JSON") }
            }
        }
    }
}

#[derive(Default, Serialize)]
struct StopReason<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl<'a> StopReason<'a> {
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
    let prompt = usage.map_or(0, |usage| usage.prompt_tokens as u64);
    let output = usage.map_or(0, |usage| usage.completion_tokens);
    let cached = usage.and_then(Usage::cached_tokens).unwrap_or(0).min(prompt);
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    })
}

impl MessagesEncoder {
    pub(super) fn new(model: &str) -> Self {
        Self { id: fresh_id("msg_"), model: model.into() }
    }

    pub(super) fn whole(&self, record: &Record) -> Response {
        let blocks = Block::all_of(&record.message);
        let message = Message {
            content: blocks.iter().map(ContentBlock::of).collect(),
            stop: StopReason::of(record),
            usage: usage_json(record.usage.as_ref()),
            ..self.empty_message()
        };
        Json(message).into_response()
    }

    fn empty_message(&self) -> Message<'_> {
        Message {
            id: &self.id,
            r#type: "message",
            role: "assistant",
            model: &self.model,
            content: Vec::new(),
            stop: StopReason::default(),
            usage: usage_json(None),
        }
    }
}

fn write_delta(block: &Block, delta: Value, out: &mut String) {
    write_event(&json!({"type": "content_block_delta", "index": block.index, "delta": delta}), out);
}

impl BlockEncoder for MessagesEncoder {
    fn open(&mut self, prompt_tokens: Option<usize>, out: &mut String) {
        let mut message = self.empty_message();
        message.usage["input_tokens"] = prompt_tokens.unwrap_or(0).into();
        write_event(&json!({"type": "message_start", "message": message}), out);
    }

    fn begin_block(&mut self, block: &Block, out: &mut String) {
        let content = ContentBlock::of(block);
        write_event(
            &json!({"type": "content_block_start", "index": block.index, "content_block": content}),
            out,
        );
    }

    fn extend_block(&mut self, block: &Block, more: &str, out: &mut String) {
        let delta = match block.kind {
            BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": more}),
            BlockKind::Text => json!({"type": "text_delta", "text": more}),
            BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": more}),
        };
        write_delta(block, delta, out);
    }

    fn end_block(&mut self, block: &Block, out: &mut String) {
        if block.kind == BlockKind::Reasoning {
            write_delta(block, json!({"type": "signature_delta", "signature": SIGNATURE}), out);
        }
        write_event(&json!({"type": "content_block_stop", "index": block.index}), out);
    }

    fn close(&mut self, record: &Record, out: &mut String) {
        let usage = usage_json(record.usage.as_ref());
        write_event(&json!({"type": "message_delta", "delta": StopReason::of(record), "usage": usage}), out);
        write_event(&json!({"type": "message_stop"}), out);
    }

    fn fail(&mut self, failure: &Failure, out: &mut String) {
        write_event(&error_json(failure), out);
    }

    fn keep_alive(&mut self, out: &mut String) {
        write_event(&json!({"type": "ping"}), out);
    }
}
