//! Reads recorded conversations, in the spellings that datasets use.

use serde_json::{Map, Value};
use truetoken_codec::{Role, ToolCall};

use super::markup;

pub(super) const ROLE_KEYS: [&str; 3] = ["role", "from", "speaker"];
pub(super) const TEXT_KEYS: [&str; 4] = ["content", "value", "text", "message"];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// The keys of a round that is one object: the user's message, and the answer.
const ROUND_KEYS: [[&str; 2]; 5] = [
    ["user", "assistant"],
    ["human", "assistant"],
    ["input", "output"],
    ["question", "answer"],
    ["prompt", "response"],
];
pub(super) const HAS_ATTACHMENT: &str =
    "a message has an image or other attachment, whose ids only a server knows";

/// A conversation as its file has it.
#[derive(Debug, Default)]
pub(super) struct Recording {
    pub(super) entries: Vec<Entry>,
    /// In the chat API's form.
    pub(super) tools: Vec<Value>,
    /// Whether it is one request to a model, which the session's next request would repeat.
    pub(super) is_request: bool,
    /// What the user should know of how it was read.
    pub(super) notes: Vec<String>,
}

/// One recorded message.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub(super) role: Role,
    /// Empty for an assistant's turn that was not recorded, or has only calls.
    pub(super) text: String,
    pub(super) reasoning: Option<String>,
    pub(super) calls: Vec<ToolCall>,
    /// The id of the call that a result answers.
    pub(super) call_id: Option<String>,
}

impl Entry {
    pub(super) fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, text: text.into(), reasoning: None, calls: Vec::new(), call_id: None }
    }

    pub(super) fn assistant(calls: Vec<ToolCall>) -> Self {
        Self { calls, ..Self::new(Role::Assistant, "") }
    }

    pub(super) fn is_assistant(&self) -> bool {
        self.role == Role::Assistant
    }
}

/// Who wrote the texts of a list that names no roles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Speakers {
    /// The user wrote them all, as in MT-bench.
    User,
    /// The user and the assistant take turns, as in LIMA and UltraChat.
    Alternate,
}

pub(super) fn is_message(value: &Value) -> bool {
    ROLE_KEYS.iter().any(|key| value[key].is_string())
}

pub(super) fn role_named(speaker: &str) -> Option<Role> {
    match speaker.trim().to_lowercase().replace('-', "_").as_str() {
        "system" | "developer" => Some(Role::System),
        "user" | "human" | "prompter" => Some(Role::User),
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" | "bing" | "bard" | "function_call"
        | "tool_call" => Some(Role::Assistant),
        "tool" | "function" | "observation" | "function_response" | "tool_response" | "ipython"
        | "environment" => Some(Role::Tool),
        _ => None,
    }
}

/// Reads a text, a message, or a list of texts, of messages or of rounds.
pub(super) fn read(dialogue: Value, speakers: Speakers) -> Result<Vec<Entry>, String> {
    let items = match dialogue {
        Value::Array(items) => items,
        single => vec![single],
    };
    let mut entries: Vec<Entry> = Vec::new();
    for item in items {
        match with_message_parsed(item) {
            Value::Object(fields) => entries.extend(read_object(fields)?),
            Value::String(text) if speakers == Speakers::Alternate => {
                let is_answer = entries.last().is_some_and(|last| last.role == Role::User);
                entries.push(Entry::new(if is_answer { Role::Assistant } else { Role::User }, text));
            }
            Value::String(text) => {
                entries.push(Entry::new(Role::User, text));
                end_round(&mut entries);
            }
            round @ Value::Array(_) => {
                entries.extend(read(round, speakers)?);
                end_round(&mut entries);
            }
            // The last pair of a history may lack its answer.
            Value::Null if speakers == Speakers::Alternate && !entries.is_empty() => end_round(&mut entries),
            _ => return Err("there is neither text nor a list of messages".into()),
        }
    }
    Ok(entries)
}

/// A round expects an answer before the next.
fn end_round(entries: &mut Vec<Entry>) {
    if !entries.last().is_some_and(Entry::is_assistant) {
        entries.push(Entry::assistant(Vec::new()));
    }
}

/// Datasets whose messages differ in their fields store each as JSON text.
pub(super) fn with_message_parsed(item: Value) -> Value {
    let parsed = item.as_str().filter(|text| text.starts_with('{')).and_then(markup::literal);
    let has_known_role = |value: &Value| ROLE_KEYS.iter().filter_map(|key| value[key].as_str()).any(is_role);
    parsed.filter(has_known_role).unwrap_or(item)
}

fn is_role(speaker: &str) -> bool {
    role_named(speaker).is_some()
}

/// Reads one message, or one round.
fn read_object(fields: Map<String, Value>) -> Result<Vec<Entry>, String> {
    let mut fields: Map<_, _> = fields.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
    if let Some(Value::String(speaker)) = take(&mut fields, &ROLE_KEYS) {
        return Ok(vec![read_message(&speaker, fields)?]);
    }
    let keys = ROUND_KEYS.iter().find(|keys| keys.iter().all(|key| fields.contains_key(*key)));
    let [asked, answered] = keys.ok_or("a message has no `role`")?;
    let mut entries = Vec::new();
    for (key, role) in [("system", Role::System), (*asked, Role::User), (*answered, Role::Assistant)] {
        if let Some(content) = take(&mut fields, &[key]) {
            entries.push(Entry::new(role, text(content)?));
        }
    }
    end_round(&mut entries);
    Ok(entries)
}

/// Reads a message whose keys are in lower case.
pub(super) fn read_message(speaker: &str, mut message: Map<String, Value>) -> Result<Entry, String> {
    let role = role_named(speaker).ok_or_else(|| format!("the role `{speaker:.40}` is unknown"))?;
    let content = take(&mut message, &TEXT_KEYS).unwrap_or_default();
    // Ollama keeps images beside the content.
    if message.get("images").and_then(Value::as_array).is_some_and(|images| !images.is_empty()) {
        return Err(HAS_ATTACHMENT.into());
    }
    match role {
        Role::System | Role::User => Ok(Entry::new(role, text(content)?)),
        Role::Assistant if speaker.trim().to_lowercase().ends_with("call") => {
            Ok(Entry::assistant(calls(content)?))
        }
        Role::Assistant => read_turn(content, message),
        Role::Tool => {
            let call_id = take(&mut message, &["tool_call_id"]).and_then(|id| id.as_str().map(str::to_owned));
            let is_parts = content[0]["type"].as_str().is_some_and(is_part_type);
            let result = if content.is_string() || is_parts { text(content)? } else { content.to_string() };
            Ok(Entry { call_id, ..Entry::new(Role::Tool, result) })
        }
    }
}

/// A tool's own JSON may be a list of objects with a `type` too.
fn is_part_type(kind: &str) -> bool {
    kind.ends_with("text") || is_media_type(kind)
}

fn is_media_type(kind: &str) -> bool {
    ["image", "audio", "video"].iter().any(|medium| kind.contains(medium))
}

fn read_turn(content: Value, mut message: Map<String, Value>) -> Result<Entry, String> {
    let mut turn =
        Entry::assistant(calls(take(&mut message, &["tool_calls", "function_call"]).unwrap_or_default())?);
    turn.reasoning = take(&mut message, &REASONING_KEYS).and_then(|text| text.as_str().map(str::to_owned));
    let parts = match content {
        Value::Array(parts) => parts,
        single => vec![single],
    };
    for part in parts {
        match part["type"].as_str() {
            Some("thinking" | "reasoning") => {
                let thought = part["thinking"].as_str().or(part["text"].as_str()).unwrap_or_default();
                turn.reasoning.get_or_insert_default().push_str(thought);
            }
            Some("tool_use" | "tool_call") => turn.calls.push(call(&part)?),
            // What else an assistant sent, such as an image, is not the model's to see again.
            _ => turn.text += &text(part).unwrap_or_default(),
        }
    }
    turn.reasoning.take_if(|reasoning| reasoning.is_empty());
    Ok(turn)
}

/// Removes the value of the first of `keys` that has one.
pub(super) fn take(message: &mut Map<String, Value>, keys: &[&str]) -> Option<Value> {
    keys.iter().find_map(|key| message.swap_remove(*key).filter(|value| !value.is_null()))
}

pub(super) fn text(content: Value) -> Result<String, String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => parts.into_iter().map(text).collect(),
        Value::Object(mut part) => {
            // In a table, an image's part has the column `text` too.
            let is_text = !part.get("type").and_then(Value::as_str).is_some_and(is_media_type);
            match part.swap_remove("text") {
                Some(Value::String(text)) if is_text => Ok(text),
                _ => Err(HAS_ATTACHMENT.into()),
            }
        }
        other => Ok(other.to_string()),
    }
}

/// Reads one call or a list, as JSON or as text, with or without the chat API's `function` wrapper.
pub(super) fn calls(recorded: Value) -> Result<Vec<ToolCall>, String> {
    match recorded {
        Value::Null => Ok(Vec::new()),
        Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
        Value::String(text) => calls(markup::literal(&text).ok_or("a recorded call is not JSON")?),
        Value::Array(list) => Ok(list.into_iter().map(calls).collect::<Result<Vec<_>, _>>()?.concat()),
        single => Ok(vec![call(&single)?]),
    }
}

fn call(recorded: &Value) -> Result<ToolCall, String> {
    let function = recorded.get("function").filter(|function| function.is_object()).unwrap_or(recorded);
    let arguments = ["arguments", "parameters", "args", "input"].iter().find_map(|key| function.get(key));
    Ok(ToolCall {
        id: recorded["id"].as_str().unwrap_or_default().into(),
        name: function["name"].as_str().ok_or("a recorded call has no `name`")?.into(),
        arguments: match arguments {
            None | Some(Value::Null) => "{}".into(),
            Some(Value::String(text)) => text.clone(),
            Some(object) => object.to_string(),
        },
    })
}
