//! Gathers blocks into messages. Fitting those to a template is left to the driver.

use truetoken_codec::{Message, Part, Role, ToolCall};

use crate::failure::Failure;

/// Neighbouring blocks of one role become one message.
#[derive(Default)]
pub(crate) struct History {
    messages: Vec<Message>,
}

impl History {
    pub(crate) fn add_part(&mut self, role: Role, part: Part) {
        if matches!(&part, Part::Text(text, _) if text.is_empty()) {
            return;
        }
        // No template takes an attachment in a system message.
        let role = if role == Role::System && matches!(part, Part::Media(_)) { Role::User } else { role };
        append(self.current_message(role), part);
    }

    pub(crate) fn add_parts(&mut self, role: Role, parts: Vec<Part>) {
        for part in parts {
            self.add_part(role, part);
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
            if !matches!(&part, Part::Text(text, _) if text.is_empty()) {
                append(&mut result, part);
            }
        }
        self.messages.push(result);
    }

    pub(crate) fn len(&self) -> usize {
        self.messages.len()
    }

    /// The messages, of which the request's field `name` must have given at least one.
    pub(crate) fn finish(self, name: &str) -> Result<Vec<Message>, Failure> {
        if self.messages.is_empty() {
            return Err(Failure::invalid(name, "must hold at least one message that is not empty"));
        }
        Ok(self.messages)
    }

    /// The last message if it has this role, and otherwise a new one.
    fn current_message(&mut self, role: Role) -> &mut Message {
        let message = self.messages.pop_if(|last| last.role == role);
        self.messages.push_mut(message.unwrap_or(Message { role, ..Message::default() }))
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
