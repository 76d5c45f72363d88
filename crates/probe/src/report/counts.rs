//! Counts a target's trials for the report.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Map, Value};
use truetoken_turn::Settings;

use super::{CallScores, CheckReport, CheckResult, TargetReport, TrialCounts};
use crate::{
    Error, Target,
    checks::{RequestBuilder, Script},
    diagnosis::Analysis,
    judge::Outcome,
    session::Session,
    speed::Speculation,
    stats::{Modes, Rate, Support, rounded},
    text::excerpt,
};

const MAX_SETTING_BYTES: usize = 200;

impl TargetReport {
    pub(crate) fn of(
        analysis: &Analysis<'_>,
        session: &Session<'_>,
        builder: RequestBuilder<'_>,
        settings: &Settings,
        speculation: Option<Speculation>,
    ) -> Self {
        let RequestBuilder { target, profile, options } = builder;
        let stats = session.stats();
        Self {
            url: target.server.endpoint.to_string(),
            model: target.model.clone(),
            server: target.server_name().into(),
            server_version: settings.version.as_ref().map(|version| shown_text(version, target)),
            settings: shown_settings(settings, builder),
            family: profile.family.name().into(),
            reasoning_field: stats.reasoning_field.map(Into::into),
            requests: stats.requests,
            cost: stats.cost,
            interrupted: stats.interruption.clone().map(|error| Error::from(error).to_string()),
            speed: stats.timings.speed(options.concurrency.get()),
            speculation,
            tool_calls: options.requests.is_some().then(|| CallScores::of(analysis)),
            checks: (0..analysis.runs.len()).map(|run| CheckReport::of(analysis, run)).collect(),
        }
    }

    pub(super) fn checks_by_identity(&self) -> HashMap<(&str, &str), &CheckReport> {
        self.checks.iter().map(|check| (check.identity(), check)).collect()
    }
}

/// The server's own settings, after what its list of models and its replies show.
fn shown_settings(settings: &Settings, builder: RequestBuilder<'_>) -> Map<String, Value> {
    let mut shown = Map::new();
    shown.extend(builder.target.context().map(|context| ("context".into(), context.into())));
    // An engine's fingerprint only repeats its version.
    let fingerprint = builder.profile.fingerprint.as_deref().filter(|_| settings.version.is_none());
    shown.extend(fingerprint.map(|text| ("system_fingerprint".into(), text.into())));
    shown.extend(settings.values.clone());
    for value in shown.values_mut() {
        *value = shown_value(value, builder.target);
    }
    shown
}

fn shown_value(value: &Value, target: &Target) -> Value {
    match value {
        Value::String(text) => shown_text(text, target).into(),
        Value::Array(_) | Value::Object(_) => shown_text(&value.to_string(), target).into(),
        // llama.cpp prints 0.8 as 0.800000011920929.
        _ if value.is_f64() => value.as_f64().map(rounded).into(),
        _ => value.clone(),
    }
}

fn shown_text(text: &str, target: &Target) -> String {
    excerpt(&target.server.endpoint.without_key(text), MAX_SETTING_BYTES)
}

impl CallScores {
    fn of(analysis: &Analysis<'_>) -> Self {
        let mut schema_accuracy = Modes::<Rate>::default();
        for trial in analysis.runs.iter().flat_map(|run| &run.trials) {
            schema_accuracy[trial.mode] = schema_accuracy[trial.mode] + Rate::of(trial.calls_fit);
        }
        Self { schema_accuracy, f1: Modes::default(), is_reference: false }
    }
}

impl CheckReport {
    fn of(analysis: &Analysis<'_>, index: usize) -> Self {
        let run = &analysis.runs[index];
        let faults = analysis.faults(&[index], None);
        let passed = analysis.rates(&[index], |_, _, outcome| Some(matches!(outcome, Outcome::Passed)));
        let called = analysis.rates(&[index], |_, trial, _| Some(run.trials[trial].calls_fit.is_some()));
        let counts = Modes::each(|mode| TrialCounts {
            passed: passed[mode],
            faults: faults[mode].count,
            otherwise: passed[mode].trials - passed[mode].count - faults[mode].count,
            called: called[mode].count,
        });

        let (result, note) = result_and_note(analysis, index);
        let modes_differ = passed.differ() >= Support::Supported;
        Self {
            name: run.check.name.clone(),
            about: run.check.about.clone(),
            result,
            note,
            counts,
            modes_differ,
        }
    }

    /// What makes it the same check in another report. A request's number alone would match any file's.
    pub(super) fn identity(&self) -> (&str, &str) {
        let is_users_request = self.name.starts_with("request ");
        (&self.name, if is_users_request { &self.about } else { "" })
    }

    pub(super) fn passed(&self) -> Rate {
        self.counts.non_streamed.passed + self.counts.streamed.passed
    }
}

impl TrialCounts {
    pub(super) fn called(self) -> Rate {
        Rate { count: self.called.min(self.passed.trials), ..self.passed }
    }

    pub(super) fn result(self) -> CheckResult {
        if self.passed.trials == 0 {
            CheckResult::NotApplicable
        } else if self.faults > 0 {
            CheckResult::Fault
        } else if self.otherwise > 0 {
            CheckResult::Otherwise
        } else {
            CheckResult::Pass
        }
    }
}

fn result_and_note(analysis: &Analysis<'_>, index: usize) -> (CheckResult, String) {
    let run = &analysis.runs[index];
    if let Script::Skip(reason) = &run.check.script {
        return (CheckResult::NotApplicable, reason.to_string());
    }
    let kinds: BTreeSet<_> = analysis.occurrences[index].iter().map(|seen| seen.kind.name()).collect();
    if !kinds.is_empty() {
        return (CheckResult::Fault, Vec::from_iter(kinds).join(", "));
    }
    let mut reasons_not_to_apply = Vec::new();
    let mut choices = Vec::new();
    for trial in &run.trials {
        match &trial.outcome {
            Outcome::Inapplicable(reason) => reasons_not_to_apply.push(reason.as_str()),
            Outcome::Otherwise { instead, .. } => choices.push(*instead),
            Outcome::Passed | Outcome::Faulty(_) => {}
        }
    }
    if reasons_not_to_apply.len() == run.trials.len() {
        let reason = commonest(reasons_not_to_apply).unwrap_or("the run was interrupted");
        return (CheckResult::NotApplicable, reason.into());
    }
    match commonest(choices) {
        Some(choice) => (CheckResult::Otherwise, choice.into()),
        None => (CheckResult::Pass, String::new()),
    }
}

fn commonest(texts: Vec<&str>) -> Option<&str> {
    let mut counts = BTreeMap::<_, usize>::new();
    for text in texts {
        *counts.entry(text).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(text, _)| text)
}
