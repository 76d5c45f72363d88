//! Reads a chat request.

use std::{collections::BTreeMap, num::NonZeroUsize};

use serde::Deserialize;
use serde_json::{Map, Value};
use truetoken_codec::{Conversation, Message, Tool};
use truetoken_turn::{Request, Sampling, ToolChoice};

use crate::{body::Fields, failure::Failure};

const MOST_MESSAGES: usize = 100_000;
const MOST_TOOLS: usize = 4096;
const MOST_STOP_STRINGS: usize = 64;
const LONGEST_STOP_STRING: usize = 1024;

/// The fields that have several spellings, which a server of unknown dialect gets as they were written.
const AS_WRITTEN: [&str; 6] = [
    "thinking",
    "reasoning",
    "reasoning_effort",
    "enable_thinking",
    "chat_template_kwargs",
    "max_completion_tokens",
];

pub(super) struct ChatRequest {
    pub(super) request: Request,
    pub(super) include_usage: Option<bool>,
}

pub(super) fn read(mut fields: Fields) -> Result<ChatRequest, Failure> {
    #[derive(Deserialize)]
    struct StreamOptions {
        include_usage: Option<bool>,
    }

    if fields.take::<u64>("n", "1")?.is_some_and(|count| count != 1) {
        return Err(Failure::invalid("n", "must be 1; send one request for each choice"));
    }
    let mut request = Request::default();
    request.as_written =
        AS_WRITTEN.into_iter().filter_map(|name| Some((name.into(), fields.0.get(name)?.clone()))).collect();
    request.model = fields.take("model", "a string")?.filter(|name: &String| !name.is_empty());
    request.conversation.messages = read_messages(&mut fields)?;
    request.conversation.tools = read_tools(&mut fields)?;
    read_thinking(&mut fields, &mut request.conversation)?;
    request.tool_choice = read_tool_choice(&mut fields, &request.conversation.tools)?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);
    request.sampling = read_sampling(&mut fields)?;
    request.stop = read_stop(&mut fields)?;
    let mut limit = |name| fields.take::<NonZeroUsize>(name, "a whole number of at least 1");
    request.max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?).map(NonZeroUsize::get);
    request.stream = fields.take_flag("stream")?.unwrap_or(false);
    let options: Option<StreamOptions> =
        fields.take("stream_options", r#"an object such as {"include_usage": true}"#)?;
    request.extra = fields.0;
    Ok(ChatRequest { request, include_usage: options.and_then(|options| options.include_usage) })
}

fn read_messages(fields: &mut Fields) -> Result<Vec<Message>, Failure> {
    let messages = fields.take_list("messages", MOST_MESSAGES)?;
    if messages.is_empty() {
        return Err(Failure::invalid("messages", "must be a list of at least one message"));
    }
    let read = |(index, message)| match message {
        Value::Object(message) => Message::from_json(message).map_err(|error| {
            Failure::invalid(
                format!("messages[{index}].{}", error.field),
                format!("must be {}", error.expected),
            )
        }),
        _ => Err(Failure::invalid(
            format!("messages[{index}]"),
            "must be an object with a `role` and `content`",
        )),
    };
    messages.into_iter().enumerate().map(read).collect()
}

fn read_tools(fields: &mut Fields) -> Result<Vec<Tool>, Failure> {
    let read = |(index, declaration)| {
        let wrong = |field, problem| Failure::invalid(format!("tools[{index}].function.{field}"), problem);
        let tool = Tool::new(declaration)
            .ok_or_else(|| wrong("name", "must be a string; only function tools are served"))?;
        match tool.parameters() {
            Some(schema) if !schema.is_object() => Err(wrong("parameters", "must be a JSON Schema object")),
            _ => Ok(tool),
        }
    };
    fields.take_list("tools", MOST_TOOLS)?.into_iter().enumerate().map(read).collect()
}

fn read_tool_choice(fields: &mut Fields, tools: &[Tool]) -> Result<ToolChoice, Failure> {
    let wrong = |problem: &str| Err(Failure::invalid("tool_choice", problem));
    let Some(choice) = fields.0.shift_remove("tool_choice") else { return Ok(ToolChoice::Auto) };
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) if tools.is_empty() => wrong("requires a call, but `tools` declares none"),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) if tools.iter().any(|tool| tool.name() == name) => Ok(ToolChoice::Named(name.into())),
        (_, Some(_)) => wrong("names a function that `tools` does not declare"),
        _ => wrong(r#"must be "auto", "none", "required" or {"type": "function", "function": {"name": …}}"#),
    }
}

/// Each server has its own switch for thinking, and clients are set up for any of them. The one closest to the
/// template wins.
fn read_thinking(fields: &mut Fields, conversation: &mut Conversation) -> Result<(), Failure> {
    #[derive(Default, Deserialize)]
    struct Thinking {
        r#type: Option<String>,
        keep: Option<String>,
    }
    #[derive(Default, Deserialize)]
    struct Reasoning {
        enabled: Option<bool>,
        effort: Option<String>,
    }

    let mut variables: Map<String, Value> =
        fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    let mut variable = |name| match variables.shift_remove(name) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::Bool(thinks)) => Ok(Some(thinks)),
        Some(_) => Err(Failure::invalid(format!("chat_template_kwargs.{name}"), "must be true or false")),
    };
    let thinking: Thinking =
        fields.take("thinking", r#"an object such as {"type": "disabled"}"#)?.unwrap_or_default();
    let reasoning: Reasoning =
        fields.take("reasoning", r#"an object such as {"enabled": false}"#)?.unwrap_or_default();
    let effort = fields.take::<String>("reasoning_effort", "a string")?.or(reasoning.effort);
    let switches = [
        variable("thinking")?,
        variable("enable_thinking")?,
        fields.take_flag("enable_thinking")?,
        match thinking.r#type.as_deref() {
            None => None,
            Some("enabled" | "adaptive") => Some(true),
            Some("disabled") => Some(false),
            Some(_) => return Err(Failure::invalid("thinking.type", r#"must be "enabled" or "disabled""#)),
        },
        reasoning.enabled,
        effort.as_ref().map(|effort| effort != "none"),
    ];
    conversation.thinking = switches.into_iter().flatten().next();
    if let Some(effort) = effort.filter(|effort| effort != "none") {
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    if thinking.keep.as_deref() == Some("all") {
        variables.entry("preserve_thinking").or_insert(true.into());
    }
    conversation.variables = variables;
    Ok(())
}

fn read_sampling(fields: &mut Fields) -> Result<Sampling, Failure> {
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

fn read_stop(fields: &mut Fields) -> Result<Vec<String>, Failure> {
    let expected =
        format!("a string, or a list of at most {MOST_STOP_STRINGS}, each up to {LONGEST_STOP_STRING} bytes");
    if let Some(one @ Value::String(_)) = fields.0.get_mut("stop") {
        *one = Value::Array(vec![one.take()]);
    }
    let mut strings: Vec<String> = fields.take("stop", &expected)?.unwrap_or_default();
    strings.retain(|string| !string.is_empty());
    if strings.len() > MOST_STOP_STRINGS || strings.iter().any(|string| string.len() > LONGEST_STOP_STRING) {
        return Err(Failure::invalid("stop", format!("must be {expected}")));
    }
    Ok(strings)
}
