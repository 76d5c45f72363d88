//! Judges one reply: a fault of the server, a choice of the model, or neither.

mod calls;
mod expectation;
pub(crate) mod markup;
mod symptom;
mod wire;

use truetoken_turn::{ErrorKind, Refusal};

pub(crate) use self::{
    calls::{all_fit, repeated_id},
    symptom::Symptom,
};
use crate::{
    checks::Expect,
    profile::Profile,
    session::{Reply, is_forced},
    text::{excerpt, quoted},
};

/// How many bytes at the end of an output must repeat for it to be a runaway. A turn that ended by itself needs
/// far more than one that the token limit cut.
const RUNAWAY_BYTES_IF_CUT: usize = 200;
const RUNAWAY_BYTES: usize = 2048;
const MAX_RUNAWAY_PERIOD: usize = 32;
const RUNAWAY_BYTES_QUOTED: usize = 64;

/// A symptom, and the piece of the reply that shows it.
#[derive(Clone, Debug)]
pub(crate) struct Flaw {
    pub(crate) symptom: Symptom,
    pub(crate) evidence: String,
}

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Passed,
    /// The turn is sound, but not what was asked for.
    Otherwise {
        /// What the model did.
        instead: &'static str,
        evidence: String,
        /// What this is a sign of, if it happens in most trials.
        suspect: Option<Symptom>,
    },
    /// Nothing can be said, for this reason.
    Inapplicable(String),
    Faulty(Vec<Flaw>),
}

impl Outcome {
    pub(crate) fn otherwise(instead: &'static str, reply: &Reply) -> Self {
        Self::Otherwise { instead, evidence: summary(reply), suspect: None }
    }

    pub(crate) fn suspect(symptom: Symptom, instead: &'static str, evidence: String) -> Self {
        Self::Otherwise { instead, evidence, suspect: Some(symptom) }
    }
}

impl Symptom {
    pub(crate) fn with_evidence(self, evidence: impl Into<String>) -> Flaw {
        Flaw { symptom: self, evidence: evidence.into() }
    }
}

impl From<Flaw> for Outcome {
    fn from(flaw: Flaw) -> Self {
        Self::Faulty(vec![flaw])
    }
}

pub(crate) fn judge(reply: &Reply, expect: &Expect, profile: &Profile) -> Outcome {
    if let Some(outcome) = judge_failure(reply, expect) {
        return outcome;
    }
    let framing = match expect {
        Expect::Shape => wire::shape(reply),
        Expect::Usage => wire::usage(reply),
        _ => None,
    };
    let mut flaws = Vec::from_iter(framing);
    match &reply.frames.defect {
        Some(defect) => return reply.api().framing_symptom().with_evidence(defect).into(),
        None => flaws.extend(wire::finish(reply)),
    }

    let outcome = judge_turn(reply, expect, profile);
    let checks_only_framing = matches!(expect, Expect::Shape | Expect::Usage);
    match outcome {
        Outcome::Faulty(more) => {
            flaws.extend(more);
            Outcome::Faulty(flaws)
        }
        _ if !flaws.is_empty() => Outcome::Faulty(flaws),
        Outcome::Otherwise { .. } if checks_only_framing => Outcome::Passed,
        _ => outcome,
    }
}

/// The outcome of an exchange that ended in an error.
pub(crate) fn judge_failure(reply: &Reply, expect: &Expect) -> Option<Outcome> {
    let error = reply.exchange.error.as_ref()?;
    let words = excerpt(&error.message, 300);
    let symptom = match error.kind {
        ErrorKind::ContextOverflow => return Some(Outcome::Inapplicable("the context is too short".into())),
        _ if reply.was_too_slow() => {
            let reason = "the server did not read the prompt in time; raise --stall-timeout";
            return Some(Outcome::Inapplicable(reason.into()));
        }
        _ if markup::needs_call_parser(reply) => Symptom::ToolsRefused,
        ErrorKind::Refused if declines_feature(reply, expect) => {
            return Some(Outcome::Inapplicable(words));
        }
        ErrorKind::Refused => Symptom::Refused,
        ErrorKind::Stalled => Symptom::Stalled,
        _ if error.is_servers_report() => Symptom::ServerError,
        _ => Symptom::BrokenReply,
    };
    Some(symptom.with_evidence(words).into())
}

/// Whether a refusal names the optional feature that the check uses. A server may decline one, if it says which.
fn declines_feature(reply: &Reply, expect: &Expect) -> bool {
    match reply.refusal() {
        Some(Refusal::ToolChoice) => is_forced(reply.body()),
        Some(Refusal::Format) => *expect == Expect::Format,
        Some(
            Refusal::ThinkingSwitch
            | Refusal::ThinkingBudget
            | Refusal::ReasoningEffort
            | Refusal::ReasoningField(_),
        ) => matches!(expect, Expect::Reasoning | Expect::NoReasoning | Expect::Cut | Expect::Format),
        _ => false,
    }
}

/// Each step looks only at turns that the earlier ones let through, so that one fault gives one symptom.
fn judge_turn(reply: &Reply, expect: &Expect, profile: &Profile) -> Outcome {
    if let Some(tail) = runaway(reply, profile) {
        // The check itself provokes this, where a grammar bars the end of the turn or the prompt has a stray marker.
        if is_forced(reply.body()) || matches!(expect, Expect::Quotation { .. } | Expect::Format) {
            return Outcome::Otherwise { instead: "it ran on", evidence: quoted(tail), suspect: None };
        }
        return Symptom::Runaway.with_evidence(quoted(tail)).into();
    }
    if reply.finish() == "length" {
        return match expect {
            Expect::Cut => Outcome::Passed,
            _ => Outcome::otherwise("it ran out of tokens", reply),
        };
    }
    if reply.finish() == "content_filter" {
        return Outcome::Inapplicable("the provider's filter cut the turn".into());
    }
    if is_cut(reply, expect) {
        let used = reply.completion_tokens().unwrap_or_default();
        return Symptom::MislabelledCut
            .with_evidence(format!("all {used} tokens used; {}", summary(reply)))
            .into();
    }
    let mut flaws = markup::leaks(reply, expect, profile.family);
    flaws.extend(calls::flaws(reply));
    if !flaws.is_empty() {
        return Outcome::Faulty(flaws);
    }
    if reply.is_empty() {
        if profile.has_no_markup() || reply.body()["tool_choice"] == "none" {
            return Outcome::otherwise("it gave no answer", reply);
        }
        return Symptom::Empty.with_evidence(summary(reply)).into();
    }
    if let Some(flaw) = calls::ignored_choice(reply) {
        return flaw.into();
    }
    expectation::compare(reply, expect)
}

/// The end of an output that repeats itself.
fn runaway<'a>(reply: &'a Reply, profile: &Profile) -> Option<&'a str> {
    let span = if reply.finish() == "length" { RUNAWAY_BYTES_IF_CUT } else { RUNAWAY_BYTES };
    // Tiny models repeat whole phrases by nature.
    let max_period = if profile.has_no_markup() { 1 } else { MAX_RUNAWAY_PERIOD };
    let arguments = reply.calls().iter().map(|call| &call.arguments);
    let mut texts = [&reply.reasoning, &reply.content].into_iter().chain(arguments);
    let text = texts.find(|text| ends_periodically(text, span, max_period))?;
    Some(&text[text.ceil_char_boundary(text.len() - RUNAWAY_BYTES_QUOTED)..])
}

/// Whether the last `span` bytes of `text` repeat a piece of at most `max_period` bytes.
fn ends_periodically(text: &str, span: usize, max_period: usize) -> bool {
    let Some(start) = text.len().checked_sub(span) else { return false };
    let tail = &text.as_bytes()[start..];
    (1..=max_period).any(|period| tail[period..] == tail[..span - period])
}

/// Whether the turn used exactly its limit and looks unfinished. One may end on its last token by chance.
fn is_cut(reply: &Reply, expect: &Expect) -> bool {
    let limit = reply.token_limit();
    let is_at_limit = limit.is_some() && reply.completion_tokens().map(|used| used as u64) == limit;
    let looks_finished = match reply.calls() {
        [] => reply.content.trim_end().ends_with(['.', '!', '?']),
        _ => *expect != Expect::Cut && all_fit(reply),
    };
    is_at_limit && !looks_finished
}

/// A turn in one line.
pub(crate) fn summary(reply: &Reply) -> String {
    let mut parts = Vec::new();
    if reply.is_empty() && !reply.reasoning.is_empty() {
        parts.push(format!("reasoning {}", quoted(&reply.reasoning)));
    }
    parts.extend(reply.calls().iter().take(2).map(calls::quote));
    if reply.is_empty() {
        parts.push("no content".into());
    } else if !reply.content.trim().is_empty() {
        parts.push(format!("content {}", quoted(&reply.content)));
    }
    parts.push(format!("finish_reason {}", quoted(reply.finish())));
    parts.join(", ")
}
