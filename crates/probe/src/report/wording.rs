//! The sentences that the terminal and the page share.

use super::{Change, CheckReport, CheckResult, Coverage, Direction, Finding, Report, TargetReport};
use crate::{
    stats::{Mode, Modes, Rate, Support},
    text::counted,
};

/// A drafter that gains fewer tokens a step than this barely pays for its own work.
const POOR_ACCEPTANCE: f64 = 1.5;
const MAX_NAMED_CHECKS: usize = 4;

/// A target's short name.
pub(super) fn letter(place: usize) -> String {
    u8::try_from(place)
        .ok()
        .filter(|&place| place < 26)
        .map_or_else(|| format!("#{}", place + 1), |place| char::from(b'A' + place).into())
}

impl Report {
    /// `PASS`, `FAIL` or `INCOMPLETE`, and why.
    pub(super) fn verdict(&self) -> (&'static str, String) {
        let requests = counted(self.targets.iter().map(|target| target.requests).sum(), "request");
        let of_target = |place: usize| {
            let found = self.findings.iter().filter(|finding| finding.target == place);
            let kinds = found.map(|finding| finding.kind.as_str()).collect::<Vec<_>>().join(", ");
            match (self.targets.len(), kinds.is_empty()) {
                (1, _) => kinds,
                (_, true) => format!("none on {}", letter(place)),
                (_, false) => format!("{kinds} on {}", letter(place)),
            }
        };
        if self.passed {
            ("PASS", format!("No fault in {requests}"))
        } else if self.findings.is_empty() {
            ("INCOMPLETE", format!("No fault in {requests}, but the run was interrupted"))
        } else {
            let kinds = (0..self.targets.len()).map(of_target).collect::<Vec<_>>().join("; ");
            ("FAIL", format!("{} in {requests}: {kinds}", counted(self.findings.len(), "fault")))
        }
    }

    pub(super) fn title_of(&self, finding: &Finding) -> String {
        let only = if finding.streaming_only { ", only when streamed" } else { "" };
        format!("{}{}{only}", finding.kind, self.on(finding.target))
    }

    /// Each change since the baseline: its word, and the rest of its line.
    pub(super) fn changes(&self) -> Option<Vec<(&'static str, String)>> {
        let line = |Change { target, change, subject, before, after }: &Change| {
            let (word, what) = match change {
                Direction::Fixed => ("fixed", "failed"),
                Direction::New => ("new", "failed"),
                Direction::Remains => ("remains", "failed"),
                Direction::Unseen => ("unseen", "failed, too few trials to call it fixed"),
                Direction::Better => ("better", "passed"),
                Direction::Worse => ("worse", "passed"),
            };
            let rates =
                [before, after].into_iter().flatten().map(Rate::to_string).collect::<Vec<_>>().join(", now ");
            (word, format!("{subject}{}: {rates} {what}", self.on(*target)))
        };
        Some(self.baseline.as_ref()?.changes.iter().map(line).collect())
    }

    fn on(&self, target: usize) -> String {
        if self.targets.len() > 1 { format!(" on {}", letter(target)) } else { String::new() }
    }
}

impl Finding {
    /// Its prose, each part with its label.
    pub(super) fn parts(&self) -> [(&'static str, String); 6] {
        let covers = match self.serve.covers {
            Coverage::Yes => "Covers it.",
            Coverage::Partly => "Covers it in part.",
            Coverage::No => "Does not cover it.",
        };
        let mut checks = self.checks.iter().take(MAX_NAMED_CHECKS).cloned().collect::<Vec<_>>().join(", ");
        if self.checks.len() > MAX_NAMED_CHECKS {
            checks += &format!(" and {} more", self.checks.len() - MAX_NAMED_CHECKS);
        }
        [
            ("Symptom", self.symptom.clone()),
            ("Rate", format!("{}, in {checks}", rates(self.faults))),
            ("Evidence", self.evidence.clone()),
            ("Cause", self.cause.clone()),
            ("Fix", self.fix.clone()),
            ("Gateway", format!("{covers} {}", self.serve.how)),
        ]
    }
}

/// One rate, unless the counts show that the modes differ.
fn rates(rates: Modes<Rate>) -> String {
    let phrase = |rate: Rate| format!("{} of {} ({})", rate.count, rate.trials, rate.range());
    if rates.differ() >= Support::Supported {
        format!("{} streamed, {} not streamed", phrase(rates.streamed), phrase(rates.non_streamed))
    } else {
        format!("{}, streamed or not", phrase(rates.total()))
    }
}

impl TargetReport {
    pub(super) fn title(&self) -> String {
        format!("{} on {} at {}", self.model, self.server, self.url)
    }

    /// What was measured beside the checks, each with its label.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let field = self.reasoning_field.as_ref().map(|field| format!(", with reasoning in `{field}`"));
        let facts = [
            ("Interrupted", self.interrupted.clone()),
            ("Family", Some(format!("{}{}", self.family, field.unwrap_or_default()))),
            ("Speed", self.speed()),
            ("Speculation", self.speculation()),
            ("Calls", self.call_rate()),
            (
                "Schema",
                self.tool_calls.as_ref().and_then(|scores| {
                    let share = scores.schema_accuracy.total().share()?;
                    Some(format!("accuracy {:.1}%: {}", 100.0 * share, rates(scores.schema_accuracy)))
                }),
            ),
            ("F1", self.f1()),
            ("Cost", self.cost.map(|cost| format!("{cost:.4} credits"))),
        ];
        facts.into_iter().filter_map(|(label, fact)| Some((label, fact?))).collect()
    }

    fn speed(&self) -> Option<String> {
        let first = self.speed.first_token_seconds?;
        let rate =
            self.speed.tokens_per_second.map(|rate| format!(", then {rate:.1} tokens/s")).unwrap_or_default();
        Some(format!("first token in {first:.2} s{rate} (medians, {} at once)", self.speed.concurrency))
    }

    fn speculation(&self) -> Option<String> {
        let speculation = self.speculation.as_ref()?;
        let parts = [
            Some(speculation.algorithm.clone().unwrap_or_else(|| "on".into())),
            speculation.acceptance_length.map(|length| format!("acceptance length {length:.2}")),
            speculation
                .acceptance_rate
                .map(|rate| format!("{:.0}% of drafted tokens accepted", 100.0 * rate)),
        ];
        let is_poor = speculation.acceptance_length.is_some_and(|length| length < POOR_ACCEPTANCE);
        let remark = if is_poor { "; so few gain little speed, but change no output" } else { "" };
        Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", ") + remark)
    }

    fn call_rate(&self) -> Option<String> {
        self.tool_calls.as_ref()?;
        let called = Modes::each(|mode| self.checks.iter().map(|check| check.tallies[mode].called()).sum());
        Some(format!("finished with `tool_calls`: {}", rates(called)))
    }

    fn f1(&self) -> Option<String> {
        let scores = self.tool_calls.as_ref()?;
        let score = |mode| Some(format!("{:.1}%", 100.0 * scores.f1[mode]?));
        match Mode::BOTH.map(score) {
            _ if scores.is_reference => Some("this is the reference".into()),
            [Some(whole), Some(streamed)] => Some(format!("{streamed} streamed, {whole} not streamed")),
            [whole, streamed] => whole.or(streamed),
        }
    }
}

impl CheckReport {
    pub(super) fn remark(&self) -> String {
        let differ = if self.modes_differ { " (the modes differ)" } else { "" };
        match self.result {
            CheckResult::Pass => String::new(),
            CheckResult::Fault => format!("{}{differ}", self.note),
            CheckResult::Otherwise => format!("the model chose otherwise: {}{differ}", self.note),
            CheckResult::NotApplicable => format!("does not apply: {}", self.note),
        }
    }
}
