//! How tokens are chosen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Sampling settings, under vLLM's names. What is absent is left to the next source: the operator, then the server,
/// then the model's files.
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
    /// The settings under which the model's own distribution is sampled unchanged.
    const NEUTRAL: Self = Self {
        temperature: Some(1.0),
        top_p: Some(1.0),
        top_k: Some(-1),
        min_p: Some(0.0),
        presence_penalty: Some(0.0),
        frequency_penalty: Some(0.0),
        repetition_penalty: Some(1.0),
        logit_bias: BTreeMap::new(),
        seed: None,
    };

    /// Reads the settings that a `generation_config.json` or a server gives as defaults.
    pub(crate) fn from_defaults(defaults: &Map<String, Value>) -> Self {
        Self {
            temperature: defaults.get("temperature").and_then(Value::as_f64),
            top_p: defaults.get("top_p").and_then(Value::as_f64),
            top_k: defaults.get("top_k").and_then(Value::as_i64),
            min_p: defaults.get("min_p").and_then(Value::as_f64),
            presence_penalty: defaults.get("presence_penalty").and_then(Value::as_f64),
            frequency_penalty: defaults.get("frequency_penalty").and_then(Value::as_f64),
            repetition_penalty: defaults.get("repetition_penalty").and_then(Value::as_f64),
            ..Self::default()
        }
    }

    /// These settings, with `fallback`'s where they have none. The seed and the bias are never taken from it.
    pub fn or(&self, fallback: &Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_p: self.top_p.or(fallback.top_p),
            top_k: self.top_k.or(fallback.top_k),
            min_p: self.min_p.or(fallback.min_p),
            presence_penalty: self.presence_penalty.or(fallback.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(fallback.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(fallback.repetition_penalty),
            ..self.clone()
        }
    }

    /// Gives every setting but the seed a value: this one's, else the model's in `defaults`, else the one that
    /// changes nothing. Nothing is then left to a server.
    pub fn filled(&self, defaults: &Map<String, Value>) -> Self {
        self.or(&Self::from_defaults(defaults)).or(&Self::NEUTRAL).with_no_top_k_as(-1)
    }

    /// Spells "keep every token" as `off`, since servers accept different numbers for it.
    pub(crate) fn with_no_top_k_as(mut self, off: i64) -> Self {
        if self.top_k.is_some_and(|count| count <= 0) {
            self.top_k = Some(off);
        }
        self
    }

    /// The settings that have a value.
    pub(crate) fn to_json(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut fields)) = serde_json::to_value(self) else { return Map::new() };
        fields.retain(|_, value| !value.is_null());
        fields
    }
}
