//! Counts a target's trials for the report.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{CallScores, CheckReport, CheckResult, Tally, TargetReport};
use crate::{
    Error,
    checks::{RequestBuilder, Script},
    diagnosis::Analysis,
    judge::Outcome,
    session::Session,
    speed::Speculation,
    stats::{Modes, Rate, Support},
};

impl TargetReport {
    pub(crate) fn of(
        analysis: &Analysis<'_>,
        session: &Session<'_>,
        RequestBuilder { target, profile, options }: RequestBuilder<'_>,
        speculation: Option<Speculation>,
    ) -> Self {
        let stats = session.stats();
        let trials = || analysis.runs.iter().flat_map(|run| &run.trials);
        let fitting =
            |mode| Rate::of(trials().filter(|trial| trial.mode == mode).filter_map(|trial| trial.calls_fit));
        let scores = |_| CallScores {
            schema_accuracy: Modes::each(fitting),
            f1: Modes::default(),
            is_reference: false,
        };
        Self {
            url: target.server.endpoint.to_string(),
            model: target.model.clone(),
            server: target.server_name().into(),
            family: profile.family.name().into(),
            reasoning_field: stats.reasoning_field.map(Into::into),
            requests: stats.requests,
            cost: stats.cost,
            interrupted: stats.interruption.clone().map(|error| Error::from(error).to_string()),
            speed: stats.timings.speed(options.concurrency.get()),
            speculation,
            tool_calls: options.requests.as_ref().map(scores),
            checks: (0..analysis.runs.len()).map(|run| CheckReport::of(analysis, run)).collect(),
        }
    }

    pub(super) fn checks_by_identity(&self) -> HashMap<(&str, &str), &CheckReport> {
        self.checks.iter().map(|check| (check.identity(), check)).collect()
    }
}

impl CheckReport {
    fn of(analysis: &Analysis<'_>, index: usize) -> Self {
        let run = &analysis.runs[index];
        let faults = analysis.faults(&[index], None);
        let passed = analysis.rates(&[index], |_, _, outcome| Some(matches!(outcome, Outcome::Passed)));
        let called = analysis.rates(&[index], |_, trial, _| Some(run.trials[trial].calls_fit.is_some()));
        let tallies = Modes::each(|mode| Tally {
            passed: passed[mode],
            faults: faults[mode].count,
            otherwise: passed[mode].trials - passed[mode].count - faults[mode].count,
            called: called[mode].count,
        });

        let commonest = |reason: fn(&Outcome) -> Option<&str>| {
            let mut counts = BTreeMap::<_, usize>::new();
            run.trials
                .iter()
                .filter_map(|trial| reason(&trial.outcome))
                .for_each(|text| *counts.entry(text).or_default() += 1);
            counts.into_iter().max_by_key(|&(_, count)| count).map(|(text, _)| text.to_owned())
        };
        let kinds: BTreeSet<_> = analysis.occurrences[index].iter().map(|seen| seen.kind.name()).collect();
        let (result, note) = if let Script::Skip(reason) = run.check.script {
            (CheckResult::NotApplicable, reason.into())
        } else if !kinds.is_empty() {
            (CheckResult::Fault, Vec::from_iter(kinds).join(", "))
        } else if passed.total().trials == 0 {
            let reason =
                commonest(|outcome| if let Outcome::Inapplicable(why) = outcome { Some(why) } else { None });
            (CheckResult::NotApplicable, reason.unwrap_or_else(|| "the run was interrupted".into()))
        } else {
            let choice = commonest(|outcome| {
                if let Outcome::Otherwise { instead: what, .. } = outcome { Some(what) } else { None }
            });
            choice.map_or((CheckResult::Pass, String::new()), |choice| (CheckResult::Otherwise, choice))
        };
        let modes_differ = passed.differ() >= Support::Supported;
        Self {
            name: run.check.name.clone(),
            about: run.check.about.clone(),
            result,
            note,
            tallies,
            modes_differ,
        }
    }

    /// What makes it the same check in another report. A request's number alone would match any file's.
    pub(super) fn identity(&self) -> (&str, &str) {
        (&self.name, if self.name.starts_with("request ") { &self.about } else { "" })
    }

    pub(super) fn passed(&self) -> Rate {
        self.tallies.non_streamed.passed + self.tallies.streamed.passed
    }
}

impl Tally {
    pub(super) fn called(self) -> Rate {
        Rate { count: self.called.min(self.passed.trials), ..self.passed }
    }

    pub(super) fn result(self) -> CheckResult {
        match self {
            Self { passed: Rate { trials: 0, .. }, .. } => CheckResult::NotApplicable,
            Self { faults: 1.., .. } => CheckResult::Fault,
            Self { otherwise: 1.., .. } => CheckResult::Otherwise,
            _ => CheckResult::Pass,
        }
    }
}
