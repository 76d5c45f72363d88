//! Writes a response, whole or as events.

use std::{collections::HashMap, time::UNIX_EPOCH};

use serde_json::{Map, Value, json};
use truetoken_turn::{Finish, Record, Usage, fresh_id};

use super::{
    OWN_REASONING_PREFIX, Responses, logprobs,
    tools::{CUSTOM_ARGUMENT, DeclaredTool, ToolKind},
};
use crate::{
    api::{
        Api,
        blocks::{Block, BlockEncoder, BlockKind, write_event},
    },
    failure::Failure,
};

/// What a request says about its response.
pub(crate) struct ReplyOptions {
    /// The request's fields that are repeated.
    pub(super) settings: Map<String, Value>,
    /// What each function stands for.
    pub(super) tools: HashMap<String, DeclaredTool>,
    /// Whether reasoning goes into `content` as well as `summary`.
    pub(super) includes_reasoning_content: bool,
    /// Whether reasoning also goes into `encrypted_content`.
    pub(super) includes_encrypted_content: bool,
    pub(super) includes_logprobs: bool,
}

/// How an item that holds one part of text is streamed.
struct TextLayout {
    /// The part's `type`, and what the events of its text are named after.
    part: &'static str,
    text_events: &'static str,
    /// What the events of the part are named after, and the field by which events point at it.
    part_events: &'static str,
    index: &'static str,
}

const ANSWER: TextLayout = TextLayout {
    part: "output_text",
    text_events: "output_text",
    part_events: "content_part",
    index: "content_index",
};

/// Reasoning is streamed as a summary, whose events all clients know. Those of its `content` are
/// `response.reasoning.*` to Open Responses (2026-10-23), but `response.reasoning_text.*` to Codex and OpenAI's SDKs.
const SUMMARY: TextLayout = TextLayout {
    part: "summary_text",
    text_events: "reasoning_summary_text",
    part_events: "reasoning_summary_part",
    index: "summary_index",
};

/// What a block is in this API.
enum ItemKind {
    Text(&'static TextLayout),
    Call(ToolKind),
}

pub(super) struct ResponsesEncoder {
    options: ReplyOptions,
    /// What makes the ids of this response and its items unique.
    id_stem: String,
    model: String,
    created_at: u64,
    events_sent: u64,
    /// Empty until the turn has ended.
    answer_logprobs: Vec<Value>,
    /// The index of the last block, once the turn is known to be cut.
    cut_block: Option<usize>,
}

impl ResponsesEncoder {
    pub(super) fn new(options: ReplyOptions, model: &str) -> Self {
        Self {
            options,
            id_stem: fresh_id(""),
            model: model.into(),
            created_at: seconds_now(),
            events_sent: 0,
            answer_logprobs: Vec::new(),
            cut_block: None,
        }
    }

    pub(super) fn whole(mut self, record: &Record) -> Value {
        self.read_record(record);
        self.finished_response(record)
    }

    /// The response, with no output yet.
    fn response(&self, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", self.id_stem), "object": "response", "created_at": self.created_at,
            "model": self.model, "status": status, "error": null, "incomplete_details": null,
            "output": [], "usage": null, "completed_at": null,
        });
        for (name, value) in &self.options.settings {
            response[name] = value.clone();
        }
        response
    }

    fn finished_response(&self, record: &Record) -> Value {
        let mut response;
        if let Some(reason) = incomplete_reason(record) {
            response = self.response("incomplete");
            response["incomplete_details"] = json!({"reason": reason});
        } else {
            response = self.response("completed");
            response["completed_at"] = seconds_now().into();
        }
        response["output"] =
            Block::all_of(&record.message).iter().map(|block| self.item_json(block)).collect();
        response["usage"] = record.usage.as_ref().map(usage_json).into();
        response
    }

    fn item_kind(&self, block: &Block) -> ItemKind {
        match &block.kind {
            BlockKind::Text => ItemKind::Text(&ANSWER),
            BlockKind::Reasoning => ItemKind::Text(&SUMMARY),
            BlockKind::Call { name, .. } => {
                ItemKind::Call(self.options.tools.get(name).map_or(ToolKind::Function, |tool| tool.kind))
            }
        }
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match self.item_kind(block) {
            ItemKind::Text(_) if block.kind == BlockKind::Text => "msg",
            ItemKind::Text(_) => "rs",
            ItemKind::Call(ToolKind::Function) => "fc",
            ItemKind::Call(ToolKind::Custom) => "ctc",
            ItemKind::Call(ToolKind::Search) => "tsc",
        };
        format!("{prefix}_{}{}", self.id_stem, block.index)
    }

    fn item_status(&self, block: &Block) -> &'static str {
        if block.text.is_empty() {
            "in_progress"
        } else if self.cut_block == Some(block.index) {
            "incomplete"
        } else {
            "completed"
        }
    }

    /// The part of text, as far as the block has come.
    fn part_json(&self, block: &Block, layout: &TextLayout) -> Value {
        let mut part = json!({"type": layout.part, "text": block.text});
        if block.kind == BlockKind::Text {
            part["annotations"] = json!([]);
            part["logprobs"] = json!(self.answer_logprobs);
        }
        part
    }

    /// An item's list of parts, which is empty until it has text.
    fn parts_json(&self, block: &Block, layout: &TextLayout) -> Vec<Value> {
        if block.text.is_empty() { Vec::new() } else { vec![self.part_json(block, layout)] }
    }

    /// The item at its beginning, when the block is empty, or at its end.
    fn item_json(&self, block: &Block) -> Value {
        let text = block.text.as_str();
        let mut item = match self.item_kind(block) {
            ItemKind::Text(layout) if block.kind == BlockKind::Text => {
                json!({"type": "message", "role": "assistant", "content": self.parts_json(block, layout)})
            }
            ItemKind::Text(layout) => json!({"type": "reasoning", "summary": self.parts_json(block, layout)}),
            ItemKind::Call(ToolKind::Function) => json!({"type": "function_call", "arguments": text}),
            ItemKind::Call(ToolKind::Custom) => {
                json!({"type": "custom_tool_call", "input": custom_input(text)})
            }
            ItemKind::Call(ToolKind::Search) => {
                let arguments = serde_json::from_str(text).unwrap_or(json!({}));
                json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
            }
        };
        item["id"] = self.item_id(block).into();
        item["status"] = self.item_status(block).into();
        match &block.kind {
            BlockKind::Reasoning if !text.is_empty() => {
                if self.options.includes_reasoning_content {
                    item["content"] = json!([{"type": "reasoning_text", "text": text}]);
                }
                if self.options.includes_encrypted_content {
                    item["encrypted_content"] = format!("{OWN_REASONING_PREFIX}{text}").into();
                }
            }
            BlockKind::Call { id, name } => {
                let tool = self.options.tools.get(name);
                item["call_id"] = id.as_str().into();
                item["name"] = tool.map_or(name, |tool| &tool.name).as_str().into();
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
                    item["namespace"] = namespace.into();
                }
            }
            _ => {}
        }
        item
    }

    fn write(&mut self, name: &str, mut event: Value, out: &mut String) {
        event["type"] = name.into();
        event["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        write_event(&event, out);
    }

    /// Writes the event `response.{subject}.{verb}` about a block's item.
    fn write_item_event(
        &mut self,
        block: &Block,
        subject: &str,
        verb: &str,
        mut event: Value,
        out: &mut String,
    ) {
        event["item_id"] = self.item_id(block).into();
        event["output_index"] = block.index.into();
        self.write(&format!("response.{subject}.{verb}"), event, out);
    }

    fn write_item(&mut self, block: &Block, verb: &str, out: &mut String) {
        let event = json!({"output_index": block.index, "item": self.item_json(block)});
        self.write(&format!("response.output_item.{verb}"), event, out);
    }

    fn write_part(&mut self, block: &Block, layout: &TextLayout, verb: &str, out: &mut String) {
        let event = json!({layout.index: 0, "part": self.part_json(block, layout)});
        self.write_item_event(block, layout.part_events, verb, event, out);
    }

    /// Writes an event about the text of a part.
    fn write_text(
        &mut self,
        block: &Block,
        layout: &TextLayout,
        verb: &str,
        mut event: Value,
        out: &mut String,
    ) {
        event[layout.index] = 0.into();
        if block.kind == BlockKind::Text {
            event["logprobs"] = json!(self.answer_logprobs);
        }
        self.write_item_event(block, layout.text_events, verb, event, out);
    }

    /// Writes the event that is named after the response's status.
    fn write_status(&mut self, response: Value, out: &mut String) {
        let name = format!("response.{}", response["status"].as_str().unwrap_or_default());
        self.write(&name, json!({"response": response}), out);
    }
}

impl BlockEncoder for ResponsesEncoder {
    fn open(&mut self, _: Option<usize>, out: &mut String) {
        self.write("response.created", json!({"response": self.response("in_progress")}), out);
        self.keep_alive(out);
    }

    /// A recovery can replace tokens, so their log-probabilities are known only at the end.
    fn ends_answer_with_record(&self) -> bool {
        self.options.includes_logprobs
    }

    fn read_record(&mut self, record: &Record) {
        self.answer_logprobs = logprobs::of_answer(record);
        if incomplete_reason(record).is_some() {
            self.cut_block = Block::all_of(&record.message).last().map(|block| block.index);
        }
    }

    fn begin_block(&mut self, block: &Block, out: &mut String) {
        self.write_item(block, "added", out);
        if let ItemKind::Text(layout) = self.item_kind(block) {
            self.write_part(block, layout, "added", out);
        }
    }

    fn extend_block(&mut self, block: &Block, more: &str, out: &mut String) {
        let event = json!({"delta": more});
        match self.item_kind(block) {
            ItemKind::Text(layout) => self.write_text(block, layout, "delta", event, out),
            ItemKind::Call(ToolKind::Function) => {
                self.write_item_event(block, "function_call_arguments", "delta", event, out);
            }
            // These need the whole JSON.
            ItemKind::Call(ToolKind::Custom | ToolKind::Search) => {}
        }
    }

    fn end_block(&mut self, block: &Block, out: &mut String) {
        match self.item_kind(block) {
            ItemKind::Text(layout) => {
                if block.kind == BlockKind::Text && !self.answer_logprobs.is_empty() {
                    // For the clients that gather log-probabilities from deltas.
                    self.write_text(block, layout, "delta", json!({"delta": ""}), out);
                }
                self.write_text(block, layout, "done", json!({"text": block.text}), out);
                self.write_part(block, layout, "done", out);
            }
            ItemKind::Call(ToolKind::Function) => {
                let event = json!({"arguments": block.text});
                self.write_item_event(block, "function_call_arguments", "done", event, out);
            }
            ItemKind::Call(ToolKind::Custom) => {
                let input = custom_input(&block.text);
                self.write_item_event(block, "custom_tool_call_input", "delta", json!({"delta": input}), out);
                self.write_item_event(block, "custom_tool_call_input", "done", json!({"input": input}), out);
            }
            ItemKind::Call(ToolKind::Search) => {}
        }
        self.write_item(block, "done", out);
    }

    fn close(&mut self, record: &Record, out: &mut String) {
        self.write_status(self.finished_response(record), out);
    }

    /// OpenAI's SDKs raise only on an event with an `error` inside, and Codex acts only on `response.failed`.
    fn fail(&mut self, failure: &Failure, out: &mut String) {
        let mut event = Responses::error_json(failure);
        let mut response = self.response("failed");
        response["error"] = event["error"].clone();
        for name in ["code", "message", "param"] {
            event[name] = response["error"][name].clone();
        }
        self.write("error", event, out);
        self.write_status(response, out);
    }

    /// Codex's idle timer counts events, and so a comment would not do.
    fn keep_alive(&mut self, out: &mut String) {
        self.write_status(self.response("in_progress"), out);
    }

    /// Only from `response.failed` does Codex learn that it has to compact.
    fn reports_in_stream(failure: &Failure) -> bool {
        failure.is_context_overflow()
    }
}

fn incomplete_reason(record: &Record) -> Option<&'static str> {
    match record.finish {
        Finish::Length => Some("max_output_tokens"),
        Finish::ContentFilter => Some("content_filter"),
        _ => None,
    }
}

fn seconds_now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A custom tool's text. Arguments that lack it are passed as they are, so that the client can tell the model.
fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_ARGUMENT].as_str().unwrap_or(arguments).into()
}

fn usage_json(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens().unwrap_or(0), "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens().unwrap_or(0)},
        "total_tokens": usage.prompt_tokens.saturating_add(usage.completion_tokens),
    })
}
