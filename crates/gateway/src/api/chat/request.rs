//! Reads a chat request.

use serde::Deserialize;
use serde_json::Value;
use truetoken_codec::{Message, Role};
use truetoken_turn::{Format, Request};

use super::{
    reply::StreamUsage,
    tools::{check_tools_in_messages, read_tool_choice, read_tools},
};
use crate::{
    api::{
        ParsedRequest, TokenIdField,
        options::{
            MAX_MESSAGES, read_limit, read_model, read_sampling, read_schema_format, read_stop,
            read_thinking, read_top_logprobs,
        },
    },
    body::Fields,
    failure::Failure,
};

/// The fields that have several spellings, which a server of unknown dialect gets as they were written.
const AS_WRITTEN: [&str; 8] = [
    "continue_final_message",
    "add_generation_prompt",
    "thinking",
    "reasoning",
    "reasoning_effort",
    "enable_thinking",
    "chat_template_kwargs",
    "max_completion_tokens",
];

const NEEDS_PREFILL: &str = "needs a last message from the assistant, without calls, to continue";

pub(super) fn read(mut fields: Fields) -> Result<ParsedRequest<StreamUsage>, Failure> {
    if fields.take::<u64>("n", "1")?.is_some_and(|count| count != 1) {
        return Err(Failure::invalid("n", "must be 1; send one request for each choice"));
    }
    let mut request = Request::default();
    for name in AS_WRITTEN {
        if let Some(value) = fields.get(name) {
            request.passthrough.keep_spelling(name, value.clone());
        }
    }
    request.model = read_model(&mut fields)?;
    request.conversation.messages = read_messages(&mut fields)?;
    request.conversation.tools = read_tools(&mut fields, &mut request.repairs)?;
    check_tools_in_messages(&request.conversation)?;
    check_leading_results(&request.conversation.messages)?;
    request.prefill = read_prefill(&mut fields, &request.conversation.messages)?;
    read_thinking(&mut fields, &mut request)?;
    request.format = read_response_format(&mut fields)?;
    request.logprobs = read_logprobs(&mut fields)?;
    request.tool_choice = read_tool_choice(&mut fields, &request.conversation.declared_tools())?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);
    request.sampling = read_sampling(&mut fields)?;
    request.stop = read_stop(&mut fields, "stop")?;
    let max_completion_tokens = read_limit(&mut fields, "max_completion_tokens")?;
    let max_tokens = read_limit(&mut fields, "max_tokens")?;
    request.max_tokens = max_completion_tokens.or(max_tokens);
    request.stream = fields.take_flag("stream")?.unwrap_or(false);
    let reply_options = read_stream_usage(&mut fields)?;
    let user = fields.get_str("user").map(String::from);
    let token_ids = token_id_fields(&fields, &request);
    for (name, value) in fields.into_unread() {
        request.passthrough.insert(name, value);
    }
    Ok(ParsedRequest { request, token_ids, user, reply_options })
}

/// SGLang takes `input_ids` in place of the rendered messages.
fn token_id_fields(fields: &Fields, request: &Request) -> Vec<TokenIdField> {
    let mut found = Vec::new();
    for name in ["input_ids", "stop_token_ids"] {
        found.extend(fields.get(name).map(|ids| TokenIdField { name, ids: ids.clone() }));
    }
    if let Some(&highest) = request.sampling.logit_bias.keys().last() {
        found.push(TokenIdField { name: "logit_bias", ids: highest.into() });
    }
    found
}

/// A last message from the assistant is the start of its turn, unless it has calls or a flag says otherwise.
fn read_prefill(fields: &mut Fields, messages: &[Message]) -> Result<bool, Failure> {
    let continues = fields.take_flag("continue_final_message")?;
    let opens_new_turn = fields.take_flag("add_generation_prompt")?;
    let last_turn = messages.last().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let Some(last_turn) = last_turn else {
        return match (continues, opens_new_turn) {
            (Some(true), _) => Err(Failure::invalid("continue_final_message", NEEDS_PREFILL)),
            (_, Some(false)) => Err(Failure::invalid("add_generation_prompt", NEEDS_PREFILL)),
            _ => Ok(false),
        };
    };
    // Moonshot's flag, and DeepSeek's and Mistral's.
    let flagged = ["partial", "prefix"].iter().find_map(|&flag| last_turn.extra.get(flag)?.as_bool());
    let is_wanted = continues.or(flagged).or(opens_new_turn.map(|opens| !opens)).unwrap_or(true);
    let has_text =
        !last_turn.content.is_empty() || last_turn.reasoning.as_ref().is_some_and(|text| !text.is_empty());
    Ok(is_wanted && has_text)
}

fn read_response_format(fields: &mut Fields) -> Result<Format, Failure> {
    // Servers have formats of their own, such as vLLM's `structural_tag`. Those are left for chat mode to send on.
    let kind = fields.get("response_format").and_then(|format| format["type"].as_str());
    if kind.is_some_and(|kind| !matches!(kind, "text" | "json_object" | "json_schema")) {
        return Ok(Format::Text);
    }
    let format = fields.read_object("response_format", |mut format| {
        match format.require_string("type")?.as_str() {
            "text" => Ok(Format::Text),
            // llama.cpp reads a schema beside either type.
            _ if format.contains("schema") => read_schema_format(format),
            "json_object" => Ok(Format::JsonObject),
            _ => format
                .read_object("json_schema", read_schema_format)?
                .ok_or_else(|| Failure::invalid("json_schema", "must be an object with a `schema`")),
        }
    })?;
    Ok(format.unwrap_or_default())
}

fn read_logprobs(fields: &mut Fields) -> Result<Option<usize>, Failure> {
    let is_asked = fields.take_flag("logprobs")? == Some(true);
    match read_top_logprobs(fields)?.unwrap_or(0) {
        count if is_asked => Ok(Some(count)),
        0 => Ok(None),
        _ => Err(Failure::invalid("top_logprobs", "needs `logprobs` to be true")),
    }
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

/// The driver pairs a result that has no id with a call of the turn before it. Before any turn, it answers nothing.
fn check_leading_results(messages: &[Message]) -> Result<(), Failure> {
    let mut before_any_turn = messages.iter().take_while(|message| message.role != Role::Assistant);
    match before_any_turn.position(|message| message.role == Role::Tool && message.tool_call_id.is_none()) {
        Some(index) => Err(Failure::invalid(
            format!("messages[{index}].tool_call_id"),
            "must name the call that this result answers",
        )),
        None => Ok(()),
    }
}
