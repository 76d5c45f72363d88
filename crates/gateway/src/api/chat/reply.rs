//! Writes a chat reply, whole or as the one stream shape that all clients read.

use std::{fmt::Write, time::UNIX_EPOCH};

use serde_json::{Map, Value, json};
use truetoken_codec::ToolCall;
use truetoken_turn::{Event, Record, fresh_id};

use crate::{failure::Failure, stream::StreamEncoder};

/// What follows the delta in every chunk but the last.
const CHUNK_END: &str = ",\"finish_reason\":null}]}\n\n";

pub(super) fn error_json(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        401 => "authentication_error",
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        _ => "server_error",
    };
    json!({"error": {"message": failure.message(), "type": kind, "param": failure.param, "code": failure.code}})
}

/// Where a stream gives its usage.
pub(crate) enum StreamUsage {
    /// In a chunk without choices, as the client asked.
    OwnChunk,
    /// Beside the finish reason, since a client that did not ask for usage may take `choices[0]` of every chunk.
    InLastChunk,
    Omitted,
}

pub(super) struct ChatEncoder {
    /// The fields that every chunk repeats.
    envelope: Value,
    /// A chunk's event up to its delta, written once since only the delta changes from token to token.
    chunk_start: String,
    usage: StreamUsage,
    calls_begun: usize,
}

impl ChatEncoder {
    pub(super) fn new(model: &str, usage: StreamUsage) -> Self {
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let id = fresh_id("chatcmpl-");
        let envelope =
            json!({"id": id, "object": "chat.completion.chunk", "created": created, "model": model});
        let mut chunk_start = format!("data: {envelope}");
        // The choices go in place of the closing brace.
        chunk_start.pop();
        chunk_start.push_str(r#","choices":[{"index":0,"delta":"#);
        Self { envelope, chunk_start, usage, calls_begun: 0 }
    }

    pub(super) fn whole(&self, record: Record) -> Value {
        let Record { message, extras, .. } = record;
        let text = message.text();
        let content = (!text.is_empty() || message.tool_calls.is_empty()).then_some(text);
        let mut fields = json!({"role": "assistant", "content": content});
        if let Some(reasoning) = message.reasoning {
            fields["reasoning_content"] = reasoning.into();
        }
        if !message.tool_calls.is_empty() {
            fields["tool_calls"] = message.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        add_fields(&mut fields, extras.message);
        let mut choice = json!({"index": 0, "message": fields, "finish_reason": record.finish.name()});
        add_fields(&mut choice, extras.choice);
        let mut reply = self.with_choices(vec![choice]);
        reply["object"] = "chat.completion".into();
        if let Some(usage) = record.usage {
            reply["usage"] = usage.to_json();
        }
        add_fields(&mut reply, extras.reply);
        reply
    }

    fn with_choices(&self, choices: Vec<Value>) -> Value {
        let mut reply = self.envelope.clone();
        reply["choices"] = choices.into();
        reply
    }

    fn write_delta(&self, delta: &Value, out: &mut String) {
        _ = write!(out, "{}{delta}{CHUNK_END}", self.chunk_start);
    }

    /// This runs for every token, so it builds no JSON tree.
    fn write_text(&self, field: &str, text: &str, out: &mut String) {
        let text = serde_json::to_string(text).unwrap_or_default();
        let parts = [&self.chunk_start, "{\"", field, "\":", &text, "}", CHUNK_END];
        out.reserve(parts.iter().map(|part| part.len()).sum());
        out.extend(parts);
    }

    fn write_end(&self, record: Record, out: &mut String) {
        let extras = record.extras;
        let mut choice = json!({"index": 0, "delta": extras.message, "finish_reason": record.finish.name()});
        add_fields(&mut choice, extras.choice);
        let mut last = self.with_choices(vec![choice]);
        add_fields(&mut last, extras.reply);
        if let Some(usage) = record.usage {
            match self.usage {
                StreamUsage::OwnChunk => {
                    write_event(&last, out);
                    last = self.with_choices(Vec::new());
                    last["usage"] = usage.to_json();
                }
                StreamUsage::InLastChunk => last["usage"] = usage.to_json(),
                StreamUsage::Omitted => {}
            }
        }
        write_event(&last, out);
        out.push_str("data: [DONE]\n\n");
    }
}

impl StreamEncoder for ChatEncoder {
    fn open(&mut self, _: Option<usize>, out: &mut String) {
        self.write_delta(&json!({"role": "assistant"}), out);
    }

    fn encode(&mut self, event: Event, out: &mut String) {
        match event {
            Event::Reasoning(text) => self.write_text("reasoning_content", &text, out),
            Event::Content(text) => self.write_text("content", &text, out),
            Event::Call(call) => {
                let mut call = call.to_json();
                call["index"] = self.calls_begun.into();
                self.calls_begun += 1;
                self.write_delta(&json!({"tool_calls": [call]}), out);
            }
            Event::Arguments(text) => {
                let more =
                    json!({"index": self.calls_begun.saturating_sub(1), "function": {"arguments": text}});
                self.write_delta(&json!({"tool_calls": [more]}), out);
            }
            Event::Done(record) => self.write_end(*record, out),
            _ => {}
        }
    }

    /// No `[DONE]` follows, which a client that skips errors would take for a normal end.
    fn fail(&mut self, failure: &Failure, out: &mut String) {
        write_event(&error_json(failure), out);
    }
}

fn write_event(data: &Value, out: &mut String) {
    _ = write!(out, "data: {data}\n\n");
}

fn add_fields(object: &mut Value, fields: Map<String, Value>) {
    for (name, value) in fields {
        object[name] = value;
    }
}
