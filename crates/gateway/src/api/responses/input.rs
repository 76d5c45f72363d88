//! Reads a request's `instructions` and the items of its `input`.

use serde_json::{Value, json};
use truetoken_codec::{Message, Part, Role, ToolCall};

use super::{
    OWN_REASONING, SEND_EVERYTHING,
    tools::{CUSTOM_ARGUMENT, TOOL_SEARCH, Tools, read_name},
};
use crate::{
    api::{
        blocks::{History, arguments_text, check_content, image, read_blocks, unserved_type},
        options::MOST_MESSAGES,
    },
    body::Fields,
    failure::Failure,
};

const ROLES: &str = r#""user", "assistant", "system" or "developer""#;

/// Items can declare and load tools, which are added to `tools`.
pub(super) fn read(fields: &mut Fields, tools: &mut Tools) -> Result<Vec<Message>, Failure> {
    let mut history = History::default();
    history.say(Role::System, Part::text(fields.take_string("instructions")?.unwrap_or_default()));
    match fields.0.get_mut("input") {
        Some(Value::String(text)) => history.say(Role::User, Part::text(std::mem::take(text))),
        Some(Value::Array(_)) => {
            fields.read_each("input", MOST_MESSAGES, |item| read_item(item, &mut history, tools))?;
        }
        Some(_) => return Err(Failure::invalid("input", "must be a string or a list of items")),
        None => {}
    }
    history.finish("input")
}

fn read_item(mut item: Fields, history: &mut History, tools: &mut Tools) -> Result<(), Failure> {
    // These two may come without their type.
    let untyped = if item.0.len() == 1 && item.0.contains_key("id") { "item_reference" } else { "message" };
    match item.take_string("type")?.as_deref().unwrap_or(untyped) {
        "message" => {
            let role = item.take("role", ROLES)?.filter(|role| *role != Role::Tool);
            let role = role.ok_or_else(|| Failure::invalid("role", format!("must be {ROLES}")))?;
            check_content(role, &item)?;
            read_parts(&mut item, "content")?.into_iter().for_each(|part| history.say(role, part));
        }
        "reasoning" => read_reasoning(item)?.iter().for_each(|text| history.reason(text)),
        "function_call" => {
            let (name, arguments) = (read_name(&mut item)?, item.require_string("arguments")?);
            history.call(ToolCall { id: item.require_string("call_id")?, name, arguments });
        }
        "custom_tool_call" => {
            let arguments = arguments_text(&json!({CUSTOM_ARGUMENT: item.require_string("input")?}));
            history.call(ToolCall {
                id: item.require_string("call_id")?,
                name: read_name(&mut item)?,
                arguments,
            });
        }
        "tool_search_call" => {
            let arguments = arguments_text(item.0.get("arguments").unwrap_or(&json!({})));
            history.call(ToolCall { id: read_call_id(&mut item)?, name: TOOL_SEARCH.into(), arguments });
        }
        "function_call_output" | "custom_tool_call_output" => {
            history.answer(read_call_id(&mut item)?, read_parts(&mut item, "output")?);
        }
        "tool_search_output" => {
            let result = match tools.read_list(&mut item, true)?.join(", ") {
                names if names.is_empty() => "No tool was found.".into(),
                names => format!("These tools are loaded: {names}."),
            };
            history.answer(read_call_id(&mut item)?, vec![Part::text(result)]);
        }
        "additional_tools" => _ = tools.read_list(&mut item, false)?,
        kind @ ("item_reference" | "compaction") => return Err(unserved_type(kind, SEND_EVERYTHING)),
        kind => return Err(unserved_type(kind, "send messages, reasoning, calls and their outputs")),
    }
    Ok(())
}

/// Where the API lets it be absent. The driver then pairs results with calls in order.
fn read_call_id(item: &mut Fields) -> Result<String, Failure> {
    Ok(item.take_string("call_id")?.unwrap_or_default())
}

/// The paragraphs of a reasoning item, from whichever of its three fields the client kept.
fn read_reasoning(mut item: Fields) -> Result<Vec<String>, Failure> {
    let sealed = item.take_string("encrypted_content")?;
    if let Some(text) = sealed.as_deref().and_then(|sealed| sealed.strip_prefix(OWN_REASONING)) {
        return Ok(vec![text.into()]);
    }
    let mut paragraphs = Vec::new();
    for name in ["content", "summary"] {
        if paragraphs.is_empty() {
            read_blocks(&mut item, name, |_, mut part| {
                part.require_string("text").map(|text| paragraphs.push(text))
            })?;
        }
    }
    Ok(paragraphs)
}

fn read_parts(item: &mut Fields, name: &str) -> Result<Vec<Part>, Failure> {
    let mut parts = Vec::new();
    read_blocks(item, name, |kind, mut part| {
        parts.push(match kind {
            "text" | "input_text" | "output_text" => Part::text(part.require_string("text")?),
            "refusal" => Part::text(part.require_string("refusal")?),
            "input_image" => image(part.require_string("image_url")?),
            _ => return Err(unserved_type(kind, "send text or an image here")),
        });
        Ok(())
    })?;
    Ok(parts)
}
