//! The user's own chat requests, as checks.

use std::str::FromStr;

use serde_json::{Deserializer, Value};
use truetoken_turn::Dialect;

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
        let mut requests = Vec::new();
        for value in Deserializer::from_str(&text).into_iter() {
            let not_json =
                |error| Error::new(format!("it is not JSON ({error}); write one chat request a line"));
            match value.map_err(not_json)? {
                Value::Array(list) => requests.extend(list),
                request => requests.push(request),
            }
        }
        if requests.is_empty() {
            return Err(Error::new("it is empty; write one chat request a line"));
        }
        requests.into_iter().zip(1..).map(prepare).collect::<Result<_, _>>().map(Self)
    }
}

fn prepare((mut request, number): (Value, usize)) -> Result<Value, Error> {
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
        let check = |(request, number): (&Value, usize)| {
            let mut body = request.clone();
            body["model"] = target.model.as_str().into();
            if let Some(limit) = options.max_tokens {
                let is_newer =
                    target.server.dialect == Dialect::Moonshot || body["max_completion_tokens"].is_u64();
                body[if is_newer { "max_completion_tokens" } else { "max_tokens" }] = limit.get().into();
            }
            let last =
                request["messages"].as_array().and_then(|list| list.last()).map(|last| &last["content"]);
            let last = last.and_then(|content| content.as_str().or(content[0]["text"].as_str()));
            Check {
                name: format!("request {number}"),
                about: text::excerpt(&target.server.endpoint.without_key(last.unwrap_or_default()), 80),
                script: Script::Turn(body.into(), Expect::Anything),
                contrast: None,
            }
        };
        self.0.iter().zip(1..).map(check).collect()
    }
}
