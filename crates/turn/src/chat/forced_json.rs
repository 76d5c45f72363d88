//! Reads forced calls that arrive as JSON in the content.
//!
//! Without `--tool-call-parser`, SGLang 1.0.1 still forces a call with a JSON schema, but leaves the model's
//! `[{"name": …, "parameters": …}]` unparsed (entrypoints/openai/serving_chat.py).

use serde::Deserialize;
use serde_json::value::RawValue;
use truetoken_codec::ToolCall;

/// Holds back the content of an attempt whose call was forced, for as long as it may be such JSON.
#[derive(Default)]
pub(super) struct ForcedJson {
    /// `None` where the content is known to be something else.
    held: Option<String>,
}

/// What the content turned out to be.
pub(super) enum Held {
    Calls(Vec<ToolCall>),
    Other(String),
}

#[derive(Deserialize)]
struct JsonCall<'a> {
    name: String,
    #[serde(borrow, alias = "arguments")]
    parameters: &'a RawValue,
}

impl ForcedJson {
    pub(super) fn new(is_forced: bool) -> Self {
        Self { held: is_forced.then(String::new) }
    }

    /// Takes more content, and gives back what is certainly not the JSON.
    pub(super) fn filter(&mut self, content: String) -> String {
        let Some(held) = &mut self.held else { return content };
        held.push_str(&content);
        match held.trim_start().chars().next() {
            None | Some('[' | '{') => String::new(),
            Some(_) => self.held.take().unwrap_or_default(),
        }
    }

    pub(super) fn finish(self) -> Held {
        let text = self.held.unwrap_or_default();
        let list = serde_json::from_str::<Vec<JsonCall<'_>>>(&text);
        match list.or_else(|_| serde_json::from_str(&text).map(|single| vec![single])) {
            Ok(calls) => Held::Calls(calls.into_iter().map(JsonCall::into_call).collect()),
            Err(_) => Held::Other(text),
        }
    }
}

impl JsonCall<'_> {
    fn into_call(self) -> ToolCall {
        ToolCall { id: String::new(), name: self.name, arguments: self.parameters.get().into() }
    }
}
