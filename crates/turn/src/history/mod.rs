//! Repairs a conversation before the model sees it, and loses none of its text.
//!
//! Models imitate their history, flaws included. Templates and hosts refuse some histories outright, and since an
//! agent sends its history again with every turn, one such refusal would end its conversation for good.

pub(crate) mod attachments;
mod calls;
mod loaded_tools;
mod roles;
#[cfg(test)]
mod tests;

use serde::de::IgnoredAny;
use serde_json::json;
use truetoken_codec::{Conversation, Family, FaultKind, Faults, Message, Role};

pub(crate) use self::loaded_tools::{LoadedToolPlace, declare_in_place};
use crate::{Error, HistoryForm, Hosting, Mode, Model, Session, session::HistoryHash};

/// Some families spell a call's name in its id, and so again in each of its results.
const MOST_NAME_BYTES: usize = 1024;

/// What the template or host that gets a history needs of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    pub(crate) family: Family,
    pub(crate) mode: Mode,
    pub(crate) form: HistoryForm,
    /// Whether it refuses a conversation in which no user speaks, if that is known.
    pub(crate) user_message: Option<bool>,
    /// Whether it refuses a call that has no result.
    pub(crate) result_for_each_call: bool,
    /// Whether attachments in a result must be shown by a user instead.
    pub(crate) text_only_results: bool,
    /// Whether it overlooks tools that are declared in a message.
    pub(crate) tools_at_the_top: bool,
}

impl Needs {
    pub(crate) fn of(model: &Model, mode: Mode, form: HistoryForm) -> Self {
        let template = &model.template;
        let is_hosted = model.hosting() != Hosting::Own;
        let knows_template = model.codec().is_some() && !is_hosted;
        Self {
            family: model.family(),
            mode,
            form,
            user_message: knows_template.then_some(template.needs_user_message),
            result_for_each_call: is_hosted,
            text_only_results: match mode {
                Mode::Tokens => !template.shows_images_in_results,
                // OpenAI's chat API has none there, so only a caller that wrote them so can know that the host does.
                Mode::Chat => form == HistoryForm::Blocks,
            },
            // Only the chat API lets a caller declare them there.
            tools_at_the_top: knows_template
                && !template.shows_tools_in_messages
                && form == HistoryForm::Chat,
        }
    }
}

/// Repairs `conversation`, and notes what that took. In a session in token mode, gives what to remember an answer by.
pub(crate) fn repair(
    conversation: &mut Conversation,
    needs: &Needs,
    session: Option<&Session>,
    repairs: &mut Faults,
) -> Result<Option<HistoryHash>, Error> {
    check_names(&conversation.messages)?;
    if needs.tools_at_the_top {
        move_tools_to_the_top(conversation);
    }
    let messages = &mut conversation.messages;
    for turn in messages.iter_mut().filter(|message| message.role == Role::Assistant) {
        repair_turn(turn, needs, repairs);
    }
    if session.is_some_and(|session| session.restore_reasoning(messages)) {
        repairs.note(FaultKind::ReasoningHistory, "the client had dropped reasoning");
    }
    drop_empty_turns(messages, repairs);
    // This is no repair, since many templates drop it again. It keeps the stream of those that don't.
    let hash =
        session.filter(|_| needs.mode == Mode::Tokens).map(|session| session.restore_answers(messages));

    if needs.form == HistoryForm::Blocks {
        roles::fold_late_system_text(messages);
    }
    calls::repair_rounds(messages, needs, session, repairs);
    if needs.text_only_results {
        attachments::move_out_of_results(messages);
    }
    if needs.form == HistoryForm::Blocks {
        roles::join_neighbouring_users(messages);
    }
    if needs.family.has_one_system_message() && roles::leave_one_system_message(messages) {
        repairs.note(FaultKind::RequestRejected, "the history had more system messages than the model takes");
    }
    if roles::add_missing_user_message(messages, needs) {
        repairs.note(FaultKind::RequestRejected, "the history had no user message");
    }
    Ok(hash)
}

/// Places the late system text and the neighbouring user messages of a history in [`HistoryForm::Blocks`] as a turn
/// does, for a caller that keeps the messages and not their form.
pub fn fold_blocks(messages: &mut Vec<Message>) {
    roles::fold_late_system_text(messages);
    roles::join_neighbouring_users(messages);
}

/// The last message as the start of a turn, without the flags that said so.
pub(crate) fn as_prefill(mut message: Message, family: Family) -> Message {
    message.extra.shift_remove("partial");
    message.extra.shift_remove("prefix");
    if take_out_inline_reasoning(&mut message, family) {
        return message;
    }
    let text = message.text();
    match text.trim_start().strip_prefix("<think>").filter(|_| family != Family::PLAIN) {
        Some(reasoning) => Message { reasoning: Some(reasoning.into()), ..Message::new(Role::Assistant, "") },
        None => message,
    }
}

fn check_names(messages: &[Message]) -> Result<(), Error> {
    if messages.iter().flat_map(|message| &message.tool_calls).all(|call| call.name.len() <= MOST_NAME_BYTES)
    {
        return Ok(());
    }
    let message = format!("a call in the history has a name of over {MOST_NAME_BYTES} bytes; shorten it");
    Err(Error::refused("messages", message))
}

fn move_tools_to_the_top(conversation: &mut Conversation) {
    if !conversation.messages.iter().any(|message| message.extra.contains_key("tools")) {
        return;
    }
    conversation.tools = conversation.declared_tools();
    conversation.messages.retain_mut(|message| {
        let declared_tools = message.extra.shift_remove("tools").is_some();
        !(declared_tools && message.role == Role::System && message.content.is_empty())
    });
}

fn repair_turn(turn: &mut Message, needs: &Needs, repairs: &mut Faults) {
    if take_out_inline_reasoning(turn, needs.family) {
        repairs.note(FaultKind::ReasoningHistory, "reasoning stood inline in the history");
    }
    for call in &mut turn.tool_calls {
        if call.arguments.trim().is_empty() {
            call.arguments = "{}".into();
            repairs.note(FaultKind::RequestRejected, "a call in the history had empty arguments");
        } else if needs.mode == Mode::Chat && !is_json_object(&call.arguments) {
            // Servers parse arguments for their template. In token mode the codec does this where it must.
            call.arguments = json!({"arguments": call.arguments}).to_string();
            repairs
                .note(FaultKind::RequestRejected, "a call in the history had arguments that were not JSON");
        }
    }
}

fn is_json_object(text: &str) -> bool {
    text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Clients with no field for reasoning store it in the content, between these tags whatever the model.
fn take_out_inline_reasoning(message: &mut Message, family: Family) -> bool {
    if message.has_media() || message.reasoning.as_ref().is_some_and(|reasoning| !reasoning.is_empty()) {
        return false;
    }
    let text = message.text();
    let inline = text.trim_start().strip_prefix("<think>").and_then(|rest| rest.split_once("</think>"));
    let Some((reasoning, content)) = inline else { return false };
    message.reasoning = Some(family.unframed(reasoning).into());
    message.content = Message::new(Role::Assistant, family.unframed(content)).content;
    true
}

fn drop_empty_turns(messages: &mut Vec<Message>, repairs: &mut Faults) {
    let count = messages.len();
    messages.retain(|message| !is_empty_turn(message));
    if messages.len() < count {
        repairs.note(FaultKind::RequestRejected, "the history had an empty assistant turn");
    }
}

fn is_empty_turn(message: &Message) -> bool {
    message.role == Role::Assistant
        && message.tool_calls.is_empty()
        && !message.has_media()
        && message.text().trim().is_empty()
}
