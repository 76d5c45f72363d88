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
    /// Sample the turn anew, after a prompt that declares no tools.
    HideTools,
    /// Keep the reasoning, and sample an answer in place of the calls.
    AnswerWithoutCalls,
    /// Sample a call.
    Call {
        /// The number of ids to keep, if not all.
        from: Option<usize>,
        /// The tool, where there is no doubt which.
        tool: Option<String>,
    },
}

impl Remedy {
    /// What it does in token mode, for people.
    pub(super) fn description(&self) -> &'static str {
        match self {
            Self::StartOver => "sampled the turn anew",
            Self::LeaveLoop { then_answer: false, .. } => "went back to before the loop",
            Self::LeaveLoop { then_answer: true, .. } => "went back to the loop, and closed the reasoning",
            Self::Answer { or_force_call: false } => "went on after the reasoning, with stopping barred",
            Self::Answer { or_force_call: true } => "opened a call, since the reasoning names a tool",
            Self::AnswerInFormat => "sampled the answer again, under the requested format",
            Self::HideTools => "asked again, without the tools",
            Self::AnswerWithoutCalls => "sampled an answer in place of the calls",
            Self::Call { from: Some(_), .. } => "sampled again from the start of the call",
            Self::Call { from: None, .. } => "opened the call that was due",
        }
    }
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
        // Reasoning that has planned a call leads to a poor answer, so going on from it comes last.
        Problem::OnlyCalls if situation.earlier.contains(&Problem::OnlyCalls) => Remedy::AnswerWithoutCalls,
        Problem::OnlyCalls => Remedy::HideTools,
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

#[cfg(test)]
mod tests {
    use serde_json::json;
    use truetoken_codec::{Family, Message, Tool};

    use super::*;
    use crate::{Request, ToolChoice};

    const BLANK: Problem = Problem::Blank { has_reasoning: true, in_reasoning: false };

    fn turn(last_speaker: Role, tool_choice: ToolChoice) -> Prepared {
        let mut request = Request { tool_choice, ..Request::default() };
        request.conversation.messages.push(Message::new(last_speaker, "Hi."));
        request.conversation.tools.extend(Tool::new(json!({"function": {"name": "glob"}})));
        Prepared::as_given(request, Family::PLAIN)
    }

    /// One blank attempt is behind it, and one attempt is left.
    fn last_chance(turn: &Prepared) -> Situation<'_> {
        Situation {
            turn,
            reasoning: "I will use glob.",
            earlier: &[BLANK],
            attempts_left: 1,
            reasoning_closed: true,
            has_sent_content: false,
        }
    }

    fn forces_call(situation: Situation<'_>) -> bool {
        remedy(&BLANK, situation) == Some(Remedy::Answer { or_force_call: true })
    }

    #[test]
    fn a_call_is_forced_only_last_and_only_on_evidence() {
        let asked = turn(Role::User, ToolChoice::Auto);
        let situation = last_chance(&asked);
        assert!(forces_call(situation));
        assert!(!forces_call(Situation { attempts_left: 2, ..situation }));
        assert!(!forces_call(Situation { earlier: &[], ..situation }));
        assert!(!forces_call(Situation { reasoning: "It is global.", ..situation }));
        assert!(!forces_call(last_chance(&turn(Role::User, ToolChoice::None))));
    }

    #[test]
    fn after_a_result_open_reasoning_is_no_evidence() {
        let answered = turn(Role::Tool, ToolChoice::Auto);
        assert!(forces_call(last_chance(&answered)));
        assert!(!forces_call(Situation { reasoning_closed: false, ..last_chance(&answered) }));
    }

    #[test]
    fn nothing_starts_over_once_words_were_sent_or_attempts_are_spent() {
        let asked = turn(Role::User, ToolChoice::Auto);
        let situation = last_chance(&asked);
        assert_eq!(remedy(&Problem::Runaway, situation), Some(Remedy::StartOver));
        assert_eq!(remedy(&Problem::Runaway, Situation { has_sent_content: true, ..situation }), None);
        assert_eq!(remedy(&BLANK, Situation { attempts_left: 0, ..situation }), None);
    }

    #[test]
    fn reasoning_is_no_answer_where_it_only_planned_a_forbidden_call() {
        let asked = turn(Role::User, ToolChoice::None);
        let situation = last_chance(&asked);
        assert!(is_deliverable(&BLANK, situation));
        assert!(!is_deliverable(&BLANK, Situation { earlier: &[Problem::OnlyCalls], ..situation }));
        assert!(!is_deliverable(&Problem::OnlyCalls, situation));
    }
}
