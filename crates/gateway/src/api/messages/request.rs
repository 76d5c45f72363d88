//! Reads a Messages request.

use serde_json::Value;
use truetoken_turn::{Request, ToolChoice};

use super::content::Content;
use crate::{
    api::{
        blocks::{Asked, read_format, read_options, refuse_unserved},
        options::{read_limit, read_stop},
    },
    body::Fields,
    failure::Failure,
};

const UNSERVED: [(&str, &str); 5] = [
    ("container", "run code with a tool of your own"),
    ("mcp_servers", "connect to them from the client"),
    ("thread", "nothing is stored, so send the whole conversation in `messages`"),
    ("resumption", "send the request again without it"),
    ("compaction", "ask the model for a summary in a message"),
];

pub(super) fn read(mut fields: Fields) -> Result<Asked<()>, Failure> {
    refuse_unserved(&fields, &UNSERVED)?;
    let mut format = fields.read_object("output_format", read_format)?;
    let mut effort = None;
    fields.read_object("output_config", |mut config| {
        effort = config.take_string("effort")?;
        format = config.read_object("format", read_format)?.or(format.take());
        Ok(())
    })?;
    let content = Content::read(&mut fields)?;
    fields.0.extend(content.effort.or(effort).map(|effort| ("reasoning_effort".into(), effort.into())));

    let keeps_reasoning = fields.0.get("context_management").is_some_and(keeps_all_thinking);
    let mut request = read_options(&mut fields, keeps_reasoning)?;
    request.extra.extend(format.map(|format| ("response_format".into(), format)));
    request.max_tokens = read_limit(&mut fields, "max_tokens")?;
    request.stop = read_stop(&mut fields, "stop_sequences")?;
    request.conversation.messages = content.history.finish("messages")?;
    fields.read_object("tool_choice", |choice| read_tool_choice(choice, &mut request))?;
    content.toolbox.hand_to(&mut request)?;
    let user = fields.read_object("metadata", |mut metadata| metadata.take_string("user_id"))?.flatten();
    Ok(Asked { request, user, form: () })
}

fn keeps_all_thinking(management: &Value) -> bool {
    management["edits"].as_array().into_iter().flatten().any(|edit| {
        edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"))
            && (edit["keep"] == "all" || edit["keep"]["type"] == "all")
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
