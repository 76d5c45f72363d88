//! A recorded conversation, turn by turn: all that is said to the model, and what was answered.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use truetoken_codec::{Conversation, Message, Role, Tool, ToolCall};
use xxhash_rust::xxh3::xxh3_64;

use super::dialogue::Entry;

/// A recorded conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) tools: Vec<Value>,
    /// One for each turn of the model's, and never none.
    pub(crate) cues: Vec<Cue>,
    /// The recorded turn after each cue but the last.
    answers: Vec<Answer>,
    /// Whether the recording has later turns, past one that cannot be followed.
    #[serde(skip)]
    pub(super) is_shortened: bool,
}

/// What a conversation's id is the hash of, as JSON. A change to that form orphans every stored row.
#[derive(Serialize)]
struct Identity<'a> {
    tools: &'a [Value],
    cues: &'a [Cue],
}

/// The words of a recorded turn. Its calls are in the next cue, with their results.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Answer {
    text: String,
    reasoning: String,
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
        let mut answers = Vec::new();
        let mut calls = Vec::new();
        for side in entries.chunk_by(|a, b| a.is_assistant() == b.is_assistant()) {
            if side[0].is_assistant() {
                calls = side.iter().flat_map(|entry| &entry.calls).collect();
                answers.push(Answer::new(side));
                continue;
            }
            // The recording is of no use past an empty message, or a call that lacks its result.
            let Some(cue) = Cue::new(side, &calls) else { break };
            cues.push(cue);
        }
        if cues.is_empty() {
            return Err("its first user message is empty, or is followed by a tool's result".into());
        }
        let sides = entries.chunk_by(|a, b| a.is_assistant() == b.is_assistant());
        let is_shortened = sides.count() > 2 * cues.len() + 1;
        answers.truncate(cues.len() - 1);
        Ok(Self { tools, cues, answers, is_shortened })
    }

    /// The same for conversations that differ only in the assistant's words.
    pub(super) fn id(&self) -> serde_json::Result<u64> {
        Ok(xxh3_64(&serde_json::to_vec(&Identity { tools: &self.tools, cues: &self.cues })?))
    }

    /// The recorded turn before the one of this number, and all that follows up to that one. `None` if the recording
    /// lacks that turn, as a list of a user's messages does.
    pub(crate) fn recorded_messages_before(&self, turn: usize) -> Option<Vec<Message>> {
        let answer = self.answers.get(turn.checked_sub(1)?)?;
        let cue = &self.cues[turn];
        if answer.text.is_empty() && cue.results.is_empty() {
            return None;
        }
        let mut recorded = Message::new(Role::Assistant, &answer.text);
        recorded.reasoning = Some(answer.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
        let mut results = Vec::new();
        for (index, call) in cue.results.iter().enumerate() {
            // Mistral's templates take only nine letters or digits.
            let id = format!("c{turn:05}{index:03}");
            results
                .push(Message { tool_call_id: Some(id.clone()), ..Message::new(Role::Tool, &call.result) });
            recorded.tool_calls.push(ToolCall {
                id,
                name: call.name.clone(),
                arguments: call.arguments.clone(),
            });
        }
        Some([recorded].into_iter().chain(results).chain(cue.said()).collect())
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

impl Answer {
    /// Of the `entries` that make one turn.
    fn new(entries: &[Entry]) -> Self {
        Self {
            text: paragraphs(entries.iter().map(|entry| entry.text.as_str())),
            reasoning: paragraphs(entries.iter().filter_map(|entry| entry.reasoning.as_deref())),
        }
    }
}

fn paragraphs<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.filter(|text| !text.trim().is_empty()).collect::<Vec<_>>().join("\n\n")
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
