//! Gathers blocks into the messages that every chat template takes.

use std::io;

use serde::Serialize;
use serde_json::{Serializer, Value, json, ser::Formatter};
use truetoken_codec::{Message, Part, Role, ToolCall};

use crate::{api::options::MOST_MESSAGES, body::Fields, failure::Failure};

/// Neighbouring blocks of one role become one message.
#[derive(Default)]
pub(crate) struct History {
    messages: Vec<Message>,
    /// The images in the latest results. A tool message can hold none, so a user shows them after the last.
    attachments: Vec<Part>,
}

impl History {
    pub(crate) fn say(&mut self, role: Role, part: Part) {
        if matches!(&part, Part::Text(text, _) if text.is_empty()) {
            return;
        }
        match (role, self.messages.last_mut(), part) {
            // Some templates refuse a system message that is not the first, and others drop it.
            (Role::System, Some(last), Part::Text(text, _)) if last.role != Role::System => {
                let reminder = Part::text(format!("<system-reminder>\n{text}\n</system-reminder>"));
                let host = if last.role == Role::Tool { last } else { self.message_of(Role::User) };
                append(host, reminder);
            }
            (Role::System, _, media @ Part::Media(_)) => append(self.message_of(Role::User), media),
            (role, _, part) => append(self.message_of(role), part),
        }
    }

    pub(crate) fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            append_paragraph(self.message_of(Role::Assistant).reasoning.get_or_insert_default(), text);
        }
    }

    pub(crate) fn call(&mut self, call: ToolCall) {
        self.message_of(Role::Assistant).tool_calls.push(call);
    }

    pub(crate) fn answer(&mut self, call_id: String, parts: Vec<Part>) {
        let mut result = Message { role: Role::Tool, tool_call_id: Some(call_id), ..Message::default() };
        for part in parts {
            match part {
                Part::Text(text, _) if text.is_empty() => {}
                Part::Text(..) => append(&mut result, part),
                Part::Media(_) => {
                    append(&mut result, Part::text("The attachment follows."));
                    self.attachments.push(part);
                }
            }
        }
        self.messages.push(result);
    }

    /// The messages, of which the request's field `name` must have given at least one.
    pub(crate) fn finish(mut self, name: &str) -> Result<Vec<Message>, Failure> {
        self.show_attachments();
        if self.messages.is_empty() {
            return Err(Failure::invalid(name, "must hold at least one message that is not empty"));
        }
        Ok(self.messages)
    }

    fn message_of(&mut self, role: Role) -> &mut Message {
        self.show_attachments();
        let message = self.messages.pop_if(|last| last.role == role);
        self.messages.push_mut(message.unwrap_or(Message { role, ..Message::default() }))
    }

    fn show_attachments(&mut self) {
        if !self.attachments.is_empty() {
            let content = std::mem::take(&mut self.attachments);
            self.messages.push(Message { role: Role::User, content, ..Message::default() });
        }
    }
}

fn append(message: &mut Message, part: Part) {
    match (message.content.last_mut(), part) {
        (Some(Part::Text(text, _)), Part::Text(more, _)) => append_paragraph(text, &more),
        (_, part) => message.content.push(part),
    }
}

fn append_paragraph(text: &mut String, paragraph: &str) {
    text.extend([if text.is_empty() { "" } else { "\n\n" }, paragraph]);
}

pub(crate) fn image(url: String) -> Part {
    Part::Media(json!({"type": "image_url", "image_url": {"url": url}}))
}

/// Removes a list of blocks, and reads each with its `type`. A string stands for one block of `text`.
pub(crate) fn read_blocks(
    fields: &mut Fields,
    name: &str,
    mut read: impl FnMut(&str, Fields) -> Result<(), Failure>,
) -> Result<(), Failure> {
    match fields.0.get_mut(name) {
        Some(text) if text.is_string() => *text = json!([{"type": "text", "text": text.take()}]),
        Some(other) if !other.is_array() => return Err(not_blocks(name)),
        _ => {}
    }
    fields.read_each(name, MOST_MESSAGES, |mut block| read(&block.require_string("type")?, block))
}

/// Refuses a user's message without `content`, which would otherwise vanish without a word.
pub(crate) fn check_content(role: Role, message: &Fields) -> Result<(), Failure> {
    if role == Role::User && !message.0.contains_key("content") {
        return Err(not_blocks("content"));
    }
    Ok(())
}

fn not_blocks(name: &str) -> Failure {
    Failure::invalid(name, "must be a string or a list of blocks")
}

/// The text of arguments that a client has parsed. It is spaced as models write it, so that the next prompt
/// continues the tokens in the server's cache.
pub(crate) fn arguments_text(arguments: &Value) -> String {
    let mut text = Vec::new();
    _ = arguments.serialize(&mut Serializer::with_formatter(&mut text, Spaced));
    String::from_utf8(text).unwrap_or_default()
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
