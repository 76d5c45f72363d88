//! The fields of a chat request that have no typed place. Their names can be listed, and their values only sent on.

use std::sync::Arc;

use serde_json::{Map, Value};

/// Fields that say who asks or how to bill, and change nothing that the model writes.
const BOOKKEEPING: [&str; 11] = [
    "user",
    "metadata",
    "store",
    "usage",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "request_id",
    "session_id",
];

/// Fields with which the chat APIs of vLLM 0.32, SGLang 1.0.1, llama.cpp 9222 and OpenAI change the prompt, the
/// answer or the form of the reply.
const ANSWER_CHANGING: [&str; 42] = [
    "add_special_tokens",
    "allowed_token_ids",
    "audio",
    "bad_words",
    "best_of",
    "chat_template",
    "custom_logit_processor",
    "documents",
    "dry_multiplier",
    "dynatemp_range",
    "ebnf",
    "echo",
    "function_call",
    "functions",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "ignore_eos",
    "json_schema",
    "logits_processors",
    "lora",
    "lora_path",
    "min_tokens",
    "mirostat",
    "mm_processor_kwargs",
    "modalities",
    "prompt_logprobs",
    "regex",
    "response_format",
    "return_hidden_states",
    "return_token_ids",
    "stop_regex",
    "stop_token_ids",
    "structural_tag",
    "structured_outputs",
    "truncate_prompt_tokens",
    "typical_p",
    "use_beam_search",
    "web_search_options",
    "xtc_probability",
];

/// What leaving a field out would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FieldEffect {
    /// Nothing: it is bookkeeping, or has the value that asks for nothing.
    None,
    /// The caller would get another answer than it asked for.
    ChangesAnswer,
    /// We don't know the field.
    Unknown,
}

/// What a request holds beside its typed fields. Clones share the values.
#[derive(Clone, Debug, Default)]
pub struct Passthrough {
    fields: Arc<Map<String, Value>>,
    spellings: Arc<Map<String, Value>>,
}

impl Passthrough {
    /// Keeps a field that we don't read, for a server that may.
    pub fn insert(&mut self, name: impl Into<String>, value: Value) {
        Arc::make_mut(&mut self.fields).insert(name.into(), value);
    }

    /// Keeps the caller's own spelling of a field that we did read, such as `enable_thinking`. A server of unknown
    /// kind gets that, since the caller may know what it reads and we don't.
    pub fn keep_spelling(&mut self, name: impl Into<String>, value: Value) {
        Arc::make_mut(&mut self.spellings).insert(name.into(), value);
    }

    /// Each field's name, and what leaving it out would do.
    pub(crate) fn effects(&self) -> impl Iterator<Item = (&str, FieldEffect)> {
        self.fields.iter().map(|(name, value)| (name.as_str(), effect(name, value)))
    }

    /// Every field, as the start of a chat request.
    pub(crate) fn all_fields(&self) -> Map<String, Value> {
        Map::clone(&self.fields)
    }

    /// Copies the fields with these names into `body`.
    pub(crate) fn forward(&self, names: &[&str], body: &mut Value) {
        copy_fields(&self.fields, names, body);
    }

    /// Copies the caller's spellings of these fields into `body`.
    pub(crate) fn forward_spellings(&self, names: &[&str], body: &mut Value) {
        copy_fields(&self.spellings, names, body);
    }

    /// Whether the caller wrote any of these spellings.
    pub(crate) fn has_spelling(&self, names: &[&str]) -> bool {
        names.iter().any(|&name| self.spellings.contains_key(name))
    }
}

fn copy_fields(fields: &Map<String, Value>, names: &[&str], body: &mut Value) {
    for &name in names {
        if let Some(value) = fields.get(name) {
            body[name] = value.clone();
        }
    }
}

fn effect(name: &str, value: &Value) -> FieldEffect {
    if BOOKKEEPING.contains(&name) {
        FieldEffect::None
    } else if !ANSWER_CHANGING.contains(&name) {
        FieldEffect::Unknown
    } else if asks_for_nothing(name, value) {
        FieldEffect::None
    } else {
        FieldEffect::ChangesAnswer
    }
}

fn asks_for_nothing(name: &str, value: &Value) -> bool {
    match (name, value) {
        ("modalities", Value::Array(kinds)) => kinds.iter().all(|kind| kind == "text"),
        ("best_of" | "typical_p", number) => number.as_f64() == Some(1.0),
        // Zero asks for the log-probability of each token alone.
        ("prompt_logprobs", _) => false,
        (_, Value::Bool(is_on)) => !is_on,
        (_, Value::Number(number)) => number.as_f64() == Some(0.0),
        (_, Value::String(text)) => text.is_empty(),
        (_, Value::Array(items)) => items.is_empty(),
        (_, Value::Object(_) | Value::Null) => false,
    }
}
