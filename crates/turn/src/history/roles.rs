//! Puts system and user messages where templates take them.

use truetoken_codec::{Message, Part, Role};

use super::Needs;

/// Stands in for a user's message that compacting removed. It asks for nothing, and so permits nothing.
const NO_USER_MESSAGE: &str = "(Earlier messages are not shown.)";

/// Adds system text that follows the start of the conversation to the user's message or result before it. Some
/// templates refuse a system message that is not the first, and others drop it.
pub(super) fn fold_late_system_text(messages: &mut Vec<Message>) {
    let mut folded: Vec<Message> = Vec::with_capacity(messages.len());
    let mut is_late = false;
    for message in messages.drain(..) {
        is_late |= message.role != Role::System;
        if message.role != Role::System || !is_late || message.extra.contains_key("tools") {
            folded.push(message);
            continue;
        }
        let host = match folded.pop_if(|last| matches!(last.role, Role::User | Role::Tool)) {
            Some(last) => folded.push_mut(last),
            None => folded.push_mut(Message::new(Role::User, "")),
        };
        for part in message.content {
            append(host, as_reminder(part));
        }
    }
    *messages = folded;
}

fn as_reminder(part: Part) -> Part {
    match part {
        Part::Text(text, _) => Part::text(format!("<system-reminder>\n{text}\n</system-reminder>")),
        Part::Media(_) => part,
    }
}

pub(super) fn join_neighbouring_users(messages: &mut Vec<Message>) {
    messages.dedup_by(|later, earlier| {
        let are_users = later.role == Role::User && earlier.role == Role::User;
        if are_users {
            later.content.drain(..).for_each(|part| append(earlier, part));
        }
        are_users
    });
}

/// Joins the system messages at the start, and gives later ones to the user. Returns whether there were any such.
pub(super) fn leave_one_system_message(messages: &mut Vec<Message>) -> bool {
    let leading = count_leading_system_messages(messages);
    let mut changed = leading > 1;
    for late in messages[leading..].iter_mut().filter(|message| message.role == Role::System) {
        late.role = Role::User;
        changed = true;
    }
    if leading > 1 {
        let others: Vec<_> = messages.drain(1..leading).collect();
        for part in others.into_iter().flat_map(|other| other.content) {
            append(&mut messages[0], part);
        }
    }
    changed
}

/// Returns whether it added one. Where the template is unknown, it does if the model has already spoken.
pub(super) fn add_missing_user_message(messages: &mut Vec<Message>, needs: &Needs) -> bool {
    if messages.iter().any(|message| message.role == Role::User) {
        return false;
    }
    let leading = count_leading_system_messages(messages);
    let is_needed =
        needs.user_message.unwrap_or(leading < messages.len() || needs.family.has_one_system_message());
    if is_needed {
        messages.insert(leading, Message::new(Role::User, NO_USER_MESSAGE));
    }
    is_needed
}

fn count_leading_system_messages(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}

/// Adds a part to a message. Text after text becomes its next paragraph.
pub(super) fn append(message: &mut Message, part: Part) {
    match (message.content.last_mut(), part) {
        (Some(Part::Text(text, _)), Part::Text(more, _)) => text.extend(["\n\n", &more]),
        (_, part) => message.content.push(part),
    }
}
