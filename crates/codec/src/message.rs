//! Reads the chat API's JSON form of a message, with the liberties that clients and servers take.

use serde_json::{Map, Value};

use crate::{Message, Part, Role, ToolCall};

/// The names under which reasoning travels as a string, in the order of preference.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "reasoning_text"];

/// JSON that is not a chat message.
#[derive(Debug, thiserror::Error)]
#[error("`{field}` must be {expected}")]
pub struct InvalidMessage {
    /// The path of the field within the message.
    pub field: String,
    /// What belongs there.
    pub expected: &'static str,
}

fn invalid(field: impl Into<String>, expected: &'static str) -> InvalidMessage {
    InvalidMessage { field: field.into(), expected }
}

impl Message {
    /// Reads a message. Null counts as absent, and reasoning is taken from whichever field holds it.
    pub fn from_json(mut fields: Map<String, Value>) -> Result<Self, InvalidMessage> {
        fields.retain(|_, value| !value.is_null());
        let role = fields.shift_remove("role").and_then(|role| serde_json::from_value::<Role>(role).ok());
        Ok(Self {
            role: role
                .ok_or_else(|| invalid("role", "one of system, developer, user, assistant and tool"))?,
            content: read_content(fields.shift_remove("content"))?,
            name: take_string(&mut fields, "name")?,
            reasoning: take_reasoning(&mut fields)?,
            tool_calls: match fields.shift_remove("tool_calls") {
                None => Vec::new(),
                Some(Value::Array(calls)) => {
                    calls.into_iter().enumerate().map(read_call).collect::<Result<_, _>>()?
                }
                Some(_) => return Err(invalid("tool_calls", "a list")),
            },
            tool_call_id: take_string(&mut fields, "tool_call_id")?,
            extra: fields,
        })
    }
}

/// Removes the reasoning from a message or delta, whichever field holds it.
///
/// Two fields are never joined, since they carry the same text. `reasoning_details` stays in `fields` only
/// where it is signed or encrypted: a provider then needs it back unchanged.
pub fn take_reasoning(fields: &mut Map<String, Value>) -> Result<Option<String>, InvalidMessage> {
    let mut reasoning: Option<String> = None;
    for field in REASONING_FIELDS {
        let text = take_string(fields, field)?;
        reasoning = reasoning.take_if(|found| !found.is_empty()).or(text).or(reasoning);
    }
    if let Some(Value::Array(details)) = fields.get("reasoning_details") {
        let text: String = details.iter().filter_map(|detail| detail["text"].as_str()).collect();
        if !text.is_empty() && reasoning.as_ref().is_none_or(String::is_empty) {
            reasoning = Some(text);
        }
        if details.iter().all(|detail| detail["text"].is_string() && detail["signature"].is_null()) {
            fields.shift_remove("reasoning_details");
        }
    }
    Ok(reasoning)
}

fn take_string(fields: &mut Map<String, Value>, field: &str) -> Result<Option<String>, InvalidMessage> {
    match fields.shift_remove(field) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => Err(invalid(field, "a string")),
    }
}

fn read_content(content: Option<Value>) -> Result<Vec<Part>, InvalidMessage> {
    let mut parts = match content {
        None => Vec::new(),
        Some(Value::String(text)) => vec![Part::text(text)],
        Some(Value::Array(parts)) => {
            parts.into_iter().enumerate().map(read_part).collect::<Result<_, _>>()?
        }
        Some(_) => return Err(invalid("content", "a string or a list of parts")),
    };
    // Some hosts refuse an empty part.
    parts.retain(|part| !matches!(part, Part::Text(text, _) if text.is_empty()));
    Ok(parts)
}

fn read_part((index, part): (usize, Value)) -> Result<Part, InvalidMessage> {
    match part {
        Value::String(text) => Ok(Part::text(text)),
        Value::Object(mut fields) if fields.get("type").is_some_and(|kind| kind == "text") => {
            fields.shift_remove("type");
            match fields.shift_remove("text") {
                Some(Value::String(text)) => Ok(Part::Text(text, fields)),
                _ => Err(invalid(format!("content[{index}].text"), "a string")),
            }
        }
        part if part["type"].is_string() => Ok(Part::Media(part)),
        _ => Err(invalid(format!("content[{index}]"), "a part with a `type`")),
    }
}

fn read_call((index, call): (usize, Value)) -> Result<ToolCall, InvalidMessage> {
    let function = &call["function"];
    let name = function["name"]
        .as_str()
        .ok_or_else(|| invalid(format!("tool_calls[{index}].function.name"), "a string"))?;
    let arguments = match &function["arguments"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        object @ Value::Object(_) => object.to_string(),
        _ => return Err(invalid(format!("tool_calls[{index}].function.arguments"), "a string of JSON")),
    };
    Ok(ToolCall { id: call["id"].as_str().unwrap_or_default().into(), name: name.into(), arguments })
}
