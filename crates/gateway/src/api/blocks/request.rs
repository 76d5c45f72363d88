//! Reads what the requests of both APIs spell alike.

use serde_json::json;
use truetoken_codec::Role;
use truetoken_turn::{HistoryForm, Request};

use crate::{
    api::options::{self, MAX_MESSAGES},
    body::Fields,
    failure::Failure,
};

/// The fields of vLLM and SGLang that are sent on. No others are, since agents add fields with every release.
const SERVER_FIELDS: [&str; 2] = ["cache_salt", "priority"];

/// A field that asks for what cannot be given.
pub(crate) struct UnservedField {
    pub(crate) name: &'static str,
    /// What to do instead.
    pub(crate) advice: &'static str,
}

/// Refuses the first of these fields that asks for something.
pub(crate) fn refuse_unserved(fields: &Fields, unserved: &[UnservedField]) -> Result<(), Failure> {
    match unserved.iter().find(|field| asks_for(fields, field.name)) {
        Some(field) => Err(Failure::invalid(field.name, format!("is not served; {}", field.advice))),
        None => Ok(()),
    }
}

/// Whether the field is there, with a value that is not off or empty.
pub(crate) fn asks_for(fields: &Fields, name: &str) -> bool {
    let asks_nothing = [json!(false), json!(0), json!(""), json!([])];
    fields.get(name).is_some_and(|value| !asks_nothing.contains(value))
}

/// Refuses a block, item or choice for its `type`.
pub(crate) fn unserved_type(kind: &str, advice: &str) -> Failure {
    Failure::invalid("type", format!("is \"{kind:.64}\", which is not served; {advice}"))
}

/// Starts a request with its model, sampling, thinking and the fields that are sent on.
pub(crate) fn read_options(fields: &mut Fields, keeps_reasoning: bool) -> Result<Request, Failure> {
    let mut request = Request::default();
    request.model = options::read_model(fields)?;
    request.sampling = options::read_sampling(fields)?;
    request.stream = fields.take_flag("stream")?.unwrap_or(false);
    request.history_form = HistoryForm::Blocks;
    options::read_thinking(fields, &mut request)?;
    request.thinking.keep |= keeps_reasoning;
    for name in SERVER_FIELDS {
        if let Some(value) = fields.take_value(name) {
            request.passthrough.insert(name, value);
        }
    }
    Ok(request)
}

/// Removes a list of blocks, and reads each with its `type`. A string stands for one block of `text`.
pub(crate) fn read_blocks(
    fields: &mut Fields,
    name: &str,
    mut read: impl FnMut(&str, Fields) -> Result<(), Failure>,
) -> Result<(), Failure> {
    match fields.get_mut(name) {
        Some(text) if text.is_string() => *text = json!([{"type": "text", "text": text.take()}]),
        Some(other) if !other.is_array() => return Err(not_blocks(name)),
        _ => {}
    }
    fields.read_each(name, MAX_MESSAGES, |mut block| read(&block.require_string("type")?, block))
}

/// Refuses a user's message without `content`, which would otherwise vanish without a word.
pub(crate) fn check_content(role: Role, message: &Fields) -> Result<(), Failure> {
    if role == Role::User && !message.contains("content") {
        return Err(not_blocks("content"));
    }
    Ok(())
}

fn not_blocks(name: &str) -> Failure {
    Failure::invalid(name, "must be a string or a list of blocks")
}
