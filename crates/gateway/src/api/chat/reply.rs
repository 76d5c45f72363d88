//! Writes a chat reply, whole or as the one stream shape that all clients read.

use std::{fmt::Write, time::UNIX_EPOCH};

use serde_json::{Map, Value, json};
use truetoken_codec::ToolCall;
use truetoken_turn::Record;

use crate::{
    failure::Failure,
    stream::Wording,
    turn::{Step, fresh_id},
};

/// What follows the delta in every chunk but the last.
const CHUNK_END: &str = ",\"finish_reason\":null}]}\n\n";

pub(crate) fn error_json(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        401 => "authentication_error",
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        _ => "server_error",
    };
    json!({"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}})
}

pub(super) struct Reply {
    /// The fields that every chunk repeats.
    envelope: Value,
    /// A chunk's event up to its delta, written once since only the delta changes from token to token.
    chunk_start: String,
    include_usage: Option<bool>,
    calls_begun: usize,
}

impl Reply {
    pub(super) fn new(model: &str, include_usage: Option<bool>) -> Self {
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let envelope = json!({"id": fresh_id("chatcmpl-"), "object": "chat.completion.chunk", "created": created, "model": model});
        let fields = envelope.to_string();
        let chunk_start = format!(r#"data: {},"choices":[{{"index":0,"delta":"#, &fields[..fields.len() - 1]);
        Self { envelope, chunk_start, include_usage, calls_begun: 0 }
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
        let choice = json!({"index": 0, "message": with(fields, extras.message), "finish_reason": record.finish.name()});
        let mut reply = self.with_choices(vec![with(choice, extras.choice)]);
        reply["object"] = "chat.completion".into();
        if let Some(usage) = record.usage {
            reply["usage"] = usage.to_json();
        }
        with(reply, extras.reply)
    }

    fn with_choices(&self, choices: Vec<Value>) -> Value {
        let mut reply = self.envelope.clone();
        reply["choices"] = choices.into();
        reply
    }

    fn write_delta(&self, delta: &Value, events: &mut String) {
        _ = write!(events, "{}{delta}{CHUNK_END}", self.chunk_start);
    }

    /// This runs for every token, so it builds no JSON tree.
    fn write_text(&self, field: &str, text: &str, events: &mut String) {
        let text = serde_json::to_string(text).unwrap_or_default();
        let parts = [&self.chunk_start, "{\"", field, "\":", &text, "}", CHUNK_END];
        events.reserve(parts.iter().map(|part| part.len()).sum());
        events.extend(parts);
    }

    fn write_end(&self, record: Record, events: &mut String) {
        let choice =
            json!({"index": 0, "delta": record.extras.message, "finish_reason": record.finish.name()});
        let mut last = with(self.with_choices(vec![with(choice, record.extras.choice)]), record.extras.reply);
        if let Some(usage) = record.usage.filter(|_| self.include_usage != Some(false)) {
            // A client that did not ask for usage may take `choices[0]` of every chunk.
            if self.include_usage.is_some() {
                write_event(&std::mem::replace(&mut last, self.with_choices(Vec::new())), events);
            }
            last["usage"] = usage.to_json();
        }
        write_event(&last, events);
        events.push_str("data: [DONE]\n\n");
    }
}

impl Wording for Reply {
    fn open(&mut self, events: &mut String) {
        self.write_delta(&json!({"role": "assistant"}), events);
    }

    fn step(&mut self, step: Step, events: &mut String) {
        match step {
            Step::Reasoning(text) => self.write_text("reasoning_content", &text, events),
            Step::Content(text) => self.write_text("content", &text, events),
            Step::Call(call) => {
                let mut call = call.to_json();
                call["index"] = self.calls_begun.into();
                self.calls_begun += 1;
                self.write_delta(&json!({"tool_calls": [call]}), events);
            }
            Step::Arguments(text) => {
                let more =
                    json!({"index": self.calls_begun.saturating_sub(1), "function": {"arguments": text}});
                self.write_delta(&json!({"tool_calls": [more]}), events);
            }
            Step::Done(record) => self.write_end(*record, events),
        }
    }

    /// No `[DONE]` follows, which a client that skips errors would take for a normal end.
    fn fail(&mut self, failure: &Failure, events: &mut String) {
        write_event(&error_json(failure), events);
    }
}

fn write_event(data: &Value, events: &mut String) {
    _ = write!(events, "data: {data}\n\n");
}

fn with(mut object: Value, extra: Map<String, Value>) -> Value {
    extra.into_iter().for_each(|(name, value)| object[name] = value);
    object
}
