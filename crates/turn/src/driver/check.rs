//! Judges a finished attempt against what the caller asked for.

use truetoken_codec::{CallReading, Fault, FaultKind, Faults, ToolCall};

use super::{
    Attempt, Ending,
    schema::{self, Fit},
};
use crate::Request;

/// What keeps an attempt from being delivered as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Problem {
    /// It has neither content nor a call.
    Blank {
        has_reasoning: bool,
        in_reasoning: bool,
    },
    /// A call is open, malformed, or names no declared tool.
    BrokenCall(CallReading, Fault),
    /// A call is well-formed, but breaks its schema.
    OffSchema(CallReading),
    /// A call is due, and there is none. Calls to other tools begin at this id.
    MissingCall {
        other_calls_at: Option<usize>,
    },
    Runaway,
}

impl Problem {
    pub(super) fn fault(&self) -> Fault {
        let (kind, detail) = match self {
            Self::Blank { has_reasoning: false, .. } => (FaultKind::EmptyTurn, "the model wrote nothing"),
            Self::Blank { in_reasoning: true, .. } => {
                (FaultKind::ReasoningOnly, "the turn ended inside its reasoning")
            }
            Self::Blank { .. } => (FaultKind::EmptyTurn, "nothing followed the reasoning"),
            Self::BrokenCall(_, fault) => return *fault,
            Self::OffSchema(_) => (FaultKind::BadArguments, "a call's arguments broke its schema"),
            Self::MissingCall { .. } => (FaultKind::ToolChoice, "the call that was due never came"),
            Self::Runaway => (FaultKind::Loop, "the output repeated itself without end"),
        };
        Fault { kind, detail }
    }
}

#[derive(Default)]
pub(super) struct Verdict {
    /// The calls that could be delivered.
    pub(super) calls: Vec<ToolCall>,
    pub(super) problem: Option<Problem>,
    /// Calls withheld, and arguments mended.
    pub(super) repairs: Faults,
}

/// What has already been sent, and so limits what an attempt can be made into.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    /// Another attempt's answer, after which nothing but a call can come of this one.
    pub(super) other_answer: bool,
    /// Arguments, which can then no longer be mended.
    pub(super) arguments: bool,
}

/// It blocks while it checks any calls.
pub(super) fn check(request: &Request, attempt: &Attempt, sent: Sent) -> Verdict {
    let (reading, ending) = (&attempt.reading, attempt.ending);
    let mut verdict = Verdict::default();
    if ending != Ending::Stop {
        verdict.problem = (ending == Ending::Runaway).then_some(Problem::Runaway);
        if !reading.calls.is_empty() {
            // Clients disagree on whether to run part of a batch.
            verdict.repairs.note(FaultKind::Truncation, "the calls of a cut turn were withheld");
        }
        return verdict;
    }

    let wanted = wanted_calls(request, &reading.calls, &mut verdict.repairs);
    let broken =
        wanted.iter().find_map(|&reading| Some(Problem::BrokenCall(reading.clone(), reading.defect?)));
    let sound: Vec<_> = wanted.into_iter().filter(|reading| reading.defect.is_none()).collect();
    let calls: Vec<_> = sound.iter().map(|reading| &reading.call).collect();
    let fits =
        if calls.is_empty() { Vec::new() } else { schema::fit_all(&calls, &request.conversation.tools) };
    let mut off_schema = None;
    for (reading, fit) in sound.into_iter().zip(fits) {
        let mut call = reading.call.clone();
        match fit {
            Fit::Fits => {}
            Fit::Unknown => {
                verdict.repairs.note(FaultKind::RequestRejected, "a tool's schema could not be checked")
            }
            Fit::Decoded(arguments) if !sent.arguments => {
                call.arguments = arguments;
                verdict.repairs.note(FaultKind::BadArguments, "an argument was encoded twice");
            }
            Fit::Decoded(_) | Fit::Breaks => {
                _ = off_schema.get_or_insert_with(|| Problem::OffSchema(reading.clone()))
            }
        }
        verdict.calls.push(call);
    }

    verdict.problem = broken.or(off_schema).or_else(|| {
        if verdict.calls.is_empty() && (sent.other_answer || request.requires_call()) {
            Some(Problem::MissingCall { other_calls_at: reading.calls.first().map(|call| call.restart_at) })
        } else if reading.calls.is_empty() && reading.content.is_empty() && !attempt.extras.is_answer() {
            Some(Problem::Blank {
                has_reasoning: !reading.reasoning.is_empty(),
                in_reasoning: reading.in_reasoning,
            })
        } else {
            None
        }
    });
    verdict
}

/// The calls that `tool_choice` and `parallel_tool_calls` let through.
fn wanted_calls<'a>(
    request: &Request,
    calls: &'a [CallReading],
    repairs: &mut Faults,
) -> Vec<&'a CallReading> {
    let mut wanted: Vec<_> =
        calls.iter().filter(|reading| request.allows_call_to(&reading.call.name)).collect();
    if wanted.len() < calls.len() {
        repairs.note(FaultKind::ToolChoice, "calls that the caller did not allow were withheld");
    }
    if request.single_call && wanted.len() > 1 {
        wanted.truncate(1);
        repairs.note(FaultKind::ToolChoice, "calls after the first were withheld");
    }
    wanted
}
