//! Reads the original glaive-function-calling layout, which packs a conversation into two strings.

use serde_json::{Deserializer, Value};
use truetoken_codec::{Role, ToolCall};

use super::dialogue::{self, Entry};

const SPEAKERS: [(&str, Role); 3] =
    [("USER:", Role::User), ("ASSISTANT:", Role::Assistant), ("FUNCTION RESPONSE:", Role::Tool)];

pub(super) fn is_chat(text: &str) -> bool {
    text.trim_start().starts_with("USER:")
}

/// The instructions and the tools' schemas in `system`. Where there are schemas, the words around them only
/// announce them, which the model's template does in its own way.
pub(super) fn read_system(system: &str) -> (Option<String>, Vec<Value>) {
    let from_first = &system[system.find('{').unwrap_or(system.len())..];
    let schemas: Vec<Value> = Deserializer::from_str(from_first).into_iter().map_while(Result::ok).collect();
    let instructions = system.trim().trim_start_matches("SYSTEM:").trim();
    ((schemas.is_empty() && !instructions.is_empty()).then(|| instructions.into()), schemas)
}

pub(super) fn read_chat(chat: &str) -> Result<Vec<Entry>, String> {
    let mut turns: Vec<(Role, String)> = Vec::new();
    for line in chat.trim_start().split_inclusive('\n') {
        let opening =
            SPEAKERS.iter().find_map(|(label, role)| Some((*role, line.strip_prefix(label)?.into())));
        match (opening, turns.last_mut()) {
            (Some(turn), _) => turns.push(turn),
            (None, Some((_, text))) => text.push_str(line),
            (None, None) => {}
        }
    }
    let entries = turns.into_iter().map(|(role, text)| {
        let text = text.trim().trim_end_matches("<|endoftext|>").trim_end();
        Ok(match (role, text.split_once("<functioncall>")) {
            (Role::Assistant, Some((_, call))) => Entry::assistant(read_call(call.trim())?),
            (Role::Assistant, None) => Entry::assistant(Vec::new()),
            _ => Entry::new(role, text),
        })
    });
    entries.collect()
}

/// Reads `{"name": "f", "arguments": '{"a": 1}'}`, whose single quotes are not JSON.
fn read_call(call: &str) -> Result<Vec<ToolCall>, String> {
    let unquoted = call.split_once('\'').and_then(|(before, rest)| {
        let (arguments, after) = rest.rsplit_once('\'')?;
        Some(format!("{before}{}{after}", Value::from(arguments.replace("\\'", "'"))))
    });
    dialogue::calls(call.into()).or_else(|error| dialogue::calls(unquoted.ok_or(error)?.into()))
}
