//! Reads a Responses request.

use serde_json::{Map, Value, json};

use super::{SEND_EVERYTHING, input, reply::Form, tools::Tools};
use crate::{
    api::{
        blocks::{Asked, read_format, read_options, refuse_unserved},
        options::read_limit,
    },
    body::Fields,
    failure::Failure,
};

const FOR_LOGPROBS: &str = "ask /v1/chat/completions for log probabilities";

const UNSERVED: [(&str, &str); 6] = [
    ("previous_response_id", SEND_EVERYTHING),
    ("conversation", SEND_EVERYTHING),
    ("prompt", "send its text as `instructions`"),
    ("background", "ask for a stream instead"),
    ("moderation", "moderate in the client"),
    ("top_logprobs", FOR_LOGPROBS),
];

pub(super) fn read(mut fields: Fields) -> Result<Asked<Form>, Failure> {
    refuse_unserved(&fields, &UNSERVED)?;
    let settings = settings_to_repeat(&fields);
    let include: Vec<String> = fields.take("include", "a list of strings")?.unwrap_or_default();
    if include.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(Failure::invalid("include", format!("asks for what is not served; {FOR_LOGPROBS}")));
    }
    let reasoning = &settings["reasoning"];
    let mut request = read_options(&mut fields, reasoning["context"] == "all_turns")?;
    let format = fields.read_object("text", |mut text| text.read_object("format", read_format))?.flatten();
    request.extra.extend(format.map(|format| ("response_format".into(), format)));
    request.max_tokens = read_limit(&mut fields, "max_output_tokens")?;
    request.single_call = fields.take_flag("parallel_tool_calls")? == Some(false);

    let mut tools = Tools::default();
    tools.read_list(&mut fields, false)?;
    request.conversation.messages = input::read(&mut fields, &mut tools)?;
    let form = Form {
        tools: tools.hand_to(&mut request, &mut fields)?,
        reasons_in_summary: reasoning["summary"].as_str().is_some_and(|style| style != "none"),
        seals_reasoning: include.iter().any(|name| name == "reasoning.encrypted_content"),
        settings,
    };
    let user = fields.take_string("safety_identifier")?.or(fields.take_string("user")?);
    Ok(Asked { request, user, form })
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
    let setting = |(name, default): (&str, _)| (name.into(), fields.0.get(name).cloned().unwrap_or(default));
    defaults.into_iter().map(setting).collect()
}
