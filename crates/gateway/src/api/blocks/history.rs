//! Gathers blocks into the messages that every chat template takes.

use truetoken_codec::{Message, Part, Role, ToolCall};

use crate::failure::Failure;

/// Neighbouring blocks of one role become one message.
#[derive(Default)]
pub(crate) struct History {
    messages: Vec<Message>,
    /// The images and files in the latest results. A tool message can hold none, so a user's message after the last
    /// result holds them.
    attachments: Vec<Part>,
}

impl History {
    pub(crate) fn add_part(&mut self, role: Role, part: Part) {
        if matches!(&part, Part::Text(text, _) if text.is_empty()) {
            return;
        }
        if role != Role::System {
            append(self.current_message(role), part);
            return;
        }
        match part {
            Part::Text(text, _) => self.add_system_text(text),
            Part::Media(_) => append(self.current_message(Role::User), part),
        }
    }

    pub(crate) fn add_parts(&mut self, role: Role, parts: Vec<Part>) {
        for part in parts {
            self.add_part(role, part);
        }
    }

    /// Some templates refuse a system message that is not the first, and others drop it. So later system text joins
    /// the result or the user's message before it.
    fn add_system_text(&mut self, text: String) {
        let Some(last) = self.messages.last_mut().filter(|last| last.role != Role::System) else {
            append(self.current_message(Role::System), Part::text(text));
            return;
        };
        let reminder = Part::text(format!("<system-reminder>\n{text}\n</system-reminder>"));
        if last.role == Role::Tool {
            append(last, reminder);
        } else {
            append(self.current_message(Role::User), reminder);
        }
    }

    pub(crate) fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            append_paragraph(self.current_message(Role::Assistant).reasoning.get_or_insert_default(), text);
        }
    }

    pub(crate) fn add_call(&mut self, call: ToolCall) {
        self.current_message(Role::Assistant).tool_calls.push(call);
    }

    pub(crate) fn add_result(&mut self, call_id: String, parts: Vec<Part>) {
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
        self.flush_attachments();
        if self.messages.is_empty() {
            return Err(Failure::invalid(name, "must hold at least one message that is not empty"));
        }
        Ok(self.messages)
    }

    /// The last message if it has this role, and otherwise a new one.
    fn current_message(&mut self, role: Role) -> &mut Message {
        self.flush_attachments();
        let message = self.messages.pop_if(|last| last.role == role);
        self.messages.push_mut(message.unwrap_or(Message { role, ..Message::default() }))
    }

    fn flush_attachments(&mut self) {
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
    if !text.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}
