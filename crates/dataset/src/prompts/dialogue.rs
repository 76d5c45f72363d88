//! Reads recorded conversations, in the spellings that datasets use.

use serde_json::{Map, Value};
use truetoken_codec::{Role, ToolCall};

const ROLE_KEYS: [&str; 3] = ["role", "from", "speaker"];
const TEXT_KEYS: [&str; 3] = ["content", "value", "text"];

/// One recorded message.
pub(super) struct Entry {
    pub(super) role: Role,
    /// Empty for the assistant, whose words are written anew.
    pub(super) text: String,
    pub(super) calls: Vec<ToolCall>,
    /// The id of the call that a result answers.
    pub(super) call_id: Option<String>,
}

impl Entry {
    pub(super) fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, text: text.into(), calls: Vec::new(), call_id: None }
    }

    pub(super) fn assistant(calls: Vec<ToolCall>) -> Self {
        Self { calls, ..Self::new(Role::Assistant, "") }
    }

    pub(super) fn is_assistant(&self) -> bool {
        self.role == Role::Assistant
    }
}

pub(super) fn is_message(value: &Value) -> bool {
    ROLE_KEYS.iter().any(|key| value[key].is_string())
}

/// Reads a text, a message, or a list of texts, of messages or of rounds of messages.
pub(super) fn read(dialogue: Value) -> Result<Vec<Entry>, String> {
    let items = match dialogue {
        Value::Array(items) => items,
        single => vec![single],
    };
    let mut entries = Vec::new();
    for item in items {
        match item {
            Value::Object(message) => {
                entries.push(entry(message)?);
                continue;
            }
            Value::String(text) => entries.push(Entry::new(Role::User, text)),
            round @ Value::Array(_) => entries.extend(read(round)?),
            _ => return Err("there is neither text nor a list of messages".into()),
        }
        // A bare text or a round expects an answer before the next.
        entries.push(Entry::assistant(Vec::new()));
    }
    Ok(entries)
}

fn entry(message: Map<String, Value>) -> Result<Entry, String> {
    let mut message: Map<_, _> =
        message.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
    let Some(Value::String(speaker)) = take(&mut message, &ROLE_KEYS) else {
        return Err("a message has no `role`".into());
    };
    let content = take(&mut message, &TEXT_KEYS).unwrap_or_default();
    Ok(match speaker.trim().to_lowercase().as_str() {
        "system" | "developer" => Entry::new(Role::System, text(content)?),
        "user" | "human" | "prompter" => Entry::new(Role::User, text(content)?),
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" | "bing" | "bard" => {
            match take(&mut message, &["tool_calls", "function_call"]) {
                Some(recorded) => Entry::assistant(calls(recorded)?),
                None => Entry::assistant(Vec::new()),
            }
        }
        "function_call" | "tool_call" => Entry::assistant(calls(content)?),
        "tool" | "function" | "observation" | "function_response" | "tool_response" | "ipython" => {
            let call_id = take(&mut message, &["tool_call_id"]).and_then(|id| id.as_str().map(str::to_owned));
            let is_parts = content[0]["type"].is_string();
            let result = if content.is_string() || is_parts { text(content)? } else { content.to_string() };
            Entry { call_id, ..Entry::new(Role::Tool, result) }
        }
        _ => return Err(format!("the role `{speaker:.40}` is unknown")),
    })
}

/// Removes the value of the first of `keys` that has one.
fn take(message: &mut Map<String, Value>, keys: &[&str]) -> Option<Value> {
    keys.iter().find_map(|key| message.swap_remove(*key).filter(|value| !value.is_null()))
}

fn text(content: Value) -> Result<String, String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => parts.into_iter().map(text).collect(),
        Value::Object(mut part) => match part.swap_remove("text") {
            Some(Value::String(text)) => Ok(text),
            _ => Err("a message has an image or other attachment, whose ids only a server knows".into()),
        },
        other => Ok(other.to_string()),
    }
}

/// Reads one call or a list, as JSON or as JSON text, with or without the chat API's `function` wrapper.
pub(super) fn calls(recorded: Value) -> Result<Vec<ToolCall>, String> {
    match recorded {
        Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
        Value::String(text) => calls(serde_json::from_str(&text).map_err(|_| "a recorded call is not JSON")?),
        Value::Array(list) => list.iter().map(call).collect(),
        single => Ok(vec![call(&single)?]),
    }
}

fn call(recorded: &Value) -> Result<ToolCall, String> {
    let function = recorded.get("function").unwrap_or(recorded);
    Ok(ToolCall {
        id: recorded["id"].as_str().unwrap_or_default().into(),
        name: function["name"].as_str().ok_or("a recorded call has no `name`")?.into(),
        arguments: match &function["arguments"] {
            Value::Null => "{}".into(),
            Value::String(text) => text.clone(),
            object => object.to_string(),
        },
    })
}
