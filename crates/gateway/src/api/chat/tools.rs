//! Reads the tools of a chat request: its own, those that its messages declare, and the choice among them.

use std::collections::HashSet;

use serde_json::Value;
use truetoken_codec::{Conversation, Faults, Message, Role, Tool};
use truetoken_turn::ToolChoice;

use crate::{
    api::{hosted, options::MAX_TOOLS},
    body::Fields,
    failure::Failure,
};

const MAX_NAME_BYTES: usize = 256;

pub(super) fn read_tools(fields: &mut Fields, repairs: &mut Faults) -> Result<Vec<Tool>, Failure> {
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

pub(super) fn read_tool_choice(fields: &mut Fields, tools: &[Tool]) -> Result<ToolChoice, Failure> {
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

/// Holds `messages[].tools` to the rules of Moonshot's API, which defines the field (Kimi-Vendor-Verifier,
/// tests/k3_features/test_dynamic_tools.py). The request's own `tools` are not bound by them.
pub(super) fn check_tools_in_messages(conversation: &Conversation) -> Result<(), Failure> {
    let mut names = conversation.tools.iter().map(|tool| tool.name().to_owned()).collect();
    for (index, message) in conversation.messages.iter().enumerate() {
        check_message(message, &mut names)
            .map_err(|failure| failure.within(&format!("messages[{index}]")))?;
    }
    Ok(())
}

fn check_message(message: &Message, names: &mut HashSet<String>) -> Result<(), Failure> {
    let declarations = match message.extra.get("tools") {
        None | Some(Value::Null) => return Ok(()),
        Some(Value::Array(declarations)) if declarations.is_empty() => return Ok(()),
        Some(Value::Array(declarations)) => declarations,
        Some(_) => return Err(Failure::invalid("tools", "must be a list of tools")),
    };
    if message.role != Role::System {
        return Err(Failure::invalid("tools", "may stand only in a system message"));
    }
    if message.has_media() || !message.text().is_empty() {
        return Err(Failure::invalid(
            "content",
            "must be empty beside `tools`; give it a message of its own",
        ));
    }
    if names.len() + declarations.len() > MAX_TOOLS {
        return Err(Failure::invalid("tools", format!("must declare at most {MAX_TOOLS} tools in all")));
    }
    for (index, declaration) in declarations.iter().enumerate() {
        check_declaration(declaration, names)
            .map_err(|failure| failure.within(&format!("tools[{index}]")))?;
    }
    Ok(())
}

fn check_declaration(declaration: &Value, names: &mut HashSet<String>) -> Result<(), Failure> {
    if declaration["type"] != "function" {
        return Err(Failure::invalid("type", r#"must be "function""#));
    }
    let tool = read_function(declaration.clone())?;
    if !is_valid_name(tool.name()) {
        let problem = format!(
            "must begin with a letter or `_`, and have at most {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`"
        );
        return Err(Failure::invalid("function.name", problem));
    }
    if !names.insert(tool.name().into()) {
        return Err(Failure::invalid(
            "function.name",
            "is the name of an earlier tool; declare each tool once",
        ));
    }
    Ok(())
}

fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}
