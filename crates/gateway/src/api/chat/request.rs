//! Reads a chat request.

use serde::Deserialize;
use serde_json::Value;
use truetoken_codec::{Faults, Message, Tool};
use truetoken_turn::{Request, ToolChoice};

use super::reply::StreamUsage;
use crate::{
    api::{
        ParsedRequest, hosted,
        options::{MAX_MESSAGES, MAX_TOOLS, read_limit, read_model, read_sampling, read_stop, read_thinking},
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

pub(super) fn read(mut fields: Fields) -> Result<ParsedRequest<StreamUsage>, Failure> {
    if fields.take::<u64>("n", "1")?.is_some_and(|count| count != 1) {
        return Err(Failure::invalid("n", "must be 1; send one request for each choice"));
    }
    let mut request = Request::default();
    let mut repairs = Faults::default();
    for name in AS_WRITTEN {
        if let Some(value) = fields.get(name) {
            request.as_written.insert(name.into(), value.clone());
        }
    }
    request.model = read_model(&mut fields)?;
    request.conversation.messages = read_messages(&mut fields)?;
    request.conversation.tools = read_tools(&mut fields, &mut repairs)?;
    read_thinking(&mut fields, &mut request.conversation)?;
    request.tool_choice = read_tool_choice(&mut fields, &request.conversation.tools)?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);
    request.sampling = read_sampling(&mut fields)?;
    request.stop = read_stop(&mut fields, "stop")?;
    let max_completion_tokens = read_limit(&mut fields, "max_completion_tokens")?;
    let max_tokens = read_limit(&mut fields, "max_tokens")?;
    request.max_tokens = max_completion_tokens.or(max_tokens);
    request.stream = fields.take_flag("stream")?.unwrap_or(false);
    let reply_options = read_stream_usage(&mut fields)?;
    let user = fields.get_str("user").map(String::from);
    request.extra = fields.into_unread();
    Ok(ParsedRequest { request, repairs, user, reply_options })
}

fn read_stream_usage(fields: &mut Fields) -> Result<StreamUsage, Failure> {
    #[derive(Deserialize)]
    struct StreamOptions {
        include_usage: Option<bool>,
    }

    let options: Option<StreamOptions> =
        fields.take("stream_options", r#"an object such as {"include_usage": true}"#)?;
    Ok(match options.and_then(|options| options.include_usage) {
        Some(true) => StreamUsage::OwnChunk,
        Some(false) => StreamUsage::Omitted,
        None => StreamUsage::InLastChunk,
    })
}

fn read_messages(fields: &mut Fields) -> Result<Vec<Message>, Failure> {
    let messages = fields.take_list("messages", MAX_MESSAGES)?;
    if messages.is_empty() {
        return Err(Failure::invalid("messages", "must be a list of at least one message"));
    }
    messages.into_iter().enumerate().map(|(index, message)| read_message(index, message)).collect()
}

fn read_message(index: usize, message: Value) -> Result<Message, Failure> {
    let Value::Object(message) = message else {
        return Err(Failure::invalid(
            format!("messages[{index}]"),
            "must be an object with a `role` and `content`",
        ));
    };
    Message::from_json(message).map_err(|error| {
        Failure::invalid(format!("messages[{index}].{}", error.field), format!("must be {}", error.expected))
    })
}

fn read_tools(fields: &mut Fields, repairs: &mut Faults) -> Result<Vec<Tool>, Failure> {
    let mut tools = Vec::new();
    for (index, declaration) in fields.take_list("tools", MAX_TOOLS)?.into_iter().enumerate() {
        let has_other_type = declaration["type"].as_str().is_some_and(|kind| kind != "function");
        if has_other_type && declaration["function"].is_null() {
            repairs.extend([hosted::TOOL_LEFT_OUT]);
            continue;
        }
        let tool =
            read_function(declaration).map_err(|failure| failure.within(&format!("tools[{index}]")))?;
        tools.push(tool);
    }
    Ok(tools)
}

fn read_function(declaration: Value) -> Result<Tool, Failure> {
    let tool = Tool::new(declaration).ok_or_else(|| Failure::invalid("function.name", "must be a string"))?;
    if tool.parameters().is_some_and(|schema| !schema.is_object()) {
        return Err(Failure::invalid("function.parameters", "must be a JSON Schema object"));
    }
    Ok(tool)
}

fn read_tool_choice(fields: &mut Fields, tools: &[Tool]) -> Result<ToolChoice, Failure> {
    let Some(choice) = fields.take_value("tool_choice") else { return Ok(ToolChoice::Auto) };
    if let Some(name) = choice["function"]["name"].as_str() {
        if !tools.iter().any(|tool| tool.name() == name) {
            return Err(Failure::invalid("tool_choice", "names a function that `tools` does not declare"));
        }
        return Ok(ToolChoice::Named(name.into()));
    }
    match choice.as_str() {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") if tools.is_empty() => {
            Err(Failure::invalid("tool_choice", "requires a call, but `tools` declares no function"))
        }
        Some("required") => Ok(ToolChoice::Required),
        _ => {
            let problem =
                r#"must be "auto", "none", "required" or {"type": "function", "function": {"name": …}}"#;
            Err(Failure::invalid("tool_choice", problem))
        }
    }
}
