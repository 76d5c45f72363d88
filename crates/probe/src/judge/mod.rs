//! Judges one reply: a fault of the server, a choice of the model, or neither.

mod calls;
mod expectation;
pub(crate) mod markup;
mod symptom;
mod wire;

use truetoken_turn::ErrorKind;

pub(crate) use self::{calls::all_fit, symptom::Symptom};
use crate::{
    checks::Expect,
    profile::Profile,
    session::{Reply, is_forced},
    text::{excerpt, quoted},
};

/// A symptom, and the piece of the reply that shows it.
#[derive(Clone, Debug)]
pub(crate) struct Flaw {
    pub(crate) symptom: Symptom,
    pub(crate) evidence: String,
}

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Passed,
    /// The turn is sound, but not what was asked for: what the model did, and the evidence.
    Otherwise(&'static str, String),
    /// Nothing can be said, for this reason.
    Inapplicable(String),
    Faulty(Vec<Flaw>),
}

impl Symptom {
    pub(crate) fn shown_by(self, evidence: impl Into<String>) -> Flaw {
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
    let mut flaws: Vec<_> = framing.into_iter().chain(wire::finish(reply)).collect();
    match judge_turn(reply, expect, profile) {
        Outcome::Faulty(more) => flaws.extend(more),
        Outcome::Otherwise(..) if matches!(expect, Expect::Shape | Expect::Usage) => {}
        outcome if flaws.is_empty() => return outcome,
        _ => {}
    }
    if flaws.is_empty() { Outcome::Passed } else { Outcome::Faulty(flaws) }
}

/// The outcome of an exchange that ended in an error.
pub(crate) fn judge_failure(reply: &Reply, expect: &Expect) -> Option<Outcome> {
    let error = reply.exchange.error.as_ref()?;
    let words = excerpt(&error.message, 300).replacen("the upstream", "the server", 1);
    // A server may decline a feature, so long as it says which.
    let says = |phrase| error.message.to_lowercase().replace(['_', '-'], " ").contains(phrase);
    let switches_thinking = matches!(expect, Expect::Reasoning | Expect::NoReasoning | Expect::Cut);
    let declines = (is_forced(&reply.body) && says("tool choice"))
        || (switches_thinking && ["thinking", "reasoning", "template kwargs"].into_iter().any(says));
    let is_report =
        error.status.is_some_and(|status| status >= 400) || words.starts_with("the server failed");
    let symptom = match error.kind {
        ErrorKind::ContextOverflow => return Some(Outcome::Inapplicable("the context is too short".into())),
        _ if markup::needs_call_parser(reply) => Symptom::ToolsRefused,
        ErrorKind::Refused if declines => return Some(Outcome::Inapplicable(words)),
        ErrorKind::Refused => Symptom::Refused,
        ErrorKind::Stalled => Symptom::Stalled,
        _ if is_report => Symptom::ServerError,
        _ => Symptom::BrokenReply,
    };
    Some(symptom.shown_by(words).into())
}

/// Each step looks only at turns that the earlier ones let through, so that one fault gives one symptom.
fn judge_turn(reply: &Reply, expect: &Expect, profile: &Profile) -> Outcome {
    if let Some(tail) = runaway(reply, profile) {
        // The check itself provokes this, where a grammar bars the end of the turn or the prompt has a stray marker.
        return match is_forced(&reply.body) || matches!(expect, Expect::Quotation(_)) {
            true => Outcome::Otherwise("it ran on", quoted(tail)),
            false => Symptom::Runaway.shown_by(quoted(tail)).into(),
        };
    }
    if reply.finish() == "length" {
        return match expect {
            Expect::Cut => Outcome::Passed,
            _ => Outcome::Otherwise("it ran out of tokens", summary(reply)),
        };
    }
    if reply.finish() == "content_filter" {
        return Outcome::Inapplicable("the provider's filter cut the turn".into());
    }
    if is_cut(reply, expect) {
        let used = reply.completion_tokens().unwrap_or_default();
        return Symptom::MislabelledCut
            .shown_by(format!("all {used} tokens used; {}", summary(reply)))
            .into();
    }
    let mut flaws = markup::leaks(reply, expect, profile.family);
    flaws.extend(calls::flaws(reply));
    if !flaws.is_empty() {
        return Outcome::Faulty(flaws);
    }
    if reply.calls().is_empty() && reply.content.trim().is_empty() {
        return match profile.is_bare() || reply.body["tool_choice"] == "none" {
            true => Outcome::Otherwise("it gave no answer", summary(reply)),
            false => Symptom::Empty.shown_by(summary(reply)).into(),
        };
    }
    calls::ignored_choice(reply).map_or_else(|| expectation::compare(reply, expect), Outcome::from)
}

/// The end of an output that repeats itself.
fn runaway<'a>(reply: &'a Reply, profile: &Profile) -> Option<&'a str> {
    // A turn that ended by itself needs far more to count, and tiny models repeat whole phrases by nature.
    let span = if reply.finish() == "length" { 200 } else { 2048 };
    let longest_period = if profile.is_bare() { 1 } else { 32 };
    let arguments = reply.calls().iter().map(|call| &call.arguments);
    let text = [&reply.reasoning, &reply.content].into_iter().chain(arguments).find(|text| {
        let Some(tail) = text.len().checked_sub(span).map(|start| &text.as_bytes()[start..]) else {
            return false;
        };
        (1..=longest_period).any(|period| tail[period..] == tail[..span - period])
    })?;
    Some(&text[text.ceil_char_boundary(text.len() - 64)..])
}

/// Whether the turn used exactly its limit and looks unfinished. One may end on its last token by chance.
fn is_cut(reply: &Reply, expect: &Expect) -> bool {
    let limit = reply.body["max_completion_tokens"].as_u64().or(reply.body["max_tokens"].as_u64());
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
    if reply.calls().is_empty() && reply.content.trim().is_empty() && !reply.reasoning.is_empty() {
        parts.push(format!("reasoning {}", quoted(&reply.reasoning)));
    }
    parts.extend(reply.calls().iter().take(2).map(calls::quote));
    match reply.content.trim() {
        "" if !reply.calls().is_empty() => {}
        "" => parts.push("no content".into()),
        _ => parts.push(format!("content {}", quoted(&reply.content))),
    }
    parts.push(format!("finish_reason {}", quoted(reply.finish())));
    parts.join(", ")
}
