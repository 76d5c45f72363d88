//! The recovery table, as a pure decision: given a problem and the attempts so far, what next?

use truetoken_codec::Role;

use super::{Prepared, check::Problem};
use crate::Format;

/// What the next attempt should do. Chat mode can only ask again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// Sample the turn anew.
    StartOver,
    /// Go back to before a loop, and on from there.
    LeaveLoop {
        /// How much of the reasoning to keep.
        keep_bytes: usize,
        /// Whether to close the reasoning there.
        then_answer: bool,
    },
    /// Close any open reasoning and go on, with stopping barred.
    Answer {
        /// Whether to require a call instead.
        or_force_call: bool,
    },
    /// Sample the answer again, under the caller's format.
    AnswerInFormat,
    /// Sample an answer in place of the calls.
    AnswerWithoutCalls,
    /// Sample a call.
    Call {
        /// The number of ids to keep, if not all.
        from: Option<usize>,
        /// The tool, where there is no doubt which.
        tool: Option<String>,
    },
}

/// What the attempts so far have shown and done.
#[derive(Clone, Copy)]
pub(super) struct Situation<'a> {
    pub(super) turn: &'a Prepared,
    /// The last attempt's reasoning.
    pub(super) reasoning: &'a str,
    /// The problems of the attempts before the last.
    pub(super) earlier: &'a [Problem],
    pub(super) attempts_left: u32,
    /// Whether the model was seen to close its reasoning itself.
    pub(super) reasoning_closed: bool,
    pub(super) has_sent_content: bool,
}

/// How to try again, or `None` to give up.
pub(super) fn remedy(problem: &Problem, situation: Situation<'_>) -> Option<Remedy> {
    if situation.attempts_left == 0 {
        return None;
    }
    let turn = situation.turn;
    Some(match problem {
        Problem::Runaway if situation.has_sent_content => return None,
        Problem::Runaway | Problem::Diverged => Remedy::StartOver,
        Problem::ReasoningLoop(found) => {
            // Greedy sampling would only walk into the same loop again.
            let then_answer = turn.request.sampling.temperature == Some(0.0);
            let keep_bytes = if then_answer { found.start + found.period } else { found.start };
            Remedy::LeaveLoop { keep_bytes: situation.reasoning.ceil_char_boundary(keep_bytes), then_answer }
        }
        Problem::Blank { .. } if situation.earlier.contains(&Problem::OnlyCalls) => {
            Remedy::AnswerWithoutCalls
        }
        Problem::Blank { .. } => {
            let is_last_of_several = situation.attempts_left == 1 && !situation.earlier.is_empty();
            Remedy::Answer { or_force_call: is_last_of_several && call_was_meant(situation) }
        }
        Problem::OnlyCalls => Remedy::AnswerWithoutCalls,
        Problem::OffFormat => Remedy::AnswerInFormat,
        // The name that the model wrote stands, declared or not. If it wrote none, it must choose again.
        Problem::BrokenCall(reading, _) | Problem::OffSchema(reading) => Remedy::Call {
            from: Some(reading.restart_at),
            tool: Some(reading.call.name.clone()).filter(|name| !name.is_empty()),
        },
        Problem::MissingCall { other_calls_at } => {
            Remedy::Call { from: *other_calls_at, tool: turn.only_tool().map(Into::into) }
        }
    })
}

/// Whether an attempt with this problem is better than an error, once no other can be had.
pub(super) fn is_deliverable(problem: &Problem, situation: Situation<'_>) -> bool {
    match problem {
        // A client can tell the model what is wrong with well-formed arguments.
        Problem::OffSchema(_) => true,
        // Reasoning can stand in for prose, but not for JSON, and not where it only plans a forbidden call.
        Problem::Blank { has_reasoning: true, .. } => {
            situation.turn.request.format == Format::Text && !situation.earlier.contains(&Problem::OnlyCalls)
        }
        _ => false,
    }
}

/// A forced call has side effects, so it takes evidence. After a tool's result, reasoning that names the tool
/// and never closes is more likely the answer itself.
fn call_was_meant(situation: Situation<'_>) -> bool {
    let turn = situation.turn;
    let last_message = turn.request.conversation.messages.last();
    let follows_result = last_message.is_some_and(|message| message.role == Role::Tool);
    turn.allows_calls()
        && (situation.reasoning_closed || !follows_result)
        && turn.tools.iter().any(|tool| has_word(situation.reasoning, tool.name()))
}

fn has_word(text: &str, word: &str) -> bool {
    text.match_indices(word).any(|(start, _)| {
        !text[..start].ends_with(is_word_character)
            && !text[start + word.len()..].starts_with(is_word_character)
    })
}

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}
