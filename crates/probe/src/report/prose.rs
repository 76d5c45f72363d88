//! The sentences that the terminal and the page share.

use serde_json::Value;

use super::{
    Change, CheckReport, CheckResult, Coverage, Direction, Finding, Origin, Report, SettingChange,
    TargetReport,
};
use crate::{
    checks::PREFIX_CACHE,
    stats::{Modes, Rate, Support},
    text::counted,
};

/// A drafter that gains fewer tokens a step than this barely pays for its own work.
const POOR_ACCEPTANCE: f64 = 1.5;
const MAX_NAMED_CHECKS: usize = 4;

/// A target's short name.
pub(super) fn letter(index: usize) -> String {
    match ('A'..='Z').nth(index) {
        Some(letter) => letter.into(),
        None => format!("#{}", index + 1),
    }
}

/// The report's first line.
pub(super) struct Verdict {
    /// `PASS`, `FAIL` or `INCOMPLETE`.
    pub(super) word: &'static str,
    pub(super) why: String,
}

impl Report {
    pub(super) fn verdict(&self) -> Verdict {
        let requests = counted(self.targets.iter().map(|target| target.requests).sum(), "request");
        if self.passed {
            return Verdict { word: "PASS", why: format!("No fault in {requests}") };
        }
        if self.findings.is_empty() {
            let why = format!("No fault in {requests}, but the run was interrupted");
            return Verdict { word: "INCOMPLETE", why };
        }
        let faults = counted(self.findings.len(), "fault");
        let kinds: Vec<_> = (0..self.targets.len()).map(|target| self.kinds_found_on(target)).collect();
        Verdict { word: "FAIL", why: format!("{faults} in {requests}: {}", kinds.join("; ")) }
    }

    fn kinds_found_on(&self, target: usize) -> String {
        let mut kinds: Vec<_> =
            self.findings_of(target).iter().map(|finding| finding.kind.as_str()).collect();
        if kinds.is_empty() {
            kinds.push("none");
        }
        kinds.join(", ") + &self.on(target)
    }

    pub(super) fn title_of(&self, finding: &Finding) -> String {
        let only = if finding.streaming_only { ", only when streamed" } else { "" };
        format!("{}{}{only}", finding.kind, self.on(finding.target))
    }

    /// Each change since the baseline: its word, and the rest of its line.
    pub(super) fn changes(&self) -> Option<Vec<(&'static str, String)>> {
        let baseline = self.baseline.as_ref()?;
        let settings =
            baseline.changed_settings.iter().map(|change| ("setting", self.describe_setting(change)));
        let results = baseline.changes.iter().map(|change| (change.change.word(), self.describe(change)));
        Some(settings.chain(results).collect())
    }

    /// The heading over [`Report::changes`].
    pub(super) fn changes_heading(&self) -> Option<String> {
        let heading =
            if self.changes()?.is_empty() { "No change since the baseline" } else { "Since the baseline" };
        Some(match self.baseline.as_ref()?.origin.describe() {
            Some(origin) => format!("{heading} ({origin})"),
            None => heading.into(),
        })
    }

    fn describe_setting(&self, change: &SettingChange) -> String {
        let SettingChange { target, name, before, after } = change;
        format!("{name}{}: {}, now {}", self.on(*target), plain(before), plain(after))
    }

    fn describe(&self, change: &Change) -> String {
        let rates: Vec<_> = change.before.iter().chain(&change.after).map(Rate::to_string).collect();
        let what = match change.change {
            Direction::Fixed | Direction::New | Direction::Remains => "failed",
            Direction::Unseen => "failed, too few trials to call it fixed",
            Direction::Better | Direction::Worse => "passed",
        };
        format!("{}{}: {} {what}", change.subject, self.on(change.target), rates.join(", now "))
    }

    fn on(&self, target: usize) -> String {
        if self.targets.len() > 1 { format!(" on {}", letter(target)) } else { String::new() }
    }
}

impl Origin {
    pub(super) fn describe(&self) -> Option<String> {
        Some(format!("{}, truetoken {}", self.date.as_ref()?, self.truetoken_version.as_ref()?))
    }
}

/// A setting's value, without JSON's quotes.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "unset".into(),
        value => value.to_string(),
    }
}

impl Direction {
    fn word(self) -> &'static str {
        match self {
            Self::Fixed => "fixed",
            Self::New => "new",
            Self::Remains => "remains",
            Self::Unseen => "unseen",
            Self::Better => "better",
            Self::Worse => "worse",
        }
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
    if rates.differ() >= Support::Supported {
        format!("{} streamed, {} not streamed", phrase(rates.streamed), phrase(rates.non_streamed))
    } else {
        format!("{}, streamed or not", phrase(rates.total()))
    }
}

fn phrase(rate: Rate) -> String {
    format!("{} of {} ({})", rate.count, rate.trials, rate.range())
}

impl TargetReport {
    pub(super) fn title(&self) -> String {
        let version = self.server_version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        format!("{} on {}{version} at {}", self.model, self.server, self.url)
    }

    /// What was measured beside the checks, each with its label.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let facts = [
            ("Interrupted", self.interrupted.clone()),
            ("Family", Some(self.family())),
            ("Settings", self.settings()),
            ("Speed", self.speed()),
            ("Speculation", self.speculation()),
            ("Calls", self.call_rate()),
            ("Schema", self.schema_accuracy()),
            ("F1", self.f1()),
            ("Cost", self.cost.map(|cost| format!("{cost:.4} credits"))),
        ];
        facts.into_iter().filter_map(|(label, fact)| Some((label, fact?))).collect()
    }

    fn family(&self) -> String {
        match &self.reasoning_field {
            Some(field) => format!("{}, with reasoning in `{field}`", self.family),
            None => self.family.clone(),
        }
    }

    /// Those that are set.
    fn settings(&self) -> Option<String> {
        let set = self.settings.iter().filter(|(_, value)| !value.is_null());
        let pairs: Vec<_> = set.map(|(name, value)| format!("{name}={}", plain(value))).collect();
        (!pairs.is_empty()).then(|| pairs.join(", "))
    }

    fn schema_accuracy(&self) -> Option<String> {
        let accuracy = self.tool_calls.as_ref()?.schema_accuracy;
        Some(format!("accuracy {:.1}%: {}", 100.0 * accuracy.total().share()?, rates(accuracy)))
    }

    fn speed(&self) -> Option<String> {
        let first = self.speed.first_token_seconds?;
        let rate =
            self.speed.tokens_per_second.map(|rate| format!(", then {rate:.1} tokens/s")).unwrap_or_default();
        Some(format!("first token in {first:.2} s{rate} (medians, {} at once)", self.speed.concurrency))
    }

    fn speculation(&self) -> Option<String> {
        let speculation = self.speculation.as_ref()?;
        let mut text = speculation.algorithm.as_deref().unwrap_or("on").to_owned();
        if let Some(length) = speculation.acceptance_length {
            text += &format!(", acceptance length {length:.2}");
        }
        if let Some(rate) = speculation.acceptance_rate {
            text += &format!(", {:.0}% of drafted tokens accepted", 100.0 * rate);
        }
        if speculation.acceptance_length.is_some_and(|length| length < POOR_ACCEPTANCE) {
            text += "; so few gain little speed, but change no output";
        }
        Some(text)
    }

    fn call_rate(&self) -> Option<String> {
        self.tool_calls.as_ref()?;
        let called = Modes::each(|mode| self.checks.iter().map(|check| check.counts[mode].called()).sum());
        Some(format!("finished with `tool_calls`: {}", rates(called)))
    }

    fn f1(&self) -> Option<String> {
        let scores = self.tool_calls.as_ref()?;
        if scores.is_reference {
            return Some("this is the reference".into());
        }
        let percents = Modes::each(|mode| scores.f1[mode].map(|f1| format!("{:.1}%", 100.0 * f1)));
        match (percents.streamed, percents.non_streamed) {
            (Some(streamed), Some(whole)) => Some(format!("{streamed} streamed, {whole} not streamed")),
            (streamed, whole) => whole.or(streamed),
        }
    }
}

impl CheckReport {
    pub(super) fn remark(&self) -> String {
        let differ = if self.modes_differ { " (the modes differ)" } else { "" };
        match self.result {
            CheckResult::Pass => String::new(),
            CheckResult::Fault => format!("{}{differ}", self.note),
            CheckResult::Otherwise if self.name == PREFIX_CACHE => format!("{}{differ}", self.note),
            CheckResult::Otherwise => format!("the model chose otherwise: {}{differ}", self.note),
            CheckResult::NotApplicable => format!("does not apply: {}", self.note),
        }
    }
}
