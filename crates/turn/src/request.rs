//! What a caller asks of one turn, whichever API it came by.

use std::{any::Any, collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use truetoken_codec::{Conversation, Family, Message, Tool};

/// One turn to generate.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// What logs know it by. See [`Endpoint::on_behalf_of`](crate::Endpoint::on_behalf_of).
    pub id: Option<Arc<str>>,
    /// The history and the tools.
    pub conversation: Conversation,
    /// The model that the caller named. It counts only where the driver has none of its own.
    pub model: Option<String>,
    /// The most tokens to sample, over all attempts. Without it, the context is the limit.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Strings that end the turn when they appear in its content.
    pub stop: Vec<String>,
    /// Which calls are allowed or required.
    pub tool_choice: ToolChoice,
    /// Whether to deliver only the first call.
    pub single_call: bool,
    /// Whether to deliver text as it is written.
    pub stream: bool,
    /// The chat API's fields that have several spellings, as the caller wrote them: `thinking`, `reasoning`,
    /// `reasoning_effort`, `enable_thinking`, `chat_template_kwargs` and `max_completion_tokens`. Their meaning
    /// is in the fields above; a server whose dialect we don't know gets them as they are.
    pub as_written: Map<String, Value>,
    /// The chat API's fields that we don't know. They pass through in chat mode.
    pub extra: Map<String, Value>,
    /// Dropped with the request, such as its share of a memory budget. That can be after its turn is dropped, since
    /// rendering cannot be interrupted.
    pub tether: Option<Arc<dyn Any + Send + Sync>>,
}

/// Which calls are allowed or required.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// No call.
    None,
    /// At least one call.
    Required,
    /// A call to this tool.
    Named(String),
}

/// How tokens are chosen, under vLLM's names. What is absent is left to the model's own settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the chat API defines them")]
pub struct Sampling {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    /// Zero or less keeps every token.
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub repetition_penalty: Option<f64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub logit_bias: BTreeMap<u32, f64>,
    pub seed: Option<i64>,
}

impl Sampling {
    /// Gives every setting but the seed a value: this one's, else the model's in `defaults`, else the one that
    /// changes nothing. Servers' own defaults differ, so none is left to them.
    pub fn filled(&self, defaults: &Map<String, Value>) -> Self {
        let fill = |given: Option<f64>, name, neutral| {
            Some(given.or_else(|| defaults.get(name)?.as_f64()).unwrap_or(neutral))
        };
        let top_k = self.top_k.or_else(|| defaults.get("top_k")?.as_i64());
        Self {
            temperature: fill(self.temperature, "temperature", 1.0),
            top_p: fill(self.top_p, "top_p", 1.0),
            top_k: Some(top_k.filter(|&count| count > 0).unwrap_or(-1)),
            min_p: fill(self.min_p, "min_p", 0.0),
            presence_penalty: fill(self.presence_penalty, "presence_penalty", 0.0),
            frequency_penalty: fill(self.frequency_penalty, "frequency_penalty", 0.0),
            repetition_penalty: fill(self.repetition_penalty, "repetition_penalty", 1.0),
            ..self.clone()
        }
    }

    /// The settings that have a value.
    pub(crate) fn to_json(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut fields)) = serde_json::to_value(self) else { return Map::new() };
        fields.retain(|_, value| !value.is_null());
        fields
    }
}

impl Request {
    /// Whether the turn may hold calls.
    pub(crate) fn allows_calls(&self) -> bool {
        self.tool_choice != ToolChoice::None && !self.conversation.tools.is_empty()
    }

    pub(crate) fn allows_call_to(&self, name: &str) -> bool {
        match &self.tool_choice {
            ToolChoice::Named(only) => name == only,
            _ => self.allows_calls(),
        }
    }

    pub(crate) fn requires_call(&self) -> bool {
        self.allows_calls() && self.tool_choice != ToolChoice::Auto
    }

    /// The only tool that the turn may call, if there is no choice.
    pub(crate) fn only_tool(&self) -> Option<&Tool> {
        match (&self.tool_choice, self.conversation.tools.as_slice()) {
            (ToolChoice::Named(name), _) => self.tool(name),
            (_, [tool]) => Some(tool),
            _ => None,
        }
    }

    pub(crate) fn tool(&self, name: &str) -> Option<&Tool> {
        self.conversation.tools.iter().find(|tool| tool.name() == name)
    }

    /// The first part of this request that only a server's chat API can honour: its field, and what it is.
    pub(crate) fn beyond_token_mode(&self, family: Family) -> Option<(String, &'static str)> {
        if self.conversation.messages.iter().any(Message::has_media) {
            return Some(("messages".into(), "has an image or other attachment"));
        }
        let is_prefill = |last: &Message| {
            ["partial", "prefix"].iter().any(|&flag| last.extra.get(flag) == Some(&true.into()))
        };
        if self.conversation.messages.last().is_some_and(is_prefill) {
            return Some(("messages".into(), "ends with a turn to be continued"));
        }
        if self.allows_calls() && !family.has_calls() {
            return Some(("tools".into(), "asks for calls from a model that has no known markup for them"));
        }
        let unknown = self.extra.iter().find(|(name, value)| !leaves_output_alone(name, value));
        let switch = || self.unknown_switch().map(|(switch, key)| format!("{switch}.{key}"));
        let unknown = unknown.map(|(name, _)| name.clone()).or_else(switch);
        unknown.map(|name| (name, "is a parameter that token mode cannot honour"))
    }

    /// A switch for thinking that has a setting we don't know, and that setting.
    pub(crate) fn unknown_switch(&self) -> Option<(&'static str, &str)> {
        let switches = [("thinking", ["type", "keep"]), ("reasoning", ["enabled", "effort"])];
        switches.into_iter().find_map(|(switch, known)| {
            let mut keys = self.as_written.get(switch)?.as_object()?.keys();
            keys.find(|key| !known.contains(&key.as_str())).map(|key| (switch, key.as_str()))
        })
    }
}

/// Whether a field is bookkeeping, or has the value that asks for nothing.
fn leaves_output_alone(name: &str, value: &Value) -> bool {
    match name {
        "user" | "metadata" | "safety_identifier" | "service_tier" | "usage" => true,
        "prompt_cache_key" | "prompt_cache_retention" => true,
        "store" | "logprobs" | "echo" => value == false,
        "top_logprobs" => value == 0,
        "response_format" => value["type"] == "text",
        "modalities" => value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text")),
        _ => false,
    }
}
