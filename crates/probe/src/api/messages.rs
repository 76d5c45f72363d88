//! Anthropic's Messages API, read as its SDK and Claude Code read it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use truetoken_codec::{Message, Role, ToolCall};
use truetoken_turn::Exchange;

use super::{Frames, Opening, list, text, usage};

/// The least budget that the API takes. The limit on the turn must be above it.
const THINKING_BUDGET: usize = 1024;

pub(super) fn first_request(opening: &Opening<'_>) -> Value {
    let question = json!([{"type": "text", "text": opening.text_of(Role::User)}]);
    let mut body = json!({
        "model": opening.model,
        "max_tokens": opening.max_tokens,
        "messages": [{"role": "user", "content": question}],
    });
    if let Some(system) = opening.text_of(Role::System) {
        body["system"] = json!([{"type": "text", "text": system}]);
    }
    if !opening.conversation.tools.is_empty() {
        body["tools"] = opening.functions().map(tool).collect();
    }
    if opening.thinks {
        body["thinking"] = json!({"type": "enabled", "budget_tokens": THINKING_BUDGET});
        body["max_tokens"] = opening.max_tokens.max(THINKING_BUDGET + 1).into();
    }
    body
}

fn tool(function: &Value) -> Value {
    json!({
        "name": function["name"],
        "description": function["description"],
        "input_schema": function["parameters"],
    })
}

pub(super) fn round(blocks: &[Value], results: &[Message]) -> Vec<Value> {
    let results: Value = results.iter().map(result_block).collect();
    vec![json!({"role": "assistant", "content": blocks}), json!({"role": "user", "content": results})]
}

fn result_block(result: &Message) -> Value {
    json!({"type": "tool_result", "tool_use_id": result.tool_call_id, "content": result.text()})
}

pub(super) fn read(exchange: &mut Exchange) -> Frames {
    let mut reader = Reader::default();
    if exchange.is_stream {
        reader.read_stream(exchange);
    } else {
        reader.read_whole(exchange.events.first().unwrap_or(&Value::Null));
    }
    reader.finish(exchange)
}

#[derive(Default)]
struct Reader {
    blocks: Vec<Block>,
    /// The indices of the blocks that have started and not stopped.
    open: BTreeSet<usize>,
    stop_reason: Option<String>,
    counts: Map<String, Value>,
    frames: Frames,
}

struct Block {
    fields: Value,
    /// A call's arguments, as far as they have been streamed.
    partial_json: String,
}

impl Reader {
    fn read_whole(&mut self, message: &Value) {
        if message["type"] != "message" || !message["content"].is_array() {
            self.frames.note("the reply is no `message` with a list as its `content`");
        }
        self.blocks = list(&message["content"]).iter().filter_map(Block::new).collect();
        self.read_ending(message, &message["usage"]);
    }

    fn read_stream(&mut self, exchange: &Exchange) {
        if !exchange.transcript.lines().any(|line| line.starts_with("event:")) {
            self.frames.note("the events have no `event:` line, so the SDK skips them");
        }
        let mut kinds =
            exchange.events.iter().map(|event| text(&event["type"])).filter(|&kind| kind != "ping");
        if kinds.next() != Some("message_start") {
            self.frames.note("the stream does not begin with `message_start`");
        }
        for event in &exchange.events {
            self.read_event(event);
        }
        if let Some(index) = self.open.first() {
            self.frames.note(format!("block {index} gets no `content_block_stop`"));
        }
        if !kinds.any(|kind| kind == "message_stop") {
            self.frames.note("the stream has no `message_stop`");
        }
    }

    fn read_event(&mut self, event: &Value) {
        let index = event["index"].as_u64().and_then(|index| usize::try_from(index).ok());
        match text(&event["type"]) {
            "message_start" => self.read_ending(&event["message"], &event["message"]["usage"]),
            "message_delta" => self.read_ending(&event["delta"], &event["usage"]),
            "content_block_start" => self.start_block(index, &event["content_block"]),
            "content_block_delta" => match index.and_then(|index| self.blocks.get_mut(index)) {
                Some(block) => block.add(&event["delta"]),
                None => self.frames.note("a delta belongs to no block that has started"),
            },
            "content_block_stop" => _ = index.map(|index| self.open.remove(&index)),
            _ => {}
        }
    }

    /// The SDK appends each block to a list, and looks a delta's index up in that.
    fn start_block(&mut self, index: Option<usize>, fields: &Value) {
        let place = self.blocks.len();
        match Block::new(fields).filter(|_| index == Some(place)) {
            Some(block) => {
                self.blocks.push(block);
                self.open.insert(place);
            }
            None => self.frames.note(format!("block {place} starts under another index, or without content")),
        }
    }

    fn read_ending(&mut self, message: &Value, counts: &Value) {
        if let Some(reason) = message["stop_reason"].as_str() {
            self.stop_reason = Some(reason.into());
        }
        let counts = counts.as_object().into_iter().flatten().filter(|(_, count)| count.is_number());
        self.counts.extend(counts.map(|(name, count)| (name.clone(), count.clone())));
    }

    fn finish(mut self, exchange: &mut Exchange) -> Frames {
        let mut message = Message::new(Role::Assistant, joined(&self.blocks, "text"));
        message.reasoning = Some(joined(&self.blocks, "thinking")).filter(|reasoning| !reasoning.is_empty());
        message.tool_calls = self.blocks.iter().filter_map(Block::call).collect();
        if message.tool_calls.iter().any(|call| call.id.is_empty()) {
            self.frames.note("a `tool_use` block has no id");
        }
        let finish = match self.stop_reason.as_deref() {
            Some("tool_use") => "tool_calls",
            Some("end_turn" | "stop_sequence") => "stop",
            Some("max_tokens" | "model_context_window_exceeded") => "length",
            Some("refusal") => "content_filter",
            _ => {
                self.frames.note("the turn has no standard `stop_reason`");
                ""
            }
        };
        if matches!((finish, message.tool_calls.as_slice()), ("stop", [_, ..]) | ("tool_calls", [])) {
            self.frames.note("`stop_reason` disagrees with the `tool_use` blocks");
        }
        exchange.usage = usage(&self.counts.into());
        if exchange.usage.is_none() {
            self.frames.note("`usage` lacks `input_tokens` or `output_tokens`");
        }
        exchange.message = message;
        exchange.finish_reason = Some(finish.into());
        self.frames.items = self.blocks.into_iter().map(Block::into_json).collect();
        self.frames
    }
}

/// The text of the blocks of this type, which is also the name of their field.
fn joined(blocks: &[Block], kind: &str) -> String {
    blocks
        .iter()
        .filter(|block| block.fields["type"] == kind)
        .map(|block| text(&block.fields[kind]))
        .collect()
}

impl Block {
    fn new(fields: &Value) -> Option<Self> {
        fields.is_object().then(|| Self { fields: fields.clone(), partial_json: String::new() })
    }

    fn add(&mut self, delta: &Value) {
        self.partial_json += text(&delta["partial_json"]);
        for name in ["text", "thinking", "signature"] {
            let Some(piece) = delta[name].as_str() else { continue };
            match &mut self.fields[name] {
                Value::String(so_far) => so_far.push_str(piece),
                absent => *absent = piece.into(),
            }
        }
    }

    fn call(&self) -> Option<ToolCall> {
        if self.fields["type"] != "tool_use" {
            return None;
        }
        let was_streamed = !self.partial_json.is_empty();
        Some(ToolCall {
            id: text(&self.fields["id"]).into(),
            name: text(&self.fields["name"]).into(),
            arguments: if was_streamed {
                self.partial_json.clone()
            } else {
                self.fields["input"].to_string()
            },
        })
    }

    fn into_json(mut self) -> Value {
        if let Ok(input) = serde_json::from_str(&self.partial_json) {
            self.fields["input"] = input;
        }
        self.fields
    }
}
