//! The Messages and Responses APIs, as servers have them: translations of the chat API on the way in and out.

use serde_json::{Value, json};

use super::delivery::Delivery;
use super::{Field, Reply, Request};

pub(super) const MESSAGES: &str = "/v1/messages";
pub(super) const RESPONSES: &str = "/v1/responses";

/// The chat request that a request to one of these routes stands for.
pub(super) fn as_chat(route: &str, body: &Value) -> Value {
    let mut chat = json!({"model": body["model"], "stream": body["stream"]});
    if route == MESSAGES {
        chat["max_tokens"] = body["max_tokens"].clone();
        chat["messages"] = list(&body["messages"]).iter().flat_map(messages_of_blocks).collect();
    } else {
        chat["max_tokens"] = body["max_output_tokens"].clone();
        chat["messages"] = list(&body["input"]).iter().filter_map(message_of_item).collect();
    }
    if body["tools"].is_array() {
        chat["tools"] = list(&body["tools"]).iter().map(|tool| json!({"function": tool})).collect();
        chat["tool_choice"] = "auto".into();
    }
    chat
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn messages_of_blocks(message: &Value) -> impl Iterator<Item = Value> {
    list(&message["content"]).iter().filter_map(|block| match block["type"].as_str()? {
        "text" => Some(json!({"role": message["role"], "content": block["text"]})),
        "tool_use" => Some(calling(&block["id"], &block["name"], &block["input"].to_string().into())),
        "tool_result" => Some(result(&block["tool_use_id"], &block["content"])),
        _ => None,
    })
}

fn message_of_item(item: &Value) -> Option<Value> {
    match item["type"].as_str()? {
        "message" => Some(json!({"role": item["role"], "content": item["content"][0]["text"]})),
        "function_call" => Some(calling(&item["call_id"], &item["name"], &item["arguments"])),
        "function_call_output" => Some(result(&item["call_id"], &item["output"])),
        _ => None,
    }
}

fn calling(id: &Value, name: &Value, arguments: &Value) -> Value {
    json!({"role": "assistant", "tool_calls": [{"id": id, "function": {"name": name, "arguments": arguments}}]})
}

fn result(id: &Value, content: &Value) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content})
}

/// The response that carries `fields`.
pub(super) fn answer(request: &Request, reply: &Reply, fields: &[Field]) -> Delivery {
    let is_blank =
        |field: &&Field| matches!(field, Field::Reasoning(text) | Field::Content(text) if text.is_empty());
    let fields: Vec<_> = fields.iter().filter(|field| !is_blank(field)).collect();
    let (whole, events) = if request.route == MESSAGES {
        message(request, reply, &fields)
    } else {
        response(request, reply, &fields)
    };
    if !request.is_streamed() {
        return Delivery::json(200, &whole);
    }
    let mut pieces = Vec::new();
    for event in events {
        let kind = event["type"].as_str().unwrap_or_default();
        if reply.omitted_event != Some(kind) {
            pieces.push(format!("event: {kind}\ndata: {event}\n\n").into());
        }
    }
    Delivery::bytes(200, "text/event-stream", pieces)
}

fn call_id(request: &Request, index: usize) -> String {
    format!("call_{}_{index}", request.number)
}

/// The whole message, and its events.
fn message(request: &Request, reply: &Reply, fields: &[&Field]) -> (Value, Vec<Value>) {
    let mut whole = json!({
        "id": "msg_1", "type": "message", "role": "assistant", "content": [],
        "usage": {"input_tokens": 50, "output_tokens": 0},
    });
    let mut events = vec![json!({"type": "message_start", "message": whole})];
    let mut blocks = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        let (start, delta, block) = block(field, &call_id(request, index));
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
        blocks.push(block);
    }
    let has_calls = blocks.iter().any(|block| block["type"] == "tool_use");
    let stop_reason = reply.finish.as_deref().unwrap_or(if has_calls { "tool_use" } else { "end_turn" });
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 9}}));
    events.push(json!({"type": "message_stop"}));
    whole["content"] = blocks.into();
    whole["stop_reason"] = stop_reason.into();
    whole["usage"]["output_tokens"] = 9.into();
    (whole, events)
}

/// A block as it starts, its one delta, and the whole of it.
fn block(field: &Field, id: &str) -> (Value, Value, Value) {
    match field {
        Field::Reasoning(text) => (
            json!({"type": "thinking", "thinking": ""}),
            json!({"type": "thinking_delta", "thinking": text}),
            json!({"type": "thinking", "thinking": text, "signature": ""}),
        ),
        Field::Content(text) => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            json!({"type": "text", "text": text}),
        ),
        Field::Call { name, arguments } => {
            let start = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
            let mut whole = start.clone();
            whole["input"] = serde_json::from_str(arguments).unwrap_or_default();
            (start, json!({"type": "input_json_delta", "partial_json": arguments}), whole)
        }
    }
}

/// The whole response, and its events but for the deltas.
fn response(request: &Request, reply: &Reply, fields: &[&Field]) -> (Value, Vec<Value>) {
    let mut whole = json!({"id": "resp_1", "object": "response", "status": "in_progress", "output": []});
    let mut events = vec![json!({"type": "response.created", "response": whole})];
    let mut items = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        let item = match field {
            Field::Reasoning(text) => {
                json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]})
            }
            Field::Content(text) => {
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
            }
            Field::Call { name, arguments } => {
                let id = call_id(request, index);
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments})
            }
        };
        events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        items.push(item);
    }
    whole["status"] = reply.finish.as_deref().unwrap_or("completed").into();
    whole["output"] = items.into();
    whole["usage"] = json!({"input_tokens": 50, "output_tokens": 9, "total_tokens": 59});
    events.push(json!({"type": "response.completed", "response": whole}));
    (whole, events)
}
