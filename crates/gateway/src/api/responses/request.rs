//! Reads a Responses request.

use serde_json::Value;

use super::{NOTHING_IS_STORED, input::InputReader, reply::ReplyOptions, settings};
use crate::{
    api::{
        ParsedRequest,
        blocks::{UnservedField, read_options, refuse_unserved},
        options::{read_format, read_limit, read_top_logprobs},
    },
    body::Fields,
    failure::Failure,
};

const UNSERVED: [UnservedField; 5] = [
    UnservedField { name: "previous_response_id", advice: NOTHING_IS_STORED },
    UnservedField { name: "conversation", advice: NOTHING_IS_STORED },
    UnservedField { name: "prompt", advice: "send its text as `instructions`" },
    UnservedField { name: "background", advice: "ask for a stream instead" },
    UnservedField { name: "moderation", advice: "moderate in the client" },
];

pub(super) fn read(mut fields: Fields) -> Result<ParsedRequest<ReplyOptions>, Failure> {
    refuse_unserved(&fields, &UNSERVED)?;
    let settings = settings::to_repeat(&fields);
    let include: Vec<String> = fields.take("include", "a list of strings")?.unwrap_or_default();
    let InputReader { history, tools, effort, mut repairs } = InputReader::read(&mut fields)?;
    if let Some(effort) = effort {
        replace_effort(&mut fields, effort);
    }

    let reasoning = &settings["reasoning"];
    let mut request = read_options(&mut fields, reasoning["context"] == "all_turns")?;
    let format = fields.read_object("text", |mut text| text.read_object("format", read_format))?;
    request.format = format.flatten().unwrap_or_default();
    request.max_tokens = read_limit(&mut fields, "max_output_tokens")?;
    request.logprobs = read_logprobs(&mut fields, &include)?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);
    request.conversation.messages = history.finish("input")?;
    let reply_options = ReplyOptions {
        tools: tools.add_to(&mut request, &mut fields, &mut repairs)?,
        includes_reasoning_content: reasoning["summary"].is_null(),
        includes_logprobs: request.logprobs.is_some(),
        includes_encrypted_content: include.iter().any(|name| name == "reasoning.encrypted_content"),
        settings,
    };
    let user = fields.take_string("safety_identifier")?.or(fields.take_string("user")?);
    request.repairs = repairs;
    Ok(ParsedRequest { request, token_ids: Vec::new(), user, reply_options })
}

fn read_logprobs(fields: &mut Fields, include: &[String]) -> Result<Option<usize>, Failure> {
    let top_count = read_top_logprobs(fields)?.unwrap_or(0);
    let is_included = include.iter().any(|name| name == "message.output_text.logprobs");
    Ok((is_included || top_count > 0).then_some(top_count))
}

/// After a `configuration_update`, clients leave the request's own effort as it first was, to keep OpenAI's cache.
fn replace_effort(fields: &mut Fields, effort: String) {
    if let Some(Value::Object(reasoning)) = fields.get_mut("reasoning") {
        reasoning.shift_remove("effort");
    }
    fields.insert("reasoning_effort", effort);
}
