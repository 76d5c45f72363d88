//! Gathers a chat reply, whole or in chunks, into the message that the server meant.

use serde_json::{Map, Value};
use truetoken_codec::{Message, Role, ToolCall, take_reasoning};

use super::chunk::{Chunk, Extra, Fields};
use crate::{Error, Extras, Usage, http};

/// The most calls in one turn.
const MAX_CALLS: usize = 1024;
/// The most that is kept of a stream beside its text: unknown fields such as `logprobs`, and calls' names and ids.
const MAX_SIDE_BYTES: usize = 64 << 20;

/// The text that one chunk added.
#[derive(Default)]
pub(super) struct Delta {
    pub(super) reasoning: String,
    pub(super) content: String,
    pub(super) arguments: String,
}

#[derive(Default)]
pub(super) struct Reply {
    reasoning: String,
    content: String,
    calls: Vec<IndexedCall>,
    extras: Extras,
    side_bytes: usize,
    /// The field that reasoning came in.
    pub(super) reasoning_field: Option<&'static str>,
    pub(super) finish_reason: Option<String>,
    pub(super) usage: Option<Usage>,
    pub(super) has_choice: bool,
}

/// A call, with the index that the server gave it.
struct IndexedCall {
    index: Option<u64>,
    call: ToolCall,
}

impl Reply {
    pub(super) fn add(&mut self, chunk: Chunk) -> Result<Delta, Error> {
        if self.side_bytes > MAX_SIDE_BYTES {
            let most = MAX_SIDE_BYTES >> 20;
            return Err(Error::broken(format!(
                "the upstream sent over {most} MiB beside the text of one turn"
            )));
        }
        self.side_bytes += gather(&mut self.extras.reply, chunk.extra, Repeats::Replace);
        let mut choice = chunk.choices.into_iter().flatten().next();
        if let Some(usage) = chunk.usage.or_else(|| choice.as_mut()?.usage.take()) {
            self.usage = Some(Usage::from_json(usage));
        }
        let Some(choice) = choice else { return Ok(Delta::default()) };
        // OpenRouter reports a provider's failure here.
        if choice.extra.iter().any(|(name, _)| name == "error") {
            return Err(http::from_report(None, None, &Value::from_iter(choice.extra)));
        }
        let is_first = !self.has_choice;
        self.has_choice = true;
        if self.finish_reason.is_none() {
            self.finish_reason = choice.finish_reason.filter(|reason| !reason.is_empty());
        }
        self.side_bytes += gather(&mut self.extras.choice, choice.extra, Repeats::Append);
        match (choice.delta, choice.message) {
            (Some(delta), _) => self.add_fields(delta, false),
            (None, Some(message)) if is_first => self.add_fields(*message, true),
            // Some servers end a stream with the whole message again.
            (None, _) => Ok(Delta::default()),
        }
    }

    fn add_fields(&mut self, fields: Fields, is_whole: bool) -> Result<Delta, Error> {
        let Fields { content, reasoning_content, reasoning, tool_calls, mut extra } = fields;
        let mut delta = Delta::default();
        for (field, text) in [("reasoning_content", reasoning_content), ("reasoning", reasoning)] {
            if let Some(text) = text.filter(|text| !text.is_empty() && delta.reasoning.is_empty()) {
                delta.reasoning = text;
                self.reasoning_field.get_or_insert(field);
            }
        }
        match content {
            Value::Null => {}
            Value::String(text) => delta.content = text,
            parts => extra.push(("content".into(), parts)),
        }
        if !extra.is_empty() {
            self.add_rare_fields(extra, &mut delta)?;
        }
        self.reasoning.push_str(&delta.reasoning);
        self.content.push_str(&delta.content);

        for piece in tool_calls.into_iter().flatten() {
            let function = piece.function.unwrap_or_default();
            let arguments = match function.arguments {
                Value::Null => String::new(),
                Value::String(text) => text,
                parsed => parsed.to_string(),
            };
            let id = piece.id.as_str().unwrap_or_default();
            let name = function.name.as_str().unwrap_or_default();
            self.call_for(piece.index.as_u64(), id, name, is_whole)?.arguments.push_str(&arguments);
            delta.arguments.push_str(&arguments);
        }
        Ok(delta)
    }

    /// Content in parts, reasoning under its other names, and fields that we do not know.
    fn add_rare_fields(&mut self, extra: Extra, delta: &mut Delta) -> Result<(), Error> {
        let mut fields = Map::from_iter(extra);
        // A signature comes after the text that it signs, so every piece is kept until the end.
        let details = fields.get("reasoning_details").cloned();
        fields.insert("role".into(), "assistant".into());
        let mut message = Message::from_json(fields)
            .map_err(|error| Error::broken(format!("the upstream's message cannot be read: {error}")))?;
        message.extra.extend(details.map(|details| ("reasoning_details".into(), details)));
        delta.content += &message.text();
        if delta.reasoning.is_empty() {
            delta.reasoning = message.reasoning.unwrap_or_default();
        }
        self.side_bytes += gather(&mut self.extras.message, message.extra, Repeats::Join);
        Ok(())
    }

    /// The call that a piece belongs to, with the piece's id and name put in.
    ///
    /// Servers omit the index, give every call the same one, send the name late or in parts, or repeat it.
    fn call_for(
        &mut self,
        index: Option<u64>,
        id: &str,
        name: &str,
        is_whole: bool,
    ) -> Result<&mut ToolCall, Error> {
        let latest = self.calls.iter().rposition(|known| index.is_none() || known.index == index);
        let continued =
            latest.filter(|&place| !is_whole && !begins_another(&self.calls[place].call, index, id, name));
        let place = match continued {
            Some(place) => place,
            None if self.calls.len() < MAX_CALLS => {
                self.calls.push(IndexedCall { index, call: ToolCall::default() });
                self.calls.len() - 1
            }
            None => {
                return Err(Error::broken(format!("the upstream sent over {MAX_CALLS} calls in one turn")));
            }
        };
        let call = &mut self.calls[place].call;
        if call.id.is_empty() {
            call.id = id.into();
            self.side_bytes += id.len();
        }
        if call.name != name {
            call.name.push_str(name);
            self.side_bytes += name.len();
        }
        Ok(call)
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.calls.iter().map(|indexed| &indexed.call)
    }

    /// The message as far as it has come.
    pub(super) fn so_far(&self) -> Message {
        Message {
            reasoning: Some(self.reasoning.clone()).filter(|text| !text.is_empty()),
            tool_calls: self.calls().cloned().collect(),
            ..Message::new(Role::Assistant, &self.content)
        }
    }

    pub(super) fn into_message(self) -> (Message, Extras) {
        let mut extras = self.extras;
        // This drops `reasoning_details` where it only repeats the reasoning.
        let _ = take_reasoning(&mut extras.message);
        let message = Message {
            reasoning: Some(self.reasoning).filter(|text| !text.is_empty()),
            tool_calls: self.calls.into_iter().map(|indexed| indexed.call).collect(),
            ..Message::new(Role::Assistant, self.content)
        };
        (message, extras)
    }
}

/// Whether a piece with this index, id and name is no part of `call`.
fn begins_another(call: &ToolCall, index: Option<u64>, id: &str, name: &str) -> bool {
    if name.is_empty() {
        return false;
    }
    let has_other_id = !id.is_empty() && !call.id.is_empty() && id != call.id;
    let has_begun = !call.name.is_empty() && !call.arguments.is_empty();
    let is_unlabelled = index.is_none() && id.is_empty();
    has_other_id || (has_begun && (name != call.name || is_unlabelled))
}

/// What it means when an unknown field comes again in a later chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Repeats {
    Replace,
    /// Lists grow, as with `logprobs`.
    Append,
    /// Lists and strings grow, as with `refusal`.
    Join,
}

/// Returns about how many bytes of JSON `known` has grown by.
fn gather(
    known: &mut Map<String, Value>,
    more: impl IntoIterator<Item = (String, Value)>,
    repeats: Repeats,
) -> usize {
    let mut growth = 0;
    for (name, value) in more.into_iter().filter(|(_, value)| !value.is_null()) {
        let name_size = name.len();
        let value_size = size(&value);
        growth += match (known.entry(name).or_insert(Value::Null), value) {
            (Value::Object(known), Value::Object(more)) => gather(known, more, repeats),
            (Value::Array(known), Value::Array(more)) if repeats != Repeats::Replace => {
                known.extend(more);
                value_size
            }
            (Value::String(known), Value::String(more)) if repeats == Repeats::Join => {
                known.push_str(&more);
                more.len()
            }
            (known, value) => match std::mem::replace(known, value) {
                Value::Null => name_size + value_size,
                replaced => value_size.saturating_sub(size(&replaced)),
            },
        };
    }
    growth
}

fn size(value: &Value) -> usize {
    const PUNCTUATION: usize = 4;
    let inner = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(fields) => fields.iter().map(|(name, field)| name.len() + size(field)).sum(),
        _ => 0,
    };
    PUNCTUATION + inner
}
