//! Reads the original glaive-function-calling layout, which packs a conversation into two strings.

use serde_json::{Deserializer, Value};
use truetoken_codec::{Role, ToolCall};

use crate::prompts::dialogue::{self, Entry};

const SPEAKERS: [(&str, Role); 3] =
    [("USER:", Role::User), ("ASSISTANT:", Role::Assistant), ("FUNCTION RESPONSE:", Role::Tool)];

pub(in crate::prompts) fn is_chat(text: &str) -> bool {
    text.trim_start().starts_with("USER:")
}

/// What a record's `system` holds.
pub(in crate::prompts) struct System {
    pub(in crate::prompts) instructions: Option<String>,
    pub(in crate::prompts) schemas: Vec<Value>,
}

/// Where there are schemas, the words around them only announce them, which the model's template does in its own way.
pub(in crate::prompts) fn read_system(system: &str) -> System {
    let json_start = system.find('{').unwrap_or(system.len());
    let values = Deserializer::from_str(&system[json_start..]).into_iter();
    let schemas: Vec<Value> = values.map_while(Result::ok).collect();
    let words = system.trim().trim_start_matches("SYSTEM:").trim();
    let are_instructions = schemas.is_empty() && !words.is_empty();
    System { instructions: are_instructions.then(|| words.into()), schemas }
}

pub(in crate::prompts) fn read_chat(chat: &str) -> Result<Vec<Entry>, String> {
    let mut turns: Vec<(Role, String)> = Vec::new();
    for line in chat.trim_start().split_inclusive('\n') {
        if let Some((label, role)) = SPEAKERS.iter().find(|(label, _)| line.starts_with(label)) {
            turns.push((*role, line[label.len()..].into()));
        } else if let Some((_, text)) = turns.last_mut() {
            text.push_str(line);
        }
    }
    turns.iter().map(|(role, text)| read_turn(*role, text)).collect()
}

fn read_turn(role: Role, text: &str) -> Result<Entry, String> {
    let text = text.trim().trim_end_matches("<|endoftext|>").trim_end();
    match text.split_once("<functioncall>").filter(|_| role == Role::Assistant) {
        Some((words, call)) => Ok(Entry { calls: read_call(call.trim())?, ..Entry::new(role, words.trim()) }),
        None => Ok(Entry::new(role, text)),
    }
}

/// Reads `{"name": "f", "arguments": '{"a": 1}'}`, whose single quotes are not JSON.
fn read_call(call: &str) -> Result<Vec<ToolCall>, String> {
    // Read as Python, the quoted arguments would lose their own escapes.
    let requoted = with_double_quotes(call);
    let json = [Some(call), requoted.as_deref()]
        .into_iter()
        .flatten()
        .find_map(|json| serde_json::from_str(json).ok());
    dialogue::calls(json.unwrap_or_else(|| call.into()))
}

/// `call` with its single-quoted arguments as a JSON string.
fn with_double_quotes(call: &str) -> Option<String> {
    let (before, rest) = call.split_once('\'')?;
    let (arguments, after) = rest.rsplit_once('\'')?;
    let arguments = Value::from(arguments.replace("\\'", "'"));
    Some(format!("{before}{arguments}{after}"))
}
