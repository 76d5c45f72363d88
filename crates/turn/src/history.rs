//! Repairs a conversation before the model sees it. Models imitate their history, flaws included.

use std::collections::{HashMap, VecDeque};

use truetoken_codec::{Family, FaultKind, Faults, Message, Part, Role};

use crate::Error;

/// Some families spell a call's name in its id, and so again in each of its results.
const MOST_NAME_BYTES: usize = 1024;

/// Repairs `messages`, and notes what that took.
pub(crate) fn repair(messages: &mut Vec<Message>, family: Family, repairs: &mut Faults) -> Result<(), Error> {
    if messages.iter().flat_map(|message| &message.tool_calls).any(|call| call.name.len() > MOST_NAME_BYTES) {
        let message = format!("a call in the history has a name of over {MOST_NAME_BYTES} bytes; shorten it");
        return Err(Error::refused("messages", message));
    }
    for message in messages.iter_mut().filter(|message| message.role == Role::Assistant) {
        if take_out_inline_reasoning(message, family) {
            repairs.note(FaultKind::ReasoningHistory, "reasoning stood inline in the history");
        }
        for call in message.tool_calls.iter_mut().filter(|call| call.arguments.trim().is_empty()) {
            call.arguments = "{}".into();
            repairs.note(FaultKind::RequestRejected, "a call in the history had empty arguments");
        }
    }

    let count = messages.len();
    messages.retain(|message| !is_empty_turn(message));
    if messages.len() < count {
        repairs.note(FaultKind::RequestRejected, "the history had an empty assistant turn");
    }

    if family.has_one_system_message() && leave_one_system_message(messages) {
        repairs.note(FaultKind::RequestRejected, "the history had more system messages than the model takes");
    }

    if family.call_id("", 0).is_some() {
        if rename_calls(messages, family) {
            repairs.note(FaultKind::ToolId, "the history's call ids were not the model's own");
        }
    } else if family.has_calls() && order_results(messages) {
        repairs.note(FaultKind::ToolId, "the history's results were not in their calls' order");
    }
    Ok(())
}

/// Joins the system messages at the start, and gives later ones to the user. Returns whether there were any such.
fn leave_one_system_message(messages: &mut Vec<Message>) -> bool {
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut changed = leading > 1;
    for late in messages[leading..].iter_mut().filter(|message| message.role == Role::System) {
        (late.role, changed) = (Role::User, true);
    }
    if leading > 1 {
        let others: Vec<_> = messages.drain(1..leading).collect();
        let parts =
            others.into_iter().flat_map(|other| std::iter::once(Part::text("\n\n")).chain(other.content));
        messages[0].content.extend(parts);
    }
    changed
}

/// Without ids in the prompt, a result answers the call in the same place. Returns whether any had to move.
fn order_results(messages: &mut [Message]) -> bool {
    let mut changed = false;
    for round in messages.chunk_by_mut(|_, next| next.tool_calls.is_empty()) {
        let Some((caller, rest)) = round.split_first_mut() else { continue };
        let mut results: Vec<_> = rest.iter_mut().filter(|message| message.role == Role::Tool).collect();
        let places = pair(caller, &results).into_iter().map(|call| call.unwrap_or(usize::MAX));
        let mut ordered: Vec<_> =
            places.zip(results.iter_mut().map(|result| std::mem::take(*result))).collect();
        changed |= !ordered.is_sorted_by_key(|(place, _)| place);
        ordered.sort_by_key(|(place, _)| *place);
        results.into_iter().zip(ordered).for_each(|(slot, (_, result))| *slot = result);
    }
    changed
}

fn is_empty_turn(message: &Message) -> bool {
    message.role == Role::Assistant
        && message.tool_calls.is_empty()
        && !message.has_media()
        && message.text().trim().is_empty()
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

/// Gives calls and their results the ids that the family expects. Returns whether any differed.
///
/// Clients reuse ids from turn to turn, so a result is paired only with the calls that came last before it.
fn rename_calls(messages: &mut [Message], family: Family) -> bool {
    let (mut count, mut changed) = (0, false);
    for round in messages.chunk_by_mut(|_, next| next.tool_calls.is_empty()) {
        let Some((caller, rest)) = round.split_first_mut() else { continue };
        let mut results: Vec<_> = rest.iter_mut().filter(|message| message.role == Role::Tool).collect();
        let answered = pair(caller, &results);
        for call in &mut caller.tool_calls {
            let Some(id) = family.call_id(&call.name, count) else { return false };
            changed |= id != call.id;
            call.id = id;
            count += 1;
        }
        for (result, call) in results.iter_mut().zip(answered) {
            if let Some(call) = call {
                result.tool_call_id = Some(caller.tool_calls[call].id.clone());
            }
        }
    }
    changed
}

/// For each result, the place of the call that it answers: by id first, and the rest in order.
fn pair(caller: &Message, results: &[&mut Message]) -> Vec<Option<usize>> {
    let mut by_id: HashMap<&str, VecDeque<usize>> = HashMap::new();
    for (place, call) in caller.tool_calls.iter().enumerate() {
        by_id.entry(&call.id).or_default().push_back(place);
    }
    let mut take = |id: &str| {
        let places = by_id.get_mut(id)?;
        // The last call of an id stays, since a call may have several results.
        if places.len() > 1 { places.pop_front() } else { places.front().copied() }
    };
    let matched: Vec<_> = results.iter().map(|result| take(result.tool_call_id.as_deref()?)).collect();

    let mut is_answered = vec![false; caller.tool_calls.len()];
    matched.iter().flatten().for_each(|&place| is_answered[place] = true);
    let mut unanswered = (0..is_answered.len()).filter(|&place| !is_answered[place]);
    matched.into_iter().map(|place| place.or_else(|| unanswered.next())).collect()
}
