//! Reads a Messages request.

use serde_json::{Value, json};
use truetoken_codec::Role;
use truetoken_turn::{Format, Request, ToolChoice};

use super::content::ContentReader;
use crate::{
    api::{
        ParsedRequest,
        blocks::{UnservedField, asks_for, read_options, refuse_unserved},
        hosted,
        options::{read_format, read_limit, read_stop},
    },
    body::Fields,
    failure::Failure,
};

const UNSERVED: [UnservedField; 3] = [
    UnservedField {
        name: "thread",
        advice: "nothing is stored, so send the whole conversation in `messages`",
    },
    UnservedField { name: "resumption", advice: "send the request again without it" },
    UnservedField { name: "compaction", advice: "ask the model for a summary in a message" },
];

/// The fields that only set up Anthropic's server tools.
const HOSTED_TOOL_FIELDS: [&str; 2] = ["container", "mcp_servers"];

#[derive(Default)]
pub(super) struct OutputConfig {
    pub(super) effort: Option<String>,
    format: Option<Format>,
}

impl OutputConfig {
    /// Reads the `output_config` of a request or of a message.
    pub(super) fn read(fields: &mut Fields) -> Result<Self, Failure> {
        let config = fields.read_object("output_config", |mut config| {
            Ok(Self {
                effort: config.take_string("effort")?,
                format: config.read_object("format", read_format)?,
            })
        })?;
        Ok(config.unwrap_or_default())
    }
}

pub(super) fn read(mut fields: Fields) -> Result<ParsedRequest<()>, Failure> {
    refuse_unserved(&fields, &UNSERVED)?;
    let older_format = fields.read_object("output_format", read_format)?;
    let config = OutputConfig::read(&mut fields)?;
    let ContentReader { history, tools, effort, mut repairs } = ContentReader::read(&mut fields)?;
    if HOSTED_TOOL_FIELDS.iter().any(|name| asks_for(&fields, name)) {
        repairs.extend([hosted::TOOL_LEFT_OUT]);
    }
    if let Some(effort) = effort.or(config.effort) {
        fields.insert("reasoning_effort", effort);
        // In this API an effort does not turn thinking on. Claude Code 2.1.358 always sends one, and says that
        // thinking is off only by leaving out `thinking`.
        if !fields.contains("thinking") && !fields.contains("reasoning") {
            fields.insert("thinking", json!({"type": "disabled"}));
        }
    }

    let keeps_reasoning = fields.get("context_management").is_some_and(keeps_all_thinking);
    let mut request = read_options(&mut fields, keeps_reasoning)?;
    request.format = config.format.or(older_format).unwrap_or_default();
    request.max_tokens = read_limit(&mut fields, "max_tokens")?;
    request.stop = read_stop(&mut fields, "stop_sequences")?;
    request.conversation.messages = history.finish("messages")?;
    let last = request.conversation.messages.last();
    request.prefill = last.is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    fields.read_object("tool_choice", |choice| read_tool_choice(choice, &mut request))?;
    tools.add_to(&mut request, &mut repairs)?;
    let user = fields.read_object("metadata", |mut metadata| metadata.take_string("user_id"))?.flatten();
    request.repairs = repairs;
    Ok(ParsedRequest { request, token_ids: Vec::new(), user, reply_options: () })
}

fn keeps_all_thinking(context_management: &Value) -> bool {
    let mut edits = context_management["edits"].as_array().into_iter().flatten();
    edits.any(|edit| {
        let is_about_thinking = edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"));
        let keeps_all = edit["keep"] == "all" || edit["keep"]["type"] == "all";
        is_about_thinking && keeps_all
    })
}

fn read_tool_choice(mut choice: Fields, request: &mut Request) -> Result<(), Failure> {
    request.single_call = choice.take_flag("disable_parallel_tool_use")? == Some(true);
    request.tool_choice = match choice.require_string("type")?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.require_string("name")?),
        _ => return Err(Failure::invalid("type", r#"must be "auto", "none", "any" or "tool""#)),
    };
    Ok(())
}
