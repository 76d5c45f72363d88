//! The end of a turn: the rest of the chosen attempt's events, and its record.

use std::sync::Arc;

use truetoken_codec::{FaultKind, Faults, Message, Role};

use super::{
    Attempt, Ending, Prepared,
    check::{Problem, Verdict},
    sent::SentOutput,
    stop::StopStringMatcher,
};
use crate::{
    Error, Event, Finish, Format, Output, Policy, Record, Session, tokens::PlaceInSession, usage::Charges,
};

/// An attempt, and what was made of it.
pub(super) struct Judged {
    pub(super) attempt: Attempt,
    pub(super) verdict: Verdict,
    /// Its reasoning after any prefill.
    pub(super) reasoning: String,
    /// Its content after any prefill, and before any stop string.
    pub(super) content: String,
    pub(super) stop_string: Option<String>,
}

/// What is left of a turn once its attempts are over.
pub(super) struct Delivery {
    pub(super) turn: Arc<Prepared>,
    pub(super) model_name: String,
    pub(super) policy: Arc<Policy>,
    pub(super) session: Option<Session>,
    pub(super) place: Option<PlaceInSession>,
    pub(super) sent: SentOutput,
    /// The problem of each attempt that was tried again.
    pub(super) problems: Vec<Problem>,
    pub(super) charges: Charges,
}

impl Delivery {
    pub(super) fn deliver(mut self, mut chosen: Judged) -> Result<Vec<Event>, Error> {
        let defects = defects_of(&chosen);
        let mut repairs = self.repairs_of(&chosen, &defects);
        if self.should_flush_reasoning(&chosen) {
            let mut stops = StopStringMatcher::new(&self.turn.request.stop);
            chosen.content = stops.text_before_stop(&chosen.reasoning, true).into();
            repairs.note(FaultKind::ReasoningOnly, "the reasoning became the content");
        }

        let mut events = self.send_the_rest(&chosen)?;
        if chosen.reasoning.len() > self.sent.reasoning.len()
            && chosen.reasoning.starts_with(&self.sent.reasoning)
        {
            repairs.note(
                FaultKind::ThinkingMode,
                "reasoning that followed the answer was left out of the stream",
            );
        }

        let Judged { attempt, verdict, .. } = chosen;
        let mut calls = self.sent.calls;
        calls.truncate(verdict.calls.len());
        let message = Message {
            reasoning: Some(self.sent.reasoning).filter(|text| !text.is_empty()),
            tool_calls: calls,
            ..Message::new(Role::Assistant, self.sent.content)
        };
        if let Some(session) = &self.session {
            session.remember(self.turn.history_hash.clone(), &message, &chosen.reasoning, &verdict.calls);
            if let (Some(place), Output::Tokens(output), Ending::Stop) =
                (self.place, &attempt.output, attempt.ending)
                && !attempt.hid_tools
            {
                place.remember(session, output);
            }
        }
        let mut usage = attempt.usage;
        if let Some(usage) = &mut usage {
            self.charges.write_into(usage);
        }
        let family = self.turn.family;
        let mut conversation = match Arc::try_unwrap(self.turn) {
            Ok(turn) => turn.request.conversation,
            Err(shared) => shared.request.conversation.clone(),
        };
        // A record says what the model saw.
        if attempt.hid_tools {
            conversation.tools.clear();
        }
        let record = Record {
            model: self.model_name,
            family,
            conversation,
            finish: finish_of(attempt.ending, &message),
            message,
            stop_string: chosen.stop_string,
            attempts: self.problems.len() as u32 + 1,
            usage,
            output: attempt.output,
            extras: attempt.extras,
            repairs,
            defects,
        };
        events.push(Event::Done(record.into()));
        Ok(events)
    }

    /// Calls that were begun come first, since nothing may stand between their parts.
    fn send_the_rest(&mut self, chosen: &Judged) -> Result<Vec<Event>, Error> {
        let calls = &chosen.verdict.calls;
        let mut events = Vec::new();
        if chosen.attempt.ending == Ending::Stop {
            events = self.sent.finish_begun_calls(calls)?;
        }
        let follows_loop = self.problems.iter().any(Problem::is_repetition);
        events.extend(self.sent.finish_reasoning(&chosen.reasoning, follows_loop));
        events.extend(self.sent.finish_content(&chosen.content));
        events.extend(self.sent.follow_calls(calls.iter()));
        Ok(events)
    }

    /// A fault that is delivered after all was not repaired.
    fn repairs_of(&self, chosen: &Judged, defects: &Faults) -> Faults {
        let mut found = self.turn.request.repairs.clone();
        found.extend(
            self.problems.iter().filter(|problem| **problem != Problem::Diverged).map(Problem::fault),
        );
        for faults in [&chosen.attempt.repairs, &chosen.attempt.reading.repairs, &chosen.verdict.repairs] {
            found.extend(faults.iter().copied());
        }
        let mut repairs = Faults::default();
        repairs.extend(found.iter().copied().filter(|fault| !defects.contains(fault)));
        repairs
    }

    fn should_flush_reasoning(&self, chosen: &Judged) -> bool {
        let is_allowed = match chosen.attempt.ending {
            Ending::Stop => self.policy.flush_reasoning.on_stop,
            Ending::Length => self.policy.flush_reasoning.on_length,
            _ => false,
        };
        let shows_nothing = chosen.verdict.calls.is_empty()
            && chosen.attempt.reading.content.is_empty()
            && self.sent.content.is_empty();
        let is_prose = self.turn.request.format == Format::Text;
        self.policy.recover && is_allowed && is_prose && shows_nothing && !chosen.reasoning.is_empty()
    }
}

fn defects_of(chosen: &Judged) -> Faults {
    let mut defects = chosen.attempt.defects.clone();
    defects.extend(chosen.verdict.defects.iter().copied());
    defects.extend(chosen.verdict.problem.as_ref().map(Problem::fault));
    defects
}

fn finish_of(ending: Ending, message: &Message) -> Finish {
    match ending {
        Ending::Stop if !message.tool_calls.is_empty() => Finish::ToolCalls,
        Ending::Stop | Ending::StopString => Finish::Stop,
        Ending::Length | Ending::ReasoningLoop(_) | Ending::Runaway => Finish::Length,
        Ending::Filtered => Finish::ContentFilter,
    }
}
