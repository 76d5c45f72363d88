//! Reads a chat request.

use serde::Deserialize;
use serde_json::Value;
use truetoken_codec::{Message, Tool};
use truetoken_turn::{Request, ToolChoice};

use crate::{
    api::options::{
        MOST_MESSAGES, MOST_TOOLS, read_limit, read_model, read_sampling, read_stop, read_thinking,
    },
    body::Fields,
    failure::Failure,
};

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
    request.model = read_model(&mut fields)?;
    request.conversation.messages = read_messages(&mut fields)?;
    request.conversation.tools = read_tools(&mut fields)?;
    read_thinking(&mut fields, &mut request.conversation)?;
    request.tool_choice = read_tool_choice(&mut fields, &request.conversation.tools)?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);
    request.sampling = read_sampling(&mut fields)?;
    request.stop = read_stop(&mut fields, "stop")?;
    let mut limit = |name| read_limit(&mut fields, name);
    request.max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?);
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
