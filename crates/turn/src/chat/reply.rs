//! Gathers a chat reply, whole or in chunks, into the message that the server meant.

use serde::Deserialize;
use serde_json::{Map, Value};
use truetoken_codec::{Message, Role, ToolCall, take_reasoning};

use crate::{Error, Extras, Usage, upstream};

/// The most calls in one turn.
const MOST_CALLS: usize = 1024;

/// The fields of a reply that we write ourselves.
const ENVELOPE: [&str; 5] = ["id", "object", "created", "model", "obfuscation"];

/// A whole reply, or an event of a stream.
#[derive(Deserialize)]
pub(super) struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Map<String, Value>>,
    #[serde(flatten)]
    extra: Map<String, Value>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Map<String, Value>>,
    message: Option<Map<String, Value>>,
    finish_reason: Option<String>,
    /// Where Moonshot puts it.
    usage: Option<Map<String, Value>>,
    #[serde(flatten)]
    extra: Map<String, Value>,
}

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
    /// Each call, with the index that the server gave it.
    calls: Vec<(Option<u64>, ToolCall)>,
    extras: Extras,
    /// The field that reasoning came in.
    pub(super) reasoning_field: Option<&'static str>,
    pub(super) finish_reason: Option<String>,
    pub(super) usage: Option<Usage>,
    pub(super) has_choice: bool,
}

impl Reply {
    pub(super) fn add(&mut self, chunk: Chunk) -> Result<Delta, Error> {
        gather(&mut self.extras.reply, chunk.extra, Repeats::Replace);
        let mut choice = chunk.choices.into_iter().flatten().next();
        if let Some(usage) = chunk.usage.or_else(|| choice.as_mut()?.usage.take()) {
            self.usage = Some(Usage::from_json(usage));
        }
        let Some(choice) = choice else { return Ok(Delta::default()) };
        // OpenRouter reports a provider's failure here.
        if choice.extra.get("error").is_some_and(|error| !error.is_null()) {
            return Err(upstream::from_report(None, None, &choice.extra.into()));
        }
        let is_first = !std::mem::replace(&mut self.has_choice, true);
        self.finish_reason =
            self.finish_reason.take().or(choice.finish_reason.filter(|reason| !reason.is_empty()));
        gather(&mut self.extras.choice, choice.extra, Repeats::Append);
        // Some servers end a stream with the whole message again.
        let is_whole = choice.delta.is_none();
        self.add_fields(choice.delta.or(choice.message.filter(|_| is_first)).unwrap_or_default(), is_whole)
    }

    fn add_fields(&mut self, mut fields: Map<String, Value>, is_whole: bool) -> Result<Delta, Error> {
        let has_text =
            |field: &&str| fields.get(*field).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
        self.reasoning_field =
            self.reasoning_field.or_else(|| ["reasoning_content", "reasoning"].into_iter().find(has_text));
        let calls = fields.shift_remove("tool_calls");
        // A signature comes after the text that it signs, so every piece is kept until the end.
        let details = fields.get("reasoning_details").cloned();
        fields.insert("role".into(), "assistant".into());
        let mut message = Message::from_json(fields)
            .map_err(|error| Error::broken(format!("the upstream's message cannot be read: {error}")))?;
        message.extra.extend(details.map(|details| ("reasoning_details".into(), details)));

        let content = message.text();
        let mut delta =
            Delta { reasoning: message.reasoning.unwrap_or_default(), content, arguments: String::new() };
        self.reasoning.push_str(&delta.reasoning);
        self.content.push_str(&delta.content);
        gather(&mut self.extras.message, message.extra, Repeats::Join);
        for piece in calls.as_ref().and_then(Value::as_array).into_iter().flatten() {
            let arguments = match &piece["function"]["arguments"] {
                Value::Null => String::new(),
                Value::String(text) => text.clone(),
                parsed => parsed.to_string(),
            };
            self.call_for(piece, is_whole)?.arguments.push_str(&arguments);
            delta.arguments.push_str(&arguments);
        }
        Ok(delta)
    }

    /// The call that a piece belongs to, with the piece's id and name put in.
    ///
    /// Servers omit the index, give every call the same one, send the name late or in parts, or repeat it.
    fn call_for(&mut self, piece: &Value, is_whole: bool) -> Result<&mut ToolCall, Error> {
        let index = piece["index"].as_u64();
        let [id, name] =
            [&piece["id"], &piece["function"]["name"]].map(|text| text.as_str().unwrap_or_default());
        let begins_another = |call: &ToolCall| {
            let has_other_id = !id.is_empty() && !call.id.is_empty() && id != call.id;
            let has_begun = !call.name.is_empty() && !call.arguments.is_empty();
            !name.is_empty()
                && (has_other_id || (has_begun && (name != call.name || (index.is_none() && id.is_empty()))))
        };
        let latest = self.calls.iter().rposition(|(known, _)| index.is_none() || *known == index);
        let place = match latest.filter(|&place| !is_whole && !begins_another(&self.calls[place].1)) {
            Some(place) => place,
            None if self.calls.len() < MOST_CALLS => {
                self.calls.push((index, ToolCall::default()));
                self.calls.len() - 1
            }
            None => {
                return Err(Error::broken(format!("the upstream sent over {MOST_CALLS} calls in one turn")));
            }
        };
        let call = &mut self.calls[place].1;
        if call.id.is_empty() {
            call.id = id.into();
        }
        if call.name != name {
            call.name.push_str(name);
        }
        Ok(call)
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.calls.iter().map(|(_, call)| call)
    }

    pub(super) fn into_message(self) -> (Message, Extras) {
        let mut extras = self.extras;
        extras.reply.retain(|name, _| !ENVELOPE.contains(&name.as_str()));
        extras.choice.shift_remove("index");
        // This drops `reasoning_details` where it only repeats the reasoning.
        let _ = take_reasoning(&mut extras.message);
        let message = Message {
            reasoning: Some(self.reasoning).filter(|text| !text.is_empty()),
            tool_calls: self.calls.into_iter().map(|(_, call)| call).collect(),
            ..Message::new(Role::Assistant, self.content)
        };
        (message, extras)
    }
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

fn gather(known: &mut Map<String, Value>, more: Map<String, Value>, repeats: Repeats) {
    for (name, value) in more.into_iter().filter(|(_, value)| !value.is_null()) {
        match (known.entry(name).or_insert(Value::Null), value) {
            (Value::Object(known), Value::Object(more)) => gather(known, more, repeats),
            (Value::Array(known), Value::Array(more)) if repeats != Repeats::Replace => known.extend(more),
            (Value::String(known), Value::String(more)) if repeats == Repeats::Join => known.push_str(&more),
            (known, value) => *known = value,
        }
    }
}
