//! Writes a response, whole or as events.

use std::{collections::HashMap, time::UNIX_EPOCH};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::{Map, Value, json};
use truetoken_turn::{Finish, Record, Usage};

use super::{
    OWN_REASONING,
    tools::{CUSTOM_ARGUMENT, Origin, ToolKind},
};
use crate::{
    api::{
        blocks::{Block, BlockWording, Kind, write_event},
        chat,
    },
    failure::Failure,
    turn::fresh_id,
};

/// What a request says about its response.
pub(crate) struct Form {
    /// The request's fields that are repeated.
    pub(super) settings: Map<String, Value>,
    /// What each function stands for.
    pub(super) tools: HashMap<String, Origin>,
    /// Whether reasoning goes into `summary`, which is all that many clients show, rather than `content`.
    pub(super) reasons_in_summary: bool,
    /// Whether reasoning also goes into `encrypted_content`.
    pub(super) seals_reasoning: bool,
}

/// How an item that holds one part of text is streamed.
struct Prose {
    /// The part's `type`, and what the events of its text are named after.
    part: &'static str,
    text_events: &'static str,
    /// What the events of the part are named after, and the field by which events point at it.
    part_events: &'static str,
    index: &'static str,
}

const ANSWER: Prose = Prose {
    part: "output_text",
    text_events: "output_text",
    part_events: "content_part",
    index: "content_index",
};
const REASONING: Prose = Prose { part: "reasoning_text", text_events: "reasoning_text", ..ANSWER };
const SUMMARY: Prose = Prose {
    part: "summary_text",
    text_events: "reasoning_summary_text",
    part_events: "reasoning_summary_part",
    index: "summary_index",
};

impl Prose {
    fn part(&self, text: &str) -> Value {
        let mut part = json!({"type": self.part, "text": text});
        if self.part == ANSWER.part {
            part["annotations"] = json!([]);
        }
        part
    }

    /// The fields of an event about the text, which it holds under `name`.
    fn text(&self, name: &str, text: &str) -> Value {
        let mut fields = json!({self.index: 0, name: text});
        if self.part == ANSWER.part {
            fields["logprobs"] = json!([]);
        }
        fields
    }
}

/// What a block is in this API.
enum Item {
    Prose(&'static Prose),
    Call(ToolKind),
}

pub(super) struct Reply {
    form: Form,
    /// What makes the ids of this response and its items unique.
    stem: String,
    model: String,
    created_at: u64,
    events_sent: u64,
}

impl Reply {
    pub(super) fn new(form: Form, model: &str) -> Self {
        let created_at = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { form, stem: fresh_id(""), model: model.into(), created_at, events_sent: 0 }
    }

    /// The response, with no output yet.
    fn response(&self, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", self.stem), "object": "response", "created_at": self.created_at,
            "model": self.model, "status": status, "error": null, "incomplete_details": null,
            "output": [], "usage": null, "store": false,
        });
        self.form.settings.iter().for_each(|(name, value)| response[name] = value.clone());
        response
    }

    fn finished(&self, record: &Record) -> Value {
        let cut_by = match record.finish {
            Finish::Length => Some("max_output_tokens"),
            Finish::ContentFilter => Some("content_filter"),
            _ => None,
        };
        let mut response = self.response(if cut_by.is_some() { "incomplete" } else { "completed" });
        response["incomplete_details"] = cut_by.map(|reason| json!({"reason": reason})).into();
        response["output"] = Block::all_of(&record.message).map(|block| self.item_json(&block)).collect();
        response["usage"] = record.usage.as_ref().map(usage_json).into();
        response
    }

    fn item(&self, block: &Block) -> Item {
        match &block.kind {
            Kind::Text => Item::Prose(&ANSWER),
            Kind::Reasoning => Item::Prose(if self.form.reasons_in_summary { &SUMMARY } else { &REASONING }),
            Kind::Call { name, .. } => {
                Item::Call(self.form.tools.get(name).map_or(ToolKind::Function, |origin| origin.kind))
            }
        }
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match self.item(block) {
            Item::Prose(_) if block.kind == Kind::Text => "msg",
            Item::Prose(_) => "rs",
            Item::Call(ToolKind::Function) => "fc",
            Item::Call(ToolKind::Custom) => "ctc",
            Item::Call(ToolKind::Search) => "tsc",
        };
        format!("{prefix}_{}{}", self.stem, block.index)
    }

    /// The item at its beginning, when the block is empty, or at its end.
    fn item_json(&self, block: &Block) -> Value {
        let (text, has_ended) = (block.text.as_str(), !block.text.is_empty());
        let parts = |prose: &Prose| Vec::from_iter(has_ended.then(|| prose.part(text)));
        let mut item = match self.item(block) {
            Item::Prose(prose) if block.kind == Kind::Text => {
                json!({"type": "message", "role": "assistant", "content": parts(prose)})
            }
            Item::Prose(prose) if self.form.reasons_in_summary => {
                json!({"type": "reasoning", "summary": parts(prose)})
            }
            Item::Prose(prose) => json!({"type": "reasoning", "summary": [], "content": parts(prose)}),
            Item::Call(ToolKind::Function) => json!({"type": "function_call", "arguments": text}),
            Item::Call(ToolKind::Custom) => json!({"type": "custom_tool_call", "input": custom_input(text)}),
            Item::Call(ToolKind::Search) => {
                let arguments = serde_json::from_str(text).unwrap_or(json!({}));
                json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
            }
        };
        item["id"] = self.item_id(block).into();
        item["status"] = if has_ended { "completed" } else { "in_progress" }.into();
        match &block.kind {
            Kind::Reasoning if self.form.seals_reasoning && has_ended => {
                item["encrypted_content"] = format!("{OWN_REASONING}{text}").into();
            }
            Kind::Call { id, name } => {
                let origin = self.form.tools.get(name);
                item["call_id"] = id.as_str().into();
                item["name"] = origin.map_or(name, |origin| &origin.name).as_str().into();
                if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
                    item["namespace"] = namespace.into();
                }
            }
            _ => {}
        }
        item
    }

    fn write(&mut self, name: &str, mut event: Value, events: &mut String) {
        event["type"] = name.into();
        event["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        write_event(&event, events);
    }

    /// Writes the event `response.{subject}.{verb}` about a block's item.
    fn write_about(
        &mut self,
        block: &Block,
        [subject, verb]: [&str; 2],
        mut event: Value,
        events: &mut String,
    ) {
        event["item_id"] = self.item_id(block).into();
        event["output_index"] = block.index.into();
        self.write(&format!("response.{subject}.{verb}"), event, events);
    }

    fn write_item(&mut self, block: &Block, verb: &str, events: &mut String) {
        let event = json!({"output_index": block.index, "item": self.item_json(block)});
        self.write(&format!("response.output_item.{verb}"), event, events);
    }

    fn write_part(&mut self, block: &Block, prose: &Prose, verb: &str, events: &mut String) {
        let event = json!({prose.index: 0, "part": prose.part(&block.text)});
        self.write_about(block, [prose.part_events, verb], event, events);
    }

    /// Writes the event that is named after the response's status.
    fn write_status(&mut self, response: Value, events: &mut String) {
        let name = format!("response.{}", response["status"].as_str().unwrap_or_default());
        self.write(&name, json!({"response": response}), events);
    }
}

impl BlockWording for Reply {
    fn whole(self, record: &Record) -> Response {
        Json(self.finished(record)).into_response()
    }

    fn open(&mut self, events: &mut String) {
        self.write("response.created", json!({"response": self.response("in_progress")}), events);
        self.keep_alive(events);
    }

    fn begin_block(&mut self, block: &Block, events: &mut String) {
        self.write_item(block, "added", events);
        if let Item::Prose(prose) = self.item(block) {
            self.write_part(block, prose, "added", events);
        }
    }

    fn extend_block(&mut self, block: &Block, more: &str, events: &mut String) {
        let (subject, event) = match self.item(block) {
            Item::Prose(prose) => (prose.text_events, prose.text("delta", more)),
            Item::Call(ToolKind::Function) => ("function_call_arguments", json!({"delta": more})),
            // These need the whole JSON.
            Item::Call(ToolKind::Custom | ToolKind::Search) => return,
        };
        self.write_about(block, [subject, "delta"], event, events);
    }

    fn end_block(&mut self, block: &Block, events: &mut String) {
        match self.item(block) {
            Item::Prose(prose) => {
                self.write_about(block, [prose.text_events, "done"], prose.text("text", &block.text), events);
                self.write_part(block, prose, "done", events);
            }
            Item::Call(ToolKind::Function) => {
                let event = json!({"arguments": block.text});
                self.write_about(block, ["function_call_arguments", "done"], event, events);
            }
            Item::Call(ToolKind::Custom) => {
                let input = custom_input(&block.text);
                self.write_about(block, ["custom_tool_call_input", "delta"], json!({"delta": input}), events);
                self.write_about(block, ["custom_tool_call_input", "done"], json!({"input": input}), events);
            }
            Item::Call(ToolKind::Search) => {}
        }
        self.write_item(block, "done", events);
    }

    fn close(&mut self, record: &Record, events: &mut String) {
        self.write_status(self.finished(record), events);
    }

    /// OpenAI's SDKs raise only on an event with an `error` inside, and Codex acts only on `response.failed`.
    fn fail(&mut self, failure: &Failure, events: &mut String) {
        let mut event = chat::error_json(failure);
        let mut response = self.response("failed");
        response["error"] = event["error"].clone();
        ["code", "message", "param"]
            .into_iter()
            .for_each(|name| event[name] = response["error"][name].clone());
        self.write("error", event, events);
        self.write_status(response, events);
    }

    /// Codex's idle timer counts events, and so a comment would not do.
    fn keep_alive(&mut self, events: &mut String) {
        self.write_status(self.response("in_progress"), events);
    }

    /// Only from `response.failed` does Codex learn that it has to compact.
    fn is_event(failure: &Failure) -> bool {
        failure.is_context_overflow()
    }
}

/// A custom tool's text. Arguments that lack it are passed as they are, so that the client can tell the model.
fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_ARGUMENT].as_str().unwrap_or(arguments).into()
}

fn usage_json(usage: &Usage) -> Value {
    let details = usage.details.get("completion_tokens_details");
    let reasoning = details.and_then(|details| details["reasoning_tokens"].as_u64());
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens().unwrap_or(0), "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning.unwrap_or(0)},
        "total_tokens": usage.prompt_tokens.saturating_add(usage.completion_tokens),
    })
}
