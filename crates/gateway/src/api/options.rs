//! Reads the options that mean the same in every API.

use std::{collections::BTreeMap, num::NonZeroUsize};

use serde::Deserialize;
use serde_json::{Map, Value};
use truetoken_turn::{Format, Request, Sampling};

use crate::{body::Fields, failure::Failure};

pub(super) const MAX_MESSAGES: usize = 100_000;
pub(super) const MAX_TOOLS: usize = 4096;
const MAX_TOP_LOGPROBS: usize = 100;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;
/// The name is repeated in every chunk, and outlives its request in what we learn of the model.
const MAX_MODEL_NAME_BYTES: usize = 1024;

pub(super) fn read_model(fields: &mut Fields) -> Result<Option<String>, Failure> {
    match fields.take_string("model")? {
        Some(name) if name.len() > MAX_MODEL_NAME_BYTES => {
            Err(Failure::invalid("model", format!("must be a name of at most {MAX_MODEL_NAME_BYTES} bytes")))
        }
        name => Ok(name.filter(|name| !name.is_empty())),
    }
}

pub(super) fn read_limit(fields: &mut Fields, name: &str) -> Result<Option<usize>, Failure> {
    Ok(fields.take(name, "a whole number of at least 1")?.map(NonZeroUsize::get))
}

/// The `thinking` of Anthropic and Moonshot.
#[derive(Default, Deserialize)]
struct ThinkingField {
    r#type: Option<String>,
    keep: Option<String>,
    effort: Option<String>,
    budget_tokens: Option<usize>,
}

impl ThinkingField {
    fn switch(&self) -> Result<Option<bool>, Failure> {
        match self.r#type.as_deref() {
            None => Ok(None),
            Some("enabled" | "adaptive" | "between_tools") => Ok(Some(true)),
            Some("disabled") => Ok(Some(false)),
            Some(_) => Err(Failure::invalid("thinking.type", r#"must be "enabled" or "disabled""#)),
        }
    }
}

/// The `reasoning` of OpenRouter and the Responses API.
#[derive(Default, Deserialize)]
struct ReasoningField {
    enabled: Option<bool>,
    effort: Option<String>,
    max_tokens: Option<i64>,
}

/// The effort that turns thinking off.
const NO_EFFORT: &str = "none";

/// Each server has its own switch for thinking, and clients are set up for any of them. The one closest to the
/// template wins, and an effort turns thinking on only where nothing turns it off.
pub(super) fn read_thinking(fields: &mut Fields, request: &mut Request) -> Result<(), Failure> {
    let mut variables: Map<String, Value> =
        fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    let thinking: ThinkingField =
        fields.take("thinking", r#"an object such as {"type": "disabled"}"#)?.unwrap_or_default();
    let reasoning: ReasoningField =
        fields.take("reasoning", r#"an object such as {"enabled": false}"#)?.unwrap_or_default();
    let mut effort = fields.take_string("reasoning_effort")?;
    if effort.is_none() || reasoning.effort.as_deref() == Some(NO_EFFORT) {
        effort = reasoning.effort.clone();
    }
    let switches = [
        take_template_switch(&mut variables, "thinking")?,
        take_template_switch(&mut variables, "enable_thinking")?,
        fields.take_flag("enable_thinking")?,
        thinking.switch()?,
        reasoning.enabled,
        effort.as_ref().map(|effort| effort != NO_EFFORT),
    ];
    request.conversation.thinking = switches.into_iter().flatten().next();
    request.thinking.effort = take_template_effort(&mut variables).or(thinking.effort).or(effort);
    request.thinking.effort.take_if(|effort| effort == NO_EFFORT);
    request.thinking.keep = thinking.keep.as_deref() == Some("all");
    request.thinking.budget =
        read_server_budget(fields)?.or(thinking.budget_tokens).or(as_budget(reasoning.max_tokens));
    request.conversation.variables = variables;
    Ok(())
}

/// vLLM's and llama.cpp's names for a limit on the reasoning.
fn read_server_budget(fields: &mut Fields) -> Result<Option<usize>, Failure> {
    let vllm = fields.take("thinking_token_budget", "a whole number")?;
    let llama_cpp = fields.take("reasoning_budget_tokens", "a whole number")?;
    Ok(as_budget(vllm.or(llama_cpp)))
}

/// A negative number means no limit.
fn as_budget(tokens: Option<i64>) -> Option<usize> {
    tokens?.try_into().ok()
}

/// An effort in words is mapped to one that the model takes. Any other value is the template's to read.
fn take_template_effort(variables: &mut Map<String, Value>) -> Option<String> {
    let effort =
        variables.get("reasoning_effort")?.as_str().filter(|&effort| effort != NO_EFFORT)?.to_owned();
    variables.shift_remove("reasoning_effort");
    Some(effort)
}

fn take_template_switch(variables: &mut Map<String, Value>, name: &str) -> Result<Option<bool>, Failure> {
    match variables.shift_remove(name) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::Bool(thinks)) => Ok(Some(thinks)),
        Some(_) => Err(Failure::invalid(format!("chat_template_kwargs.{name}"), "must be true or false")),
    }
}

pub(super) fn read_sampling(fields: &mut Fields) -> Result<Sampling, Failure> {
    let mut sampling = Sampling::default();
    sampling.temperature = fields.take_number("temperature", 0.0..=100.0)?;
    sampling.top_p = fields.take_number("top_p", 0.0..=1.0)?;
    sampling.top_k = fields.take("top_k", "a whole number")?;
    sampling.min_p = fields.take_number("min_p", 0.0..=1.0)?;
    sampling.presence_penalty = fields.take_number("presence_penalty", -2.0..=2.0)?;
    sampling.frequency_penalty = fields.take_number("frequency_penalty", -2.0..=2.0)?;
    sampling.repetition_penalty = fields.take_number("repetition_penalty", 0.0..=100.0)?;
    sampling.seed = fields.take("seed", "a whole number that fits in 64 bits with a sign")?;
    let bias: Option<BTreeMap<u32, f64>> =
        fields.take("logit_bias", "an object from token ids to numbers")?;
    sampling.logit_bias = bias.unwrap_or_default();
    Ok(sampling)
}

pub(super) fn read_stop(fields: &mut Fields, name: &str) -> Result<Vec<String>, Failure> {
    let expected = format!(
        "a string, or a list of at most {MAX_STOP_STRINGS}, each up to {MAX_STOP_STRING_BYTES} bytes"
    );
    if let Some(one @ Value::String(_)) = fields.get_mut(name) {
        *one = Value::Array(vec![one.take()]);
    }
    let mut strings: Vec<String> = fields.take(name, &expected)?.unwrap_or_default();
    strings.retain(|string| !string.is_empty());
    if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|string| string.len() > MAX_STOP_STRING_BYTES) {
        return Err(Failure::invalid(name, format!("must be {expected}")));
    }
    Ok(strings)
}

/// Reads the format of an answer, whose `schema` stands beside its `type`.
pub(super) fn read_format(mut format: Fields) -> Result<Format, Failure> {
    match format.require_string("type")?.as_str() {
        "text" => Ok(Format::Text),
        "json_object" => Ok(Format::JsonObject),
        "json_schema" => read_schema_format(format),
        _ => Err(Failure::invalid("type", r#"must be "text", "json_object" or "json_schema""#)),
    }
}

pub(super) fn read_schema_format(mut described: Fields) -> Result<Format, Failure> {
    if described.get("strict").is_some_and(|strict| !strict.is_boolean()) {
        return Err(Failure::invalid("strict", "must be true or false"));
    }
    match described.take_value("schema") {
        Some(schema) if schema.is_object() => Ok(Format::Schema { schema, labels: described.into_unread() }),
        _ => Err(Failure::invalid("schema", "must be a JSON Schema object")),
    }
}

pub(super) fn read_top_logprobs(fields: &mut Fields) -> Result<Option<usize>, Failure> {
    let expected = format!("a whole number from 0 to {MAX_TOP_LOGPROBS}");
    match fields.take("top_logprobs", &expected)? {
        Some(count) if count > MAX_TOP_LOGPROBS => {
            Err(Failure::invalid("top_logprobs", format!("must be {expected}")))
        }
        count => Ok(count),
    }
}
