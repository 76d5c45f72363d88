//! The user's own chat requests, as checks.

use std::str::FromStr;

use serde_json::{Deserializer, Value};

use super::{Check, Expect, Script};
use crate::{Error, Options, Target, text};

/// Chat requests to send in place of the built-in checks.
#[derive(Clone, Debug)]
pub struct Requests(Vec<Value>);

/// Reads JSON Lines, one JSON object or a list of them. A line of a batch file counts as its `body`.
impl FromStr for Requests {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // Files that were joined with `cat` have byte order marks on later lines too.
        let text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
        let mut values = Vec::new();
        for value in Deserializer::from_str(&text).into_iter() {
            match value {
                Ok(Value::Array(list)) => values.extend(list),
                Ok(request) => values.push(request),
                Err(error) => {
                    return Err(Error::new(format!(
                        "it is not JSON ({error}); write one chat request a line"
                    )));
                }
            }
        }
        if values.is_empty() {
            return Err(Error::new("it is empty; write one chat request a line"));
        }
        let mut requests = Vec::new();
        for (value, number) in values.into_iter().zip(1..) {
            requests.push(chat_body(value, number)?);
        }
        Ok(Self(requests))
    }
}

fn chat_body(mut request: Value, number: usize) -> Result<Value, Error> {
    if request["body"]["messages"].is_array() {
        request = request["body"].take();
    }
    let is_chat = request["messages"]
        .as_array()
        .is_some_and(|list| !list.is_empty() && list.iter().all(Value::is_object));
    let Some(fields) = request.as_object_mut().filter(|_| is_chat) else {
        return Err(Error::new(format!(
            "request {number} has no list of `messages`; write a chat request's body"
        )));
    };
    // The probe chooses whether to stream, and repeats a request itself.
    fields.retain(|name, _| !["stream", "stream_options", "n"].contains(&name.as_str()));
    for message in request["messages"].as_array_mut().into_iter().flatten() {
        // The samples of Moonshot's K2 Vendor Verifier have this role, which its runner renames too.
        if message["role"] == "_input" {
            message["role"] = "system".into();
        }
    }
    Ok(request)
}

impl Requests {
    pub(super) fn checks(&self, target: &Target, options: &Options) -> Vec<Check> {
        self.0.iter().zip(1..).map(|(request, number)| check(request, number, target, options)).collect()
    }
}

fn check(request: &Value, number: usize, target: &Target, options: &Options) -> Check {
    let mut body = request.clone();
    body["model"] = target.model.as_str().into();
    if let Some(limit) = options.max_tokens {
        let field = if body["max_completion_tokens"].is_u64() {
            "max_completion_tokens"
        } else {
            target.server.capabilities().token_limit_field
        };
        body[field] = limit.get().into();
    }
    let last_text = target.server.endpoint.without_key(last_text(request).unwrap_or_default());
    Check {
        name: format!("request {number}"),
        about: text::excerpt(&last_text, 80),
        script: Script::Turn(body.into(), Expect::Anything),
        contrast: None,
    }
}

/// The text of the request's last message, or of that message's first part.
fn last_text(request: &Value) -> Option<&str> {
    let content = &request["messages"].as_array()?.last()?["content"];
    content.as_str().or(content[0]["text"].as_str())
}
