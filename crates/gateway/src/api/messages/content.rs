//! Reads the tools, system text and messages of a request. They go together, since messages can load tools.

use serde_json::Value;
use truetoken_codec::{Part, Role, ToolCall};

use crate::{
    api::{
        blocks::{
            Declaration, History, Toolbox, arguments_text, check_content, image, read_blocks, unserved_type,
        },
        options::{MOST_MESSAGES, MOST_TOOLS},
    },
    body::Fields,
    failure::Failure,
};

/// How Claude Code's first system block begins. It is meant for Anthropic's billing, and it differs between
/// conversations, which could then share nothing in the server's cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub(super) struct Content {
    pub(super) history: History,
    pub(super) toolbox: Toolbox,
    /// The effort that the latest system message set.
    pub(super) effort: Option<String>,
}

impl Content {
    pub(super) fn read(fields: &mut Fields) -> Result<Self, Failure> {
        let mut content = Self::default();
        fields.read_each("tools", MOST_TOOLS, |tool| content.read_tool(tool).map(drop))?;
        read_blocks(fields, "system", |kind, block| content.read_block(Role::System, kind, block))?;

        let messages = fields.0.get("messages").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        match messages.last() {
            None => return Err(Failure::invalid("messages", "must be a list of at least one message")),
            Some(last) if last["role"] == "assistant" && !is_empty(&last["content"]) => {
                let problem =
                    "ends with an assistant's turn, and continuing one is not served; end with a user's";
                return Err(Failure::invalid("messages", problem));
            }
            Some(_) => {}
        }
        let mut users_to_come = messages.iter().filter(|message| message["role"] == "user").count();
        fields.read_each("messages", MOST_MESSAGES, |mut message| {
            let role = match message.require_string("role")?.as_str() {
                "user" => Role::User,
                "assistant" => Role::Assistant,
                "system" => Role::System,
                _ => return Err(Failure::invalid("role", r#"must be "user", "assistant" or "system""#)),
            };
            check_content(role, &message)?;
            users_to_come -= usize::from(role == Role::User);
            let is_passing = message.take_string("clear_at")?.is_some_and(|when| when == "next_user_message");
            let is_cleared = is_passing && users_to_come > 0;
            let effort = message.read_object("output_config", |mut config| config.take_string("effort"))?;
            content.effort = effort.flatten().or(content.effort.take());
            read_blocks(&mut message, "content", |kind, block| match kind {
                "text" if is_cleared => Ok(()),
                _ => content.read_block(role, kind, block),
            })
        })?;
        Ok(content)
    }

    /// Returns the tool's name, if it is one that the client runs.
    fn read_tool(&mut self, mut tool: Fields) -> Result<Option<String>, Failure> {
        match tool.take_string("type")?.as_deref() {
            None | Some("custom") => {
                let tool = Declaration::read(&mut tool, "input_schema")?;
                let name = tool.name.clone();
                self.toolbox.declare(tool);
                return Ok(Some(name));
            }
            Some(kind) if kind.starts_with("tool_search_") => self.toolbox.wants_tool_search = true,
            Some(kind) if kind.starts_with("web_") => self.toolbox.wants_web_search = true,
            Some(kind) => return Err(unserved_type(kind, "declare a tool with an `input_schema`")),
        }
        Ok(None)
    }

    fn read_block(&mut self, role: Role, kind: &str, mut block: Fields) -> Result<(), Failure> {
        match (role, kind) {
            (Role::System, "text") => {
                let text = block.require_string("text")?;
                let after_billing =
                    |line: &str| line.split_once('\n').map_or("", |(_, rest)| rest).to_owned();
                let text = text.strip_prefix(BILLING_LINE).map(after_billing).unwrap_or(text);
                self.history.say(role, Part::text(text));
            }
            (Role::System, "tool_addition" | "tool_removal") => {
                let name = block.read_object("tool", |tool| self.read_changed_tool(tool))?;
                name.flatten().inspect(|name| self.toolbox.set_shown(name, kind == "tool_addition"));
            }
            (Role::Assistant, "thinking") => self.history.reason(&block.require_string("thinking")?),
            // Only the model that wrote it could read it.
            (Role::Assistant, "redacted_thinking") => {}
            (Role::Assistant, "tool_use") => {
                let input = block.0.shift_remove("input").filter(Value::is_object);
                let input = input.ok_or_else(|| Failure::invalid("input", "must be an object"))?;
                let (id, name) = (block.require_string("id")?, block.require_string("name")?);
                self.history.call(ToolCall { id, name, arguments: arguments_text(&input) });
            }
            (Role::User, "tool_result") => {
                let mut parts = Vec::new();
                read_blocks(&mut block, "content", |kind, block| self.read_part(kind, block, &mut parts))?;
                // Chat templates have no such flag, so the text has to say it.
                if block.take_flag("is_error")? == Some(true) {
                    parts.insert(0, Part::text("The call failed."));
                }
                self.history.answer(block.require_string("tool_use_id")?, parts);
            }
            _ => {
                let mut parts = Vec::new();
                self.read_part(kind, block, &mut parts)?;
                parts.into_iter().for_each(|part| self.history.say(role, part));
            }
        }
        Ok(())
    }

    fn read_changed_tool(&mut self, mut tool: Fields) -> Result<Option<String>, Failure> {
        match tool.require_string("type")?.as_str() {
            "tool_reference" => tool.require_string("name").map(Some),
            "tool_definition" => Ok(tool.read_object("definition", |tool| self.read_tool(tool))?.flatten()),
            kind => Err(unserved_type(kind, "connect to MCP servers from the client")),
        }
    }

    /// Reads a block that may stand in a message or in a result.
    fn read_part(&mut self, kind: &str, mut block: Fields, parts: &mut Vec<Part>) -> Result<(), Failure> {
        match kind {
            "text" => parts.push(Part::text(block.require_string("text")?)),
            "image" | "document" => {
                parts.extend(block.take_string("title")?.map(Part::text));
                parts.extend(block.take_string("context")?.map(Part::text));
                let source = block.read_object("source", |source| self.read_source(kind, source, parts))?;
                source.ok_or_else(|| Failure::invalid("source", "must be an object"))?;
            }
            "search_result" => {
                let (title, source) = (block.require_string("title")?, block.require_string("source")?);
                parts.push(Part::text(format!("{title} ({source})")));
                read_blocks(&mut block, "content", |kind, block| self.read_part(kind, block, parts))?;
            }
            "tool_reference" => {
                let name = block.require_string("tool_name")?;
                self.toolbox.set_shown(&name, true);
                parts.push(Part::text(format!("The tool {name} is loaded.")));
            }
            _ => return Err(unserved_type(kind, "send text or an image here")),
        }
        Ok(())
    }

    fn read_source(&mut self, of: &str, mut source: Fields, parts: &mut Vec<Part>) -> Result<(), Failure> {
        match (of, source.require_string("type")?.as_str()) {
            ("image", "url") => parts.push(image(source.require_string("url")?)),
            ("image", "base64") => {
                let (format, data) = (source.require_string("media_type")?, source.require_string("data")?);
                parts.push(image(format!("data:{format};base64,{data}")));
            }
            ("image", kind) => return Err(unserved_type(kind, "send the image's bytes or its URL")),
            (_, "text") => parts.push(Part::text(source.require_string("data")?)),
            (_, "content") => {
                read_blocks(&mut source, "content", |kind, block| self.read_part(kind, block, parts))?;
            }
            (_, kind) => return Err(unserved_type(kind, "send the document's text, or its pages as images")),
        }
        Ok(())
    }
}

fn is_empty(content: &Value) -> bool {
    content == "" || content.as_array().is_some_and(Vec::is_empty)
}
