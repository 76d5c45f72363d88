//! The other side of a conversation: all that is said to the model, turn by turn.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use truetoken_codec::{Conversation, Message, Role, Tool, ToolCall};

use super::dialogue::Entry;

/// A recorded conversation without the assistant's words.
///
/// A conversation's id is the hash of this type's JSON, so a change to that form orphans every stored row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) tools: Vec<Value>,
    /// One for each turn of the model's, and never none.
    pub(crate) cues: Vec<Cue>,
}

/// What the model hears before one of its turns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cue {
    /// The results of the calls that its last turn should have made.
    pub(crate) results: Vec<RecordedCall>,
    pub(crate) messages: Vec<(Role, String)>,
}

/// A call from the dataset, with its result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecordedCall {
    pub(crate) name: String,
    pub(crate) arguments: String,
    pub(crate) result: String,
}

impl Script {
    pub(super) fn new(entries: Vec<Entry>, tools: Vec<Value>) -> Result<Self, String> {
        // Many ShareGPT conversations are the later halves of longer ones, and open with an answer.
        let opening =
            entries.iter().position(|entry| entry.role == Role::User).ok_or("it has no user message")?;
        let entries = entries.into_iter().enumerate().filter(|(index, entry)| match entry.role {
            Role::System => !entry.text.trim().is_empty(),
            _ => *index >= opening,
        });
        let entries: Vec<Entry> = entries.map(|(_, entry)| entry).collect();

        let mut cues = Vec::new();
        let mut calls = Vec::new();
        for side in entries.chunk_by(|a, b| a.is_assistant() == b.is_assistant()) {
            if side[0].is_assistant() {
                calls = side.iter().flat_map(|entry| &entry.calls).collect();
                continue;
            }
            // The recording is of no use past an empty message, or a call that lacks its result.
            let Some(cue) = Cue::new(side, &calls) else { break };
            cues.push(cue);
        }
        if cues.is_empty() {
            return Err("its first user message is empty, or is followed by a tool's result".into());
        }
        Ok(Self { tools, cues })
    }

    /// The conversation before the model's first turn.
    pub(crate) fn opening(&self) -> Conversation {
        Conversation {
            messages: self.cues[0].said().collect(),
            tools: self.tools.iter().cloned().filter_map(Tool::new).collect(),
            ..Conversation::default()
        }
    }
}

impl Cue {
    /// Of the `entries` that follow a turn with these `calls`.
    fn new(entries: &[Entry], calls: &[&ToolCall]) -> Option<Self> {
        let (results, said): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.role == Role::Tool);
        if said.iter().any(|entry| entry.text.trim().is_empty()) {
            return None;
        }
        let messages = said.iter().map(|entry| (entry.role, entry.text.clone())).collect();
        Some(Self { results: pair(calls, &results)?, messages })
    }
    pub(crate) fn said(&self) -> impl Iterator<Item = Message> {
        self.messages.iter().map(|(role, text)| Message::new(*role, text))
    }
}

/// Gives each call its result, by id and else by order. `None` if they do not come out even.
fn pair(calls: &[&ToolCall], entries: &[&Entry]) -> Option<Vec<RecordedCall>> {
    let mut results: Vec<ToolResult<'_>> = match entries {
        // LLaMA-Factory answers parallel calls with one list.
        [all] if calls.len() > 1 => {
            let list: Vec<Value> = serde_json::from_str(&all.text).ok()?;
            list.into_iter().map(ToolResult::from_list_item).collect()
        }
        _ => entries
            .iter()
            .map(|entry| ToolResult { call_id: entry.call_id.as_deref(), text: entry.text.clone() })
            .collect(),
    };
    if results.len() != calls.len() {
        return None;
    }
    let mut paired = Vec::new();
    for call in calls {
        let index = results.iter().position(|result| result.call_id == Some(&call.id)).unwrap_or(0);
        let result = results.remove(index).text;
        paired.push(RecordedCall { name: call.name.clone(), arguments: call.arguments.clone(), result });
    }
    Some(paired)
}

struct ToolResult<'a> {
    call_id: Option<&'a str>,
    text: String,
}

impl ToolResult<'_> {
    fn from_list_item(item: Value) -> Self {
        let text = match item {
            Value::String(text) => text,
            other => other.to_string(),
        };
        Self { call_id: None, text }
    }
}
