//! Pairs calls with their results, and gives both the ids that the model knows them by.

use std::collections::{HashMap, VecDeque};

use truetoken_codec::{Family, FaultKind, Faults, Message, Part, Role};

use super::Needs;
use crate::{Mode, Session, session::is_our_call_id};

const NO_RESULT: &str = "The call was interrupted, and has no result.";
const RESULT_WITHOUT_CALL: &str = "The result of an earlier call:\n";

/// An assistant's turn, and the messages up to the next. Clients reuse ids from turn to turn, so a result is paired
/// only with the calls of its own round.
#[derive(Default)]
struct Round {
    /// Absent before the first turn.
    turn: Option<Message>,
    results: Vec<Answer>,
    /// Whatever else stands before the next turn.
    others: Vec<Message>,
}

struct Answer {
    /// The place among the turn's calls of the one that it answers.
    call: usize,
    message: Message,
}

pub(super) fn repair_rounds(
    messages: &mut Vec<Message>,
    needs: &Needs,
    session: Option<&Session>,
    repairs: &mut Faults,
) {
    let mut earlier_calls = 0;
    for (turn, following) in split_at_turns(std::mem::take(messages)) {
        let mut round = Round::pair(turn, following, repairs);
        if needs.result_for_each_call && round.add_missing_results() {
            repairs.note(FaultKind::RequestRejected, "a call in the history had no result");
        }
        if needs.family.shows_call_ids() {
            if round.rename_calls(needs, session, &mut earlier_calls) {
                repairs.note(FaultKind::ToolId, "the history's call ids were not the model's own");
            }
        } else {
            if let Some(session) = session.filter(|_| needs.mode == Mode::Chat) {
                round.restore_upstream_ids(session);
            }
            if needs.family.has_calls() && round.order_results() {
                repairs.note(FaultKind::ToolId, "the history's results were not in their calls' order");
            }
        }
        round.write_to(messages);
    }
}

/// Each assistant's turn with the messages that follow it. Some clients split one turn into a message for each call,
/// or for its text and its calls, and answer them all together; those become one turn again.
fn split_at_turns(messages: Vec<Message>) -> Vec<(Option<Message>, Vec<Message>)> {
    let mut rounds: Vec<(Option<Message>, Vec<Message>)> = Vec::new();
    for message in messages {
        match rounds.last_mut() {
            Some((_, following)) if message.role != Role::Assistant => following.push(message),
            None if message.role != Role::Assistant => rounds.push((None, vec![message])),
            Some((Some(turn), following)) if following.is_empty() && !turn.tool_calls.is_empty() => {
                join(turn, message)
            }
            _ => rounds.push((Some(message), Vec::new())),
        }
    }
    rounds
}

fn join(turn: &mut Message, more: Message) {
    more.content.into_iter().for_each(|part| super::roles::append(turn, part));
    turn.tool_calls.extend(more.tool_calls);
    match (&mut turn.reasoning, more.reasoning) {
        (Some(reasoning), Some(more)) if *reasoning != more => reasoning.extend(["\n\n", &more]),
        (reasoning @ None, more) => *reasoning = more,
        _ => {}
    }
}

impl Round {
    /// Results come straight after their calls, as hosts demand. One whose call is gone becomes a user's message.
    fn pair(turn: Option<Message>, following: Vec<Message>, repairs: &mut Faults) -> Self {
        let mut answered = answered_calls(turn.as_ref(), &following).into_iter();
        let mut round = Self { turn, ..Self::default() };
        for message in following {
            if message.role != Role::Tool {
                round.others.push(message);
            } else if let Some(call) = answered.next().flatten() {
                round.results.push(Answer { call, message });
            } else {
                round.others.push(as_users_message(message));
                repairs.note(FaultKind::RequestRejected, "the history had a result whose call was gone");
            }
        }
        round
    }

    /// Returns whether any was missing.
    fn add_missing_results(&mut self) -> bool {
        let Some(turn) = &self.turn else { return false };
        let mut is_answered = vec![false; turn.tool_calls.len()];
        self.results.iter().for_each(|answer| is_answered[answer.call] = true);
        for call in (0..is_answered.len()).filter(|&call| !is_answered[call]) {
            self.results.push(Answer { call, message: Message::new(Role::Tool, NO_RESULT) });
        }
        is_answered.contains(&false)
    }

    /// Gives the calls the ids that the family expects. Returns whether any had an id that was neither that nor ours.
    fn rename_calls(&mut self, needs: &Needs, session: Option<&Session>, earlier_calls: &mut usize) -> bool {
        let Some(turn) = &mut self.turn else { return false };
        let session = session.filter(|_| needs.mode == Mode::Tokens);
        let mut sampled_ids =
            session.and_then(|session| sampled_ids(turn, needs.family, session)).into_iter().flatten();
        let mut had_foreign_id = false;
        for call in &mut turn.tool_calls {
            let id = needs.family.call_id(&call.name, *earlier_calls).unwrap_or_default();
            had_foreign_id |= call.id != id && !is_our_call_id(&call.id);
            call.id = sampled_ids.next().unwrap_or(id);
            *earlier_calls += 1;
        }
        had_foreign_id
    }

    /// The server's template may show ids, and its model then imitates them.
    fn restore_upstream_ids(&mut self, session: &Session) {
        for call in self.turn.iter_mut().flat_map(|turn| &mut turn.tool_calls) {
            if let Some(id) = session.upstream_id(call) {
                call.id = id;
            }
        }
    }

    /// Without ids in the prompt, a result answers the call in the same place. Returns whether any had to move.
    fn order_results(&mut self) -> bool {
        let was_ordered = self.results.is_sorted_by_key(|answer| answer.call);
        self.results.sort_by_key(|answer| answer.call);
        !was_ordered
    }

    fn write_to(mut self, messages: &mut Vec<Message>) {
        if let Some(turn) = self.turn {
            for answer in &mut self.results {
                answer.message.tool_call_id = Some(turn.tool_calls[answer.call].id.clone());
            }
            messages.push(turn);
        }
        messages.extend(self.results.into_iter().map(|answer| answer.message));
        messages.extend(self.others);
    }
}

/// The ids that the model gave a turn's calls, if they are well formed and tell the calls apart. Their numbers may be
/// off, but to mend those would change the session's stream.
fn sampled_ids(turn: &Message, family: Family, session: &Session) -> Option<Vec<String>> {
    let mut ids = Vec::new();
    for call in &turn.tool_calls {
        let id = session.upstream_id(call)?;
        let number = id.rsplit(|character: char| !character.is_ascii_digit()).next()?.parse().ok()?;
        if family.call_id(&call.name, number)? != id || ids.contains(&id) {
            return None;
        }
        ids.push(id);
    }
    Some(ids)
}

/// For each result among `following`, the place of the call that it answers: by id first, and the rest in order.
fn answered_calls(turn: Option<&Message>, following: &[Message]) -> Vec<Option<usize>> {
    let calls = turn.map_or(&[][..], |turn| &turn.tool_calls);
    let mut places_by_id: HashMap<&str, VecDeque<usize>> = HashMap::new();
    for (place, call) in calls.iter().enumerate() {
        places_by_id.entry(&call.id).or_default().push_back(place);
    }

    let mut is_answered = vec![false; calls.len()];
    let mut answered = Vec::new();
    for result in following.iter().filter(|message| message.role == Role::Tool) {
        let places = result.tool_call_id.as_deref().and_then(|id| places_by_id.get_mut(id));
        // The last call of an id stays, since a call may have several results.
        let place = places
            .and_then(|places| if places.len() > 1 { places.pop_front() } else { places.front().copied() });
        if let Some(place) = place {
            is_answered[place] = true;
        }
        answered.push(place);
    }
    let mut unanswered = (0..calls.len()).filter(|&place| !is_answered[place]);
    answered.into_iter().map(|place| place.or_else(|| unanswered.next())).collect()
}

fn as_users_message(result: Message) -> Message {
    let mut content = vec![Part::text(RESULT_WITHOUT_CALL)];
    content.extend(result.content);
    Message { role: Role::User, content, ..Message::default() }
}
