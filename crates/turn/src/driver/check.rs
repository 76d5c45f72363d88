//! Judges a finished attempt against what the caller asked for.

use serde_json::Value;
use truetoken_codec::{CallReading, Fault, FaultKind, Faults, Reading, ToolCall};

use super::{
    Attempt, Ending, Loop, Prepared,
    schema::{self, Fit, schema_violation},
};

/// What keeps an attempt from being delivered as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Problem {
    /// It has neither content nor a call.
    Blank {
        has_reasoning: bool,
        in_reasoning: bool,
    },
    /// A call is open, malformed, or can be read in two ways.
    BrokenCall(CallReading, Fault),
    /// A call is well-formed, but breaks its schema.
    OffSchema(CallReading),
    /// A call is due, and there is none. Calls to other tools begin at this id.
    MissingCall {
        other_calls_at: Option<usize>,
    },
    /// It has only calls, and the caller allowed none.
    OnlyCalls,
    /// Its answer is not in the caller's format.
    OffFormat,
    /// It does not begin with the words that an earlier attempt has already sent.
    Diverged,
    ReasoningLoop(Loop),
    Runaway,
}

impl Problem {
    pub(super) fn is_repetition(&self) -> bool {
        matches!(self, Self::ReasoningLoop(_) | Self::Runaway)
    }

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
            Self::OnlyCalls => (FaultKind::ToolChoice, "the turn was only a call, and none was allowed"),
            Self::OffFormat => (FaultKind::BadFormat, "the answer was not JSON in the requested format"),
            Self::Diverged => (FaultKind::DeltaBoundary, "a retry did not go on from the words already sent"),
            Self::ReasoningLoop(_) => (FaultKind::Loop, "the reasoning repeated itself without end"),
            Self::Runaway => (FaultKind::Loop, "the output repeated itself without end"),
        };
        Fault { kind, detail }
    }
}

#[derive(Debug, Default)]
pub(super) struct Verdict {
    /// The calls that could be delivered.
    pub(super) calls: Vec<ToolCall>,
    pub(super) problem: Option<Problem>,
    /// Calls withheld, and arguments mended.
    pub(super) repairs: Faults,
    /// What is delivered as it is, since the client can tell the model.
    pub(super) defects: Faults,
}

/// How an attempt stands to what the caller has already been sent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sent {
    /// Whether it was sent words that this attempt did not write.
    pub(super) other_words: bool,
    /// Whether it was sent arguments, which can then no longer be mended.
    pub(super) arguments: bool,
}

/// It blocks while it checks calls or a format.
pub(super) fn check(turn: &Prepared, attempt: &Attempt, sent: Sent) -> Verdict {
    let reading = &attempt.reading;
    let mut verdict = Verdict::default();
    if attempt.ending != Ending::Stop {
        verdict.problem = match attempt.ending {
            Ending::ReasoningLoop(found) => Some(Problem::ReasoningLoop(found)),
            Ending::Runaway => Some(Problem::Runaway),
            _ => None,
        };
        if !reading.calls.is_empty() {
            // Clients disagree on whether to run part of a batch.
            verdict.repairs.note(FaultKind::Truncation, "the calls of a cut turn were withheld");
        }
        return verdict;
    }
    if sent.other_words {
        verdict.problem = Some(Problem::Diverged);
        return verdict;
    }

    let wanted = wanted_calls(turn, &reading.calls, &mut verdict.repairs);
    check_calls(turn, &wanted, sent, &mut verdict);
    if wanted.is_empty() {
        verdict.problem = check_answer(turn, reading, attempt.extras.is_answer());
    }
    verdict
}

/// The calls that `tool_choice` and `parallel_tool_calls` let through.
fn wanted_calls<'a>(turn: &Prepared, calls: &'a [CallReading], repairs: &mut Faults) -> Vec<&'a CallReading> {
    let request = &turn.request;
    let mut wanted: Vec<_> =
        calls.iter().filter(|reading| request.tool_choice.allows(&reading.call.name)).collect();
    if wanted.len() < calls.len() {
        repairs.note(FaultKind::ToolChoice, "calls that the caller did not allow were withheld");
    }
    if request.single_call && wanted.len() > 1 {
        wanted.truncate(1);
        repairs.note(FaultKind::ToolChoice, "calls after the first were withheld");
    }
    wanted
}

/// Puts the sound calls in the verdict, with the first problem among them all. A broken call outranks a misfit.
fn check_calls(turn: &Prepared, readings: &[&CallReading], sent: Sent, verdict: &mut Verdict) {
    let mut sound = Vec::new();
    for &reading in readings {
        match reading.defect {
            Some(defect) => {
                _ = verdict.problem.get_or_insert_with(|| Problem::BrokenCall(reading.clone(), defect))
            }
            None => sound.push(reading),
        }
    }
    if sound.is_empty() {
        return;
    }
    let calls: Vec<_> = sound.iter().map(|reading| &reading.call).collect();
    let fits = schema::fit_all(&calls, &turn.tools);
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
                verdict.problem.get_or_insert_with(|| Problem::OffSchema(reading.clone()));
            }
        }
        if turn.tool(&call.name).is_none() {
            verdict.defects.note(FaultKind::ToolChoice, "a call named a tool that was not declared");
        }
        verdict.calls.push(call);
    }
}

/// Judges a turn with no call to deliver. `answers_otherwise` says that it has a refusal or the like.
fn check_answer(turn: &Prepared, reading: &Reading, answers_otherwise: bool) -> Option<Problem> {
    if turn.requires_call() {
        return Some(Problem::MissingCall {
            other_calls_at: reading.calls.first().map(|call| call.restart_at),
        });
    }
    if answers_otherwise {
        return None;
    }
    if reading.content.is_empty() && !reading.calls.is_empty() {
        return Some(Problem::OnlyCalls);
    }
    if reading.content.is_empty() {
        return Some(Problem::Blank {
            has_reasoning: !reading.reasoning.is_empty(),
            in_reasoning: reading.in_reasoning,
        });
    }
    let schema = turn.request.format.schema()?;
    let fits = serde_json::from_str::<Value>(&reading.content)
        .is_ok_and(|answer| schema_violation(&schema, &answer).is_none());
    (!fits).then_some(Problem::OffFormat)
}
