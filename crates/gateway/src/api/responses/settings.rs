//! The settings that a response repeats from its request.
//!
//! Open Responses requires every one of them, most never null (`ResponseResource`, in its OpenAPI file of
//! 2026-10-23), and typed clients refuse a response that lacks any.

use serde_json::{Map, Value, json};

use crate::body::Fields;

/// Takes the request as it came. A field of the wrong type is refused later if it is read, and else not repeated.
pub(super) fn to_repeat(fields: &Fields) -> Map<String, Value> {
    let mut settings = Map::new();
    let defaults = [
        ("frequency_penalty", json!(0)),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("presence_penalty", json!(0)),
        ("temperature", json!(1)),
        ("top_logprobs", json!(0)),
        ("top_p", json!(1)),
    ];
    for (name, default) in defaults {
        settings.insert(name.into(), fields.get(name).cloned().unwrap_or(default));
    }
    for name in ["instructions", "prompt_cache_key", "safety_identifier"] {
        settings.insert(name.into(), fields.get_str(name).into());
    }
    settings.insert("max_output_tokens".into(), fields.get("max_output_tokens").cloned().into());
    settings.insert("reasoning".into(), reasoning(fields.get("reasoning")));
    settings.insert("text".into(), text(fields.get("text")));
    settings.insert("tool_choice".into(), tool_choice(fields.get("tool_choice")));
    settings.insert("tools".into(), tools(fields.get("tools")));

    // These say what was done, whatever was asked.
    settings.insert("background".into(), false.into());
    settings.insert("max_tool_calls".into(), Value::Null);
    settings.insert("previous_response_id".into(), Value::Null);
    settings.insert("service_tier".into(), "default".into());
    settings.insert("store".into(), false.into());
    settings.insert("truncation".into(), "disabled".into());
    settings
}

fn reasoning(asked: Option<&Value>) -> Value {
    let mut reasoning = asked.cloned().unwrap_or_default();
    fill(&mut reasoning, "effort", Value::Null);
    fill(&mut reasoning, "summary", Value::Null);
    if reasoning["summary"] == "none" {
        reasoning["summary"] = Value::Null;
    }
    reasoning
}

fn text(asked: Option<&Value>) -> Value {
    let mut text = asked.and_then(Value::as_object).cloned().unwrap_or_default();
    text.retain(|_, value| !value.is_null());
    let format = text.entry("format").or_insert(json!({"type": "text"}));
    if format["type"] == "json_schema" {
        fill(format, "name", "answer".into());
        fill(format, "description", Value::Null);
        fill(format, "strict", false.into());
    }
    text.into()
}

fn tool_choice(asked: Option<&Value>) -> Value {
    let mut choice = asked.cloned().unwrap_or(json!("auto"));
    if choice["type"] == "allowed_tools" {
        fill(&mut choice, "mode", "auto".into());
    }
    choice
}

/// Open Responses knows only functions. A client that declares another kind of tool gets it back as it was.
fn tools(asked: Option<&Value>) -> Value {
    let mut tools = asked.and_then(Value::as_array).cloned().unwrap_or_default();
    for function in tools.iter_mut().filter(|tool| tool["type"] == "function") {
        for name in ["description", "parameters", "strict"] {
            fill(function, name, Value::Null);
        }
    }
    tools.into()
}

/// Sets an object's field, if it is absent or null.
fn fill(object: &mut Value, name: &str, default: Value) {
    if object.is_object() && object[name].is_null() {
        object[name] = default;
    }
}
