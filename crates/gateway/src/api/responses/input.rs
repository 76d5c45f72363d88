//! Reads a request's `instructions` and the items of its `input`.
//!
//! The items that Codex sends are those of `ResponseItem`, in its `codex-rs/protocol/src/models.rs`.

use serde_json::{Value, json};
use truetoken_codec::{Faults, Part, Role, ToolCall};

use super::{
    NOTHING_IS_STORED, OWN_REASONING_PREFIX,
    tools::{CUSTOM_ARGUMENT, TOOL_SEARCH, ToolReader, read_name},
};
use crate::{
    api::{
        blocks::{History, arguments_text, check_content, media, read_blocks, unserved_type},
        hosted,
        options::MAX_MESSAGES,
    },
    body::Fields,
    failure::Failure,
};

const ROLES: &str = r#""user", "assistant", "system" or "developer""#;

/// How the ids begin of the stored items that a conversation can do without: reasoning, and hosted tools' calls.
const DISPENSABLE_ID_PREFIXES: [&str; 6] = ["rs_", "ws_", "fs_", "ci_", "ig_", "mcpl_"];

#[derive(Default)]
pub(super) struct InputReader {
    pub(super) history: History,
    /// The request's tools, to which items can add.
    pub(super) tools: ToolReader,
    /// The effort that the latest `configuration_update` set.
    pub(super) effort: Option<String>,
    pub(super) repairs: Faults,
}

impl InputReader {
    pub(super) fn read(fields: &mut Fields) -> Result<Self, Failure> {
        let mut reader = Self::default();
        reader.tools.read_declared(fields)?;
        reader.tools.note_loading(&reader.history);
        if let Some(instructions) = fields.take_string("instructions")? {
            reader.history.add_part(Role::System, Part::text(instructions));
        }
        match fields.get_mut("input") {
            Some(Value::String(text)) => {
                reader.history.add_part(Role::User, Part::text(std::mem::take(text)))
            }
            Some(Value::Array(_)) => fields.read_each("input", MAX_MESSAGES, |item| {
                reader.read_item(item)?;
                reader.tools.note_loading(&reader.history);
                Ok(())
            })?,
            Some(_) => return Err(Failure::invalid("input", "must be a string or a list of items")),
            None => {}
        }
        Ok(reader)
    }

    fn read_item(&mut self, mut item: Fields) -> Result<(), Failure> {
        // These two may come without their type.
        let implied_kind = if item.len() == 1 && item.contains("id") { "item_reference" } else { "message" };
        match item.take_string("type")?.as_deref().unwrap_or(implied_kind) {
            "message" => self.read_message(item)?,
            "reasoning" => self.read_reasoning(item)?,
            "function_call" => self.history.add_call(ToolCall {
                name: read_name(&mut item)?,
                arguments: item.require_string("arguments")?,
                id: item.require_string("call_id")?,
            }),
            "custom_tool_call" => self.history.add_call(ToolCall {
                arguments: arguments_text(&json!({CUSTOM_ARGUMENT: item.require_string("input")?})),
                id: item.require_string("call_id")?,
                name: read_name(&mut item)?,
            }),
            "tool_search_call" => self.history.add_call(ToolCall {
                arguments: arguments_text(item.get("arguments").unwrap_or(&json!({}))),
                id: read_call_id(&mut item)?,
                name: TOOL_SEARCH.into(),
            }),
            "function_call_output" | "custom_tool_call_output" => {
                let parts = self.read_parts(&mut item, "output")?;
                self.history.add_result(read_call_id(&mut item)?, parts);
            }
            "tool_search_output" => self.read_tool_search_output(item)?,
            "additional_tools" => self.tools.read_declared(&mut item)?,
            "agent_message" => self.read_agent_message(item)?,
            "configuration_update" => {
                let effort =
                    item.read_object("reasoning", |mut reasoning| reasoning.take_string("effort"))?;
                match effort.flatten() {
                    Some(effort) => self.effort = Some(effort),
                    None => self.repairs.extend([hosted::ITEM_LEFT_OUT]),
                }
            }
            "compaction" | "compaction_summary" | "context_compaction" => {
                self.add_as_text(Role::User, hosted::COMPACTION_NOTE);
            }
            kind @ "item_reference" => {
                let id = item.get_str("id").unwrap_or_default();
                if !DISPENSABLE_ID_PREFIXES.iter().any(|prefix| id.starts_with(prefix)) {
                    return Err(unserved_type(kind, NOTHING_IS_STORED));
                }
                self.repairs.extend([hosted::ITEM_LEFT_OUT]);
            }
            kind => self.read_other_item(kind, item)?,
        }
        Ok(())
    }

    fn read_message(&mut self, mut message: Fields) -> Result<(), Failure> {
        let Some(role) = message.take("role", ROLES)?.filter(|role| *role != Role::Tool) else {
            return Err(Failure::invalid("role", format!("must be {ROLES}")));
        };
        check_content(role, &message)?;
        let parts = self.read_parts(&mut message, "content")?;
        self.history.add_parts(role, parts);
        Ok(())
    }

    /// Reads reasoning from whichever of its three fields the client kept.
    fn read_reasoning(&mut self, mut item: Fields) -> Result<(), Failure> {
        let encrypted = item.take_string("encrypted_content")?.unwrap_or_default();
        if let Some(text) = encrypted.strip_prefix(OWN_REASONING_PREFIX) {
            self.history.add_reasoning(text);
            return Ok(());
        }
        let field =
            if item.get("content").is_some_and(|parts| *parts != json!([])) { "content" } else { "summary" };
        read_blocks(&mut item, field, |kind, mut part| {
            if kind.ends_with("text") || part.contains("text") {
                self.history.add_reasoning(&part.require_string("text")?);
            } else {
                self.repairs.extend([hosted::ITEM_LEFT_OUT]);
            }
            Ok(())
        })
    }

    fn read_tool_search_output(&mut self, mut item: Fields) -> Result<(), Failure> {
        let names = self.tools.read_loaded(&mut item)?;
        let result = if names.is_empty() {
            "No tool was found.".into()
        } else {
            format!("These tools are loaded: {}.", names.join(", "))
        };
        self.history.add_result(read_call_id(&mut item)?, vec![Part::text(result)]);
        Ok(())
    }

    /// Reads what one of Codex's agents says to another, which is the model's to answer.
    fn read_agent_message(&mut self, mut item: Fields) -> Result<(), Failure> {
        let author = item.get_str("author").unwrap_or("another agent");
        let heading = match item.get_str("recipient") {
            Some(recipient) => format!("Message from {author} to {recipient}:"),
            None => format!("Message from {author}:"),
        };
        self.add_as_text(Role::User, &heading);
        let parts = self.read_parts(&mut item, "content")?;
        self.history.add_parts(Role::User, parts);
        Ok(())
    }

    /// Reads an item of a tool that OpenAI defines, or of a type that is unknown. Its shape is never refused.
    fn read_other_item(&mut self, kind: &str, mut item: Fields) -> Result<(), Failure> {
        let call_id = item.get_str("call_id").or(item.get_str("id")).unwrap_or_default().to_owned();
        let tool = kind.strip_suffix("_call");
        if let Some(tool) = tool.filter(|tool| *tool == "local_shell" || item.contains("call_id")) {
            // The client ran it, as with `local_shell_call` and `apply_patch_call`, so an output follows.
            let arguments = item.get("action").or(item.get("operation")).filter(|value| value.is_object());
            let arguments = arguments_text(arguments.unwrap_or(&json!({})));
            self.history.add_call(ToolCall { id: call_id, name: tool.into(), arguments });
        } else if kind.ends_with("_call_output") {
            let output = read_other_output(item.take_value("output"));
            self.history.add_result(call_id, vec![output]);
        } else if let Some(output) = item.get_str("output").filter(|_| tool.is_some()) {
            // OpenAI ran it and the item holds what it gave, as with `mcp_call`.
            let name = item.get_str("name").or(tool).unwrap_or_default().into();
            let arguments = item.get_str("arguments").unwrap_or("{}").into();
            self.history.add_call(ToolCall { id: call_id.clone(), name, arguments });
            self.history.add_result(call_id, vec![Part::text(output)]);
        } else {
            let role = if item.get_str("role") == Some("assistant") { Role::Assistant } else { Role::User };
            let texts = texts_of(&item);
            if texts.is_empty() {
                self.repairs.extend([hosted::ITEM_LEFT_OUT]);
                return Ok(());
            }
            self.history.add_part(role, Part::text(texts.join("\n\n")));
        }
        self.repairs.extend([hosted::ITEM_REWRITTEN]);
        Ok(())
    }

    fn add_as_text(&mut self, role: Role, text: &str) {
        self.history.add_part(role, Part::text(text));
        self.repairs.extend([hosted::ITEM_REWRITTEN]);
    }

    fn read_parts(&mut self, item: &mut Fields, name: &str) -> Result<Vec<Part>, Failure> {
        let mut parts = Vec::new();
        read_blocks(item, name, |kind, part| {
            parts.push(self.read_part(kind, part)?);
            Ok(())
        })?;
        Ok(parts)
    }

    fn read_part(&mut self, kind: &str, mut part: Fields) -> Result<Part, Failure> {
        Ok(match kind {
            "text" | "input_text" | "output_text" => Part::text(part.require_string("text")?),
            "refusal" => Part::text(part.require_string("refusal")?),
            "input_image" | "input_file" if part.contains("file_id") => {
                media::uploaded_file(part.require_string("file_id")?)
            }
            "input_image" => media::image(part.require_string("image_url")?),
            "input_file" => {
                let source = if part.contains("file_url") { "file_url" } else { "file_data" };
                media::file(part.take_string("filename")?, part.require_string(source)?)
            }
            // Codex's form. OpenAI's own is the chat API's already.
            "input_audio" if part.contains("audio_url") => media::audio(part.require_string("audio_url")?),
            "encrypted_content" => {
                self.repairs.extend([hosted::ITEM_REWRITTEN]);
                Part::text(hosted::ENCRYPTED_NOTE)
            }
            _ => media::verbatim(kind, part),
        })
    }
}

/// Where the API lets it be absent. The driver then pairs results with calls in order.
fn read_call_id(item: &mut Fields) -> Result<String, Failure> {
    Ok(item.take_string("call_id")?.unwrap_or_default())
}

/// The output of a tool that OpenAI defines: text, a screenshot, or JSON of the tool's own.
fn read_other_output(output: Option<Value>) -> Part {
    match output {
        None => Part::text(""),
        Some(Value::String(text)) => Part::text(text),
        Some(output) => match output["image_url"].as_str() {
            Some(url) => media::image(url.into()),
            None => Part::text(output.to_string()),
        },
    }
}

/// The text in an unknown item, in the places where the known ones keep theirs.
fn texts_of(item: &Fields) -> Vec<&str> {
    let mut texts: Vec<&str> = item.get_str("text").into_iter().collect();
    match item.get("content") {
        Some(Value::String(text)) => texts.push(text),
        Some(Value::Array(parts)) => texts.extend(parts.iter().filter_map(|part| part["text"].as_str())),
        _ => {}
    }
    texts
}
