//! The recovery table, as a pure decision: given a problem and the attempts so far, what next?

use truetoken_codec::{Role, Tool};

use super::check::Problem;
use crate::Request;

/// What the next attempt should do. Chat mode can only ask again.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Remedy {
    /// Sample the turn anew.
    StartOver,
    /// Close any open reasoning and go on, with stopping barred.
    Answer {
        /// Whether a mode that cannot do that should require a call instead.
        or_force_call: bool,
    },
    /// Sample a call.
    Call {
        /// The number of ids to keep, if not all.
        from: Option<usize>,
        /// The tool, where there is no doubt which.
        tool: Option<Tool>,
    },
}

/// What the attempts so far have shown and done.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation<'a> {
    pub(super) request: &'a Request,
    /// The last attempt's reasoning.
    pub(super) reasoning: &'a str,
    pub(super) attempts_left: u32,
    /// Whether any attempt was seen to close its reasoning.
    pub(super) reasoning_closed: bool,
    pub(super) has_sent_text: bool,
}

/// How to try again, or `None` to give up.
pub(super) fn remedy(problem: &Problem, situation: Situation<'_>) -> Option<Remedy> {
    let Situation { request, attempts_left, .. } = situation;
    if attempts_left == 0 {
        return None;
    }
    Some(match problem {
        Problem::Runaway if situation.has_sent_text => return None,
        Problem::Runaway => Remedy::StartOver,
        Problem::Blank { .. } => {
            Remedy::Answer { or_force_call: attempts_left == 1 && call_was_meant(situation) }
        }
        // The tool that the model named stands. If it named none, it must choose again: we never guess.
        Problem::BrokenCall(reading, _) | Problem::OffSchema(reading) => {
            Remedy::Call { from: Some(reading.restart_at), tool: request.tool(&reading.call.name).cloned() }
        }
        Problem::MissingCall { other_calls_at } => {
            Remedy::Call { from: *other_calls_at, tool: request.only_tool().cloned() }
        }
    })
}

/// Whether an attempt with this problem is better than an error, once no other can be had.
pub(super) fn is_deliverable(problem: &Problem) -> bool {
    // A client can tell the model what is wrong with well-formed arguments.
    matches!(problem, Problem::Blank { has_reasoning: true, .. } | Problem::OffSchema(_))
}

/// A forced call has side effects, so it takes evidence. After a tool's result, reasoning that names the tool
/// and never closes is more likely the answer itself.
fn call_was_meant(situation: Situation<'_>) -> bool {
    let Situation { request, reasoning, .. } = situation;
    let follows_result =
        request.conversation.messages.last().is_some_and(|message| message.role == Role::Tool);
    request.allows_calls()
        && (situation.reasoning_closed || !follows_result)
        && request.conversation.tools.iter().any(|tool| has_word(reasoning, tool.name()))
}

fn has_word(text: &str, word: &str) -> bool {
    let is_edge = |next: Option<char>| next.is_none_or(|c| !c.is_ascii_alphanumeric() && c != '_');
    let mut places = text.match_indices(word).map(|(place, _)| place);
    places.any(|place| {
        is_edge(text[..place].chars().next_back()) && is_edge(text[place + word.len()..].chars().next())
    })
}
