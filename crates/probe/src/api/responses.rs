//! OpenAI's Responses API, read as Codex reads it: whole items from `response.output_item.done`, and nothing stored.

use serde_json::{Value, json};
use truetoken_codec::{Message, Role, ToolCall};
use truetoken_turn::Exchange;

use super::{Frames, Opening, list, text, usage};
use crate::text::quoted;

pub(super) fn first_request(opening: &Opening<'_>) -> Value {
    let question = json!([{"type": "input_text", "text": opening.text_of(Role::User)}]);
    let mut body = json!({
        "model": opening.model,
        "max_output_tokens": opening.max_tokens,
        "store": false,
        "input": [{"type": "message", "role": "user", "content": question}],
    });
    if let Some(system) = opening.text_of(Role::System) {
        body["instructions"] = system.into();
    }
    if !opening.conversation.tools.is_empty() {
        body["tools"] = opening.functions().map(tool).collect();
    }
    if opening.thinks {
        body["include"] = json!(["reasoning.encrypted_content"]);
    }
    body
}

/// Unlike the chat API, this one is strict unless it is told otherwise.
fn tool(function: &Value) -> Value {
    let mut tool = function.clone();
    tool["type"] = "function".into();
    tool["strict"] = false.into();
    tool
}

pub(super) fn round(items: &[Value], results: &[Message]) -> Vec<Value> {
    items.iter().cloned().chain(results.iter().map(result_item)).collect()
}

fn result_item(result: &Message) -> Value {
    json!({"type": "function_call_output", "call_id": result.tool_call_id, "output": result.text()})
}

pub(super) fn read(exchange: &mut Exchange) -> Frames {
    let mut frames = Frames::default();
    let response = if exchange.is_stream {
        read_stream(&exchange.events, &mut frames)
    } else {
        read_whole(exchange.events.first().unwrap_or(&Value::Null), &mut frames)
    };
    let message = message_of(&frames.items);
    let finish = match (text(&response["status"]), text(&response["incomplete_details"]["reason"])) {
        ("completed", _) if message.tool_calls.is_empty() => "stop",
        ("completed", _) => "tool_calls",
        ("incomplete", "content_filter") => "content_filter",
        ("incomplete", _) => "length",
        (status, _) => {
            let error = quoted(&response["error"].to_string());
            frames.note(format!("the response's status is {}, and its error {error}", quoted(status)));
            ""
        }
    };
    if text(&response["id"]).is_empty() {
        frames.note("the response has no id");
    }
    if message.tool_calls.iter().any(|call| call.id.is_empty()) {
        frames.note("a `function_call` has no `call_id`");
    }
    let counts = &response["usage"];
    let usage = usage(counts).filter(|_| counts["total_tokens"].is_u64());
    if usage.is_none() && !counts.is_null() {
        frames.note("`usage` lacks `input_tokens`, `output_tokens` or `total_tokens`");
    }
    exchange.usage = usage;
    exchange.message = message;
    exchange.finish_reason = Some(finish.into());
    frames
}

fn read_whole<'a>(response: &'a Value, frames: &mut Frames) -> &'a Value {
    if !response["output"].is_array() {
        frames.note("the reply has no list as its `output`");
    }
    frames.items = list(&response["output"]).into();
    response
}

/// Gives the response that the last event holds.
fn read_stream<'a>(events: &'a [Value], frames: &mut Frames) -> &'a Value {
    const ENDINGS: [&str; 3] = ["response.completed", "response.incomplete", "response.failed"];
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    frames.items = done.map(|event| event["item"].clone()).collect();
    let Some(ending) = events.iter().find(|event| ENDINGS.contains(&text(&event["type"]))) else {
        frames.note("the stream has no `response.completed`");
        return &Value::Null;
    };
    let response = &ending["response"];
    for kind in ["message", "function_call"] {
        if response["status"] == "completed"
            && count(&frames.items, kind) < count(list(&response["output"]), kind)
        {
            frames.note(format!("a `{kind}` item gets no `response.output_item.done`"));
        }
    }
    response
}

fn count(items: &[Value], kind: &str) -> usize {
    items.iter().filter(|item| item["type"] == kind).count()
}

fn message_of(items: &[Value]) -> Message {
    let mut content = String::new();
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    for item in items {
        let parts = list(&item["content"]).iter().chain(list(&item["summary"]));
        let texts = parts.map(|part| text(&part["text"]));
        match text(&item["type"]) {
            "message" => content.extend(texts),
            "reasoning" => reasoning.extend(texts),
            "function_call" => calls.push(ToolCall {
                id: text(&item["call_id"]).into(),
                name: text(&item["name"]).into(),
                arguments: text(&item["arguments"]).into(),
            }),
            _ => {}
        }
    }
    let mut message = Message::new(Role::Assistant, content);
    message.reasoning = Some(reasoning).filter(|reasoning| !reasoning.is_empty());
    message.tool_calls = calls;
    message
}
