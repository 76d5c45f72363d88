//! Reads the tools, system text and messages of a request. They go together, since messages can load tools.

use serde_json::{Value, json};
use truetoken_codec::{Faults, Part, Role, ToolCall};

use super::request::OutputConfig;
use crate::{
    api::{
        blocks::{Declaration, History, ToolSet, arguments_text, check_content, media, read_blocks},
        hosted,
        options::{MAX_MESSAGES, MAX_TOOLS},
    },
    body::Fields,
    failure::Failure,
};

/// How Claude Code's first system block begins. It is meant for Anthropic's billing, and it differs between
/// conversations, which could then share nothing in the server's cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub(super) struct ContentReader {
    pub(super) history: History,
    pub(super) tools: ToolSet,
    /// The effort that the latest system message set.
    pub(super) effort: Option<String>,
    pub(super) repairs: Faults,
}

impl ContentReader {
    pub(super) fn read(fields: &mut Fields) -> Result<Self, Failure> {
        let mut reader = Self::default();
        fields.read_each("tools", MAX_TOOLS, |tool| reader.read_tool(tool).map(drop))?;
        reader.tools.note_loading(&reader.history);
        read_blocks(fields, "system", |kind, block| reader.read_block(Role::System, kind, block))?;

        let messages =
            fields.get("messages").and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
        if messages.is_empty() {
            return Err(Failure::invalid("messages", "must be a list of at least one message"));
        }
        let mut users_to_come = messages.iter().filter(|message| message["role"] == "user").count();
        fields.read_each("messages", MAX_MESSAGES, |mut message| {
            let role = read_role(&mut message)?;
            if role == Role::User {
                users_to_come -= 1;
            }
            reader.read_message(role, message, users_to_come > 0)
        })?;
        Ok(reader)
    }

    /// Returns the tool's name, if it is one that the model can be offered.
    fn read_tool(&mut self, mut tool: Fields) -> Result<Option<String>, Failure> {
        let kind = tool.take_string("type")?;
        let kind = kind.as_deref().unwrap_or("custom");
        if kind == "custom" || tool.contains("input_schema") {
            let tool = Declaration::read(&mut tool, "input_schema")?;
            let name = tool.name.clone();
            self.tools.declare(tool);
            return Ok(Some(name));
        }
        if kind.starts_with("tool_search_") {
            self.tools.show_deferred();
        } else {
            self.tools.leave_out(kind);
        }
        Ok(None)
    }

    fn read_message(&mut self, role: Role, mut message: Fields, user_follows: bool) -> Result<(), Failure> {
        check_content(role, &message)?;
        let clear_at = message.take_string("clear_at")?;
        let is_cleared = user_follows && clear_at.as_deref() == Some("next_user_message");
        if let Some(effort) = OutputConfig::read(&mut message)?.effort {
            self.effort = Some(effort);
        }
        read_blocks(&mut message, "content", |kind, block| {
            if is_cleared && kind == "text" {
                return Ok(());
            }
            self.read_block(role, kind, block)?;
            self.tools.note_loading(&self.history);
            Ok(())
        })
    }

    fn read_block(&mut self, role: Role, kind: &str, mut block: Fields) -> Result<(), Failure> {
        match (role, kind) {
            (Role::System, "text") => {
                let text = without_billing_line(block.require_string("text")?);
                self.history.add_part(role, Part::text(text));
            }
            (Role::System, "tool_addition" | "tool_removal") => {
                if let Some(name) = block.read_object("tool", |tool| self.read_changed_tool(tool))?.flatten()
                {
                    self.tools.set_shown(&name, kind == "tool_addition");
                }
            }
            (Role::Assistant, "thinking") => self.history.add_reasoning(&block.require_string("thinking")?),
            // Only the model that wrote it could read it.
            (Role::Assistant, "redacted_thinking") => {}
            (Role::Assistant, "tool_use") => self.history.add_call(read_call(block)?),
            (Role::User, "tool_result") => self.read_result(block)?,
            (_, "thinking" | "redacted_thinking" | "tool_use" | "tool_result") => {
                let problem = format!("is \"{kind}\", which does not belong in a message of this role");
                return Err(Failure::invalid("type", problem));
            }
            // Its summary is all that is left of the turns before it.
            (_, "compaction") => {
                let summary = block.take_string("content")?.unwrap_or_else(|| hosted::COMPACTION_NOTE.into());
                self.history.add_part(Role::User, Part::text(summary));
                self.repairs.extend([hosted::ITEM_REWRITTEN]);
            }
            _ if is_hosted_block(role, kind) => match block.get_str("text").or(block.get_str("content")) {
                Some(text) => {
                    self.history.add_part(role, Part::text(text));
                    self.repairs.extend([hosted::ITEM_REWRITTEN]);
                }
                None => self.repairs.extend([hosted::ITEM_LEFT_OUT]),
            },
            _ => {
                let mut parts = Vec::new();
                self.read_part(kind, block, &mut parts)?;
                self.history.add_parts(role, parts);
            }
        }
        Ok(())
    }

    fn read_result(&mut self, mut result: Fields) -> Result<(), Failure> {
        let mut parts = Vec::new();
        // Chat templates have no such flag, so the text has to say it.
        if result.take_flag("is_error")? == Some(true) {
            parts.push(Part::text("The call failed."));
        }
        self.read_content(&mut result, &mut parts)?;
        self.history.add_result(result.require_string("tool_use_id")?, parts);
        Ok(())
    }

    /// Returns the name of the tool that is added or removed, unless it is a hosted one.
    fn read_changed_tool(&mut self, mut tool: Fields) -> Result<Option<String>, Failure> {
        match tool.require_string("type")?.as_str() {
            "tool_reference" => tool.require_string("name").map(Some),
            "tool_definition" => Ok(tool.read_object("definition", |tool| self.read_tool(tool))?.flatten()),
            kind => {
                self.tools.leave_out(kind);
                Ok(None)
            }
        }
    }

    fn read_content(&mut self, holder: &mut Fields, parts: &mut Vec<Part>) -> Result<(), Failure> {
        read_blocks(holder, "content", |kind, block| self.read_part(kind, block, parts))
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
                let title = block.require_string("title")?;
                let source = block.require_string("source")?;
                parts.push(Part::text(format!("{title} ({source})")));
                self.read_content(&mut block, parts)?;
            }
            "tool_reference" => {
                let name = block.require_string("tool_name")?;
                self.tools.set_shown(&name, true);
                parts.push(Part::text(format!("The tool {name} is loaded.")));
            }
            _ => parts.push(media::verbatim(kind, block)),
        }
        Ok(())
    }

    /// Reads the source of an image or of a document.
    fn read_source(
        &mut self,
        block_kind: &str,
        mut source: Fields,
        parts: &mut Vec<Part>,
    ) -> Result<(), Failure> {
        let source_kind = source.require_string("type")?;
        let part = match (block_kind, source_kind.as_str()) {
            ("image", "url") => media::image(source.require_string("url")?),
            ("image", "base64") => media::image(read_data_url(source)?),
            (_, "url") => media::file(None, source.require_string("url")?),
            (_, "base64") => media::file(None, read_data_url(source)?),
            (_, "file") => media::uploaded_file(source.require_string("file_id")?),
            (_, "text") => Part::text(source.require_string("data")?),
            (_, "content") => return self.read_content(&mut source, parts),
            _ => {
                source.insert("type", source_kind);
                Part::Media(json!({"type": block_kind, "source": source.into_unread()}))
            }
        };
        parts.push(part);
        Ok(())
    }
}

fn read_role(message: &mut Fields) -> Result<Role, Failure> {
    match message.require_string("role")?.as_str() {
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "system" => Ok(Role::System),
        _ => Err(Failure::invalid("role", r#"must be "user", "assistant" or "system""#)),
    }
}

fn read_call(mut call: Fields) -> Result<ToolCall, Failure> {
    let Some(input) = call.take_value("input").filter(Value::is_object) else {
        return Err(Failure::invalid("input", "must be an object"));
    };
    Ok(ToolCall {
        id: call.require_string("id")?,
        name: call.require_string("name")?,
        arguments: arguments_text(&input),
    })
}

fn read_data_url(mut source: Fields) -> Result<String, Failure> {
    let media_type = source.require_string("media_type")?;
    let data = source.require_string("data")?;
    Ok(format!("data:{media_type};base64,{data}"))
}

/// Whether a block records what Anthropic's servers did, such as `server_tool_use` and `web_search_tool_result`.
/// An unknown block in a user's message is taken for an attachment instead.
fn is_hosted_block(role: Role, kind: &str) -> bool {
    let is_content = matches!(kind, "text" | "image" | "document" | "search_result" | "tool_reference");
    let is_of_server_tool = kind.ends_with("_tool_use") || kind.ends_with("_tool_result");
    is_of_server_tool || (role != Role::User && !is_content)
}

fn without_billing_line(text: String) -> String {
    if !text.starts_with(BILLING_LINE) {
        return text;
    }
    text.split_once('\n').map(|(_, rest)| rest.to_owned()).unwrap_or_default()
}
