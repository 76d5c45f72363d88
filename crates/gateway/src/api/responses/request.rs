//! Reads a Responses request.

use serde_json::{Map, Value, json};

use super::{NOTHING_IS_STORED, input::InputReader, reply::ReplyOptions};
use crate::{
    api::{
        ParsedRequest,
        blocks::{UnservedField, read_options, refuse_unserved},
        options::{read_format, read_limit},
    },
    body::Fields,
    failure::Failure,
};

const FOR_LOGPROBS: &str = "ask /v1/chat/completions for log probabilities";

const UNSERVED: [UnservedField; 6] = [
    UnservedField { name: "previous_response_id", advice: NOTHING_IS_STORED },
    UnservedField { name: "conversation", advice: NOTHING_IS_STORED },
    UnservedField { name: "prompt", advice: "send its text as `instructions`" },
    UnservedField { name: "background", advice: "ask for a stream instead" },
    UnservedField { name: "moderation", advice: "moderate in the client" },
    UnservedField { name: "top_logprobs", advice: FOR_LOGPROBS },
];

pub(super) fn read(mut fields: Fields) -> Result<ParsedRequest<ReplyOptions>, Failure> {
    refuse_unserved(&fields, &UNSERVED)?;
    let settings = settings_to_repeat(&fields);
    let include: Vec<String> = fields.take("include", "a list of strings")?.unwrap_or_default();
    if include.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(Failure::invalid("include", format!("asks for what is not served; {FOR_LOGPROBS}")));
    }
    let InputReader { history, tools, effort, mut repairs } = InputReader::read(&mut fields)?;
    if let Some(effort) = effort {
        replace_effort(&mut fields, effort);
    }

    let reasoning = &settings["reasoning"];
    let mut request = read_options(&mut fields, reasoning["context"] == "all_turns")?;
    let format = fields.read_object("text", |mut text| text.read_object("format", read_format))?;
    request.format = format.flatten().unwrap_or_default();
    request.max_tokens = read_limit(&mut fields, "max_output_tokens")?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);
    request.conversation.messages = history.finish("input")?;
    let reply_options = ReplyOptions {
        tools: tools.add_to(&mut request, &mut fields, &mut repairs)?,
        reasons_in_summary: reasoning["summary"].as_str().is_some_and(|style| style != "none"),
        includes_encrypted_content: include.iter().any(|name| name == "reasoning.encrypted_content"),
        settings,
    };
    let user = fields.take_string("safety_identifier")?.or(fields.take_string("user")?);
    request.repairs = repairs;
    Ok(ParsedRequest { request, token_ids: Vec::new(), user, reply_options })
}

/// After a `configuration_update`, clients leave the request's own effort as it first was, to keep OpenAI's cache.
fn replace_effort(fields: &mut Fields, effort: String) {
    if let Some(Value::Object(reasoning)) = fields.get_mut("reasoning") {
        reasoning.shift_remove("effort");
    }
    fields.insert("reasoning_effort", effort);
}

/// The request's fields that a response repeats, with the API's defaults for those that are absent.
fn settings_to_repeat(fields: &Fields) -> Map<String, Value> {
    let defaults = [
        ("instructions", json!(null)),
        ("max_output_tokens", json!(null)),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", json!(null)),
        ("temperature", json!(null)),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", json!(null)),
    ];
    let mut settings = Map::new();
    for (name, default) in defaults {
        settings.insert(name.into(), fields.get(name).cloned().unwrap_or(default));
    }
    settings
}
