//! Recorded requests to a model. The gateway reads those to the Messages and Responses APIs, so that a prompt is
//! what the model would see behind it.

use std::collections::VecDeque;

use serde_json::{Map, Value};
use truetoken_codec::{Message, Role};
use truetoken_gateway::{RecordedApi, read_recorded};

use super::dialogue::{Entry, HAS_ATTACHMENT, Recording};

/// The blocks that the Messages API has and the chat API lacks.
const MESSAGES_BLOCKS: [&str; 6] =
    ["tool_use", "tool_result", "thinking", "redacted_thinking", "document", "search_result"];
/// How many sessions may take turns in one log and still be told apart.
const OPEN_SESSIONS: usize = 256;

/// The API that a record is a request to, unless the chat API could have it too.
pub(super) fn api_of(record: &Map<String, Value>) -> Option<RecordedApi> {
    let tools = list(record.get("tools"));
    let messages = list(record.get("messages"));
    if !messages.is_empty() {
        let mut blocks = messages.iter().flat_map(|message| list(message.get("content")));
        let is_marked = tools.iter().any(|tool| tool.get("input_schema").is_some())
            || record.get("system").is_some_and(|system| system[0]["type"] == "text")
            || blocks.any(|block| MESSAGES_BLOCKS.iter().any(|kind| block["type"] == *kind));
        // Datasets mix the two APIs' spellings, and the gateway would overlook the chat API's.
        let is_mixed = !messages.iter().all(is_messages_api_message)
            || tools.iter().any(|tool| tool.get("function").is_some() || tool.get("parameters").is_some())
            || record.get("tools").is_some_and(Value::is_string);
        return (is_marked && !is_mixed).then_some(RecordedApi::Messages);
    }
    let input = record.get("input").filter(|input| input.is_array() || input.is_string())?;
    let is_marked = list(Some(input)).iter().any(is_responses_item)
        || record.get("previous_response_id").is_some_and(Value::is_string)
        || tools.iter().any(|tool| tool["type"].is_string() && tool.get("function").is_none());
    is_marked.then_some(RecordedApi::Responses)
}

fn is_messages_api_message(message: &Value) -> bool {
    let has_known_role = matches!(message["role"].as_str(), Some("user" | "assistant" | "system"));
    has_known_role && message["tool_calls"].is_null() && message["reasoning_content"].is_null()
}

fn is_responses_item(item: &Value) -> bool {
    let has_typed_part = matches!(item["content"][0]["type"].as_str(), Some("input_text" | "output_text"));
    item["type"].is_string() || has_typed_part
}

fn list(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Reads a request's conversation, as far as its first attachment.
pub(super) fn read(api: RecordedApi, request: Map<String, Value>) -> Result<Recording, String> {
    let conversation = read_recorded(api, request)?;
    let mut messages = conversation.messages;
    let mut recording = Recording::default();
    if let Some(attachment) = messages.iter().position(Message::has_media) {
        let last_turn = messages[..attachment].iter().rposition(|message| message.role == Role::Assistant);
        messages.truncate(last_turn.ok_or(HAS_ATTACHMENT)? + 1);
        recording.notes.push(format!("a conversation ends early, where {HAS_ATTACHMENT}"));
    }
    recording.entries = messages.into_iter().map(entry).collect();
    recording.tools = conversation.tools.iter().map(|tool| tool.as_json().clone()).collect();
    Ok(recording)
}

fn entry(message: Message) -> Entry {
    Entry {
        role: message.role,
        text: message.text(),
        reasoning: message.reasoning,
        calls: message.tool_calls,
        call_id: message.tool_call_id,
    }
}

/// A request, with its line.
pub(super) struct Request {
    pub(super) line: u64,
    pub(super) recording: Recording,
}

/// What adding a request to [`Sessions`] pushed out.
pub(super) enum Displaced {
    Nothing,
    /// One that the new request repeats and continues.
    Repeated,
    /// The one that has waited longest.
    Oldest(Request),
}

/// The latest request of each recent session. An agent sends its whole history with every request, so the last one
/// holds all of a session's turns.
#[derive(Default)]
pub(super) struct Sessions(VecDeque<Request>);

impl Sessions {
    pub(super) fn add(&mut self, request: Request) -> Displaced {
        let earlier = self.0.iter().rposition(|earlier| continues(&request.recording, &earlier.recording));
        self.0.push_back(request);
        if let Some(index) = earlier {
            self.0.remove(index);
            return Displaced::Repeated;
        }
        let is_full = self.0.len() > OPEN_SESSIONS;
        self.0.pop_front_if(|_| is_full).map_or(Displaced::Nothing, Displaced::Oldest)
    }

    pub(super) fn finish(self) -> impl Iterator<Item = Request> {
        self.0.into_iter()
    }
}

fn continues(later: &Recording, earlier: &Recording) -> bool {
    // Clients drop old reasoning. Backwards, since sessions share their system message and differ at the end.
    let mut pairs = earlier.entries.iter().zip(&later.entries).rev();
    earlier.entries.len() < later.entries.len()
        && pairs.all(|(old, new)| old.role == new.role && old.text == new.text && old.calls == new.calls)
        && earlier.tools.iter().all(|tool| later.tools.contains(tool))
}
