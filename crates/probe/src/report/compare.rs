//! Compares targets with a saved report, and with a reference.

use serde_json::{Map, Value};

use super::{Baseline, Change, CheckResult, Direction, Finding, Report, SettingChange, TargetReport};
use crate::stats::{Mode, Modes, Rate, Support, rounded};

impl Report {
    /// Sets each target beside its counterpart in `before`: the one of the same URL and model, or else in the
    /// same place. A reference that `before` had, or else its first target, is the reference for the F1.
    pub fn compare_with(&mut self, mut before: Self) {
        let mut changes = Vec::new();
        let mut changed_settings = Vec::new();
        for (index, now) in self.targets.iter().enumerate() {
            let Some(earlier) = before.counterpart_of(now, index) else { continue };
            changes.extend(changed_findings(
                index,
                &before.findings_of(earlier),
                &self.findings_of(index),
                now,
            ));
            changes.extend(changed_checks(index, &before.targets[earlier], now));
            changed_settings.extend(settings_that_differ(index, &before.targets[earlier], now));
        }
        if self.reference().is_some() {
            // The baseline's targets were scored against another reference.
            for scores in before.targets.iter_mut().filter_map(|target| target.tool_calls.as_mut()) {
                scores.f1 = Modes::default();
                scores.is_reference = false;
            }
        } else {
            before.use_reference(before.reference().unwrap_or(0));
            if let Some(reference) = before.reference() {
                for target in &mut self.targets {
                    target.score_against(&before.targets[reference]);
                }
            }
        }
        self.baseline =
            Some(Baseline { origin: before.origin, changes, changed_settings, targets: before.targets });
    }

    /// The index of the target that stands for `other`, which has `other_index` in its own report.
    fn counterpart_of(&self, other: &TargetReport, other_index: usize) -> Option<usize> {
        let last = self.targets.len().checked_sub(1)?;
        let same =
            self.targets.iter().position(|target| target.url == other.url && target.model == other.model);
        Some(same.unwrap_or(other_index.min(last)))
    }

    fn reference(&self) -> Option<usize> {
        self.targets.iter().position(TargetReport::is_reference)
    }

    /// Takes the target in this place as the truth of which requests end in calls, and gives the others their F1.
    pub fn use_reference(&mut self, place: usize) {
        let Some(scores) = self.targets.get_mut(place).and_then(|target| target.tool_calls.as_mut()) else {
            return;
        };
        scores.is_reference = true;
        let reference = self.targets[place].clone();
        for target in self.targets.iter_mut().filter(|target| !target.is_reference()) {
            target.score_against(&reference);
        }
    }

    pub(super) fn findings_of(&self, target: usize) -> Vec<&Finding> {
        self.findings.iter().filter(|finding| finding.target == target).collect()
    }
}

/// The findings that are gone, and then those that are present.
fn changed_findings(
    target: usize,
    before: &[&Finding],
    after: &[&Finding],
    now: &TargetReport,
) -> Vec<Change> {
    let mut changes = Vec::new();
    for gone in before.iter().filter(|finding| rate_of(&finding.kind, after).is_none()) {
        let rerun = now.checks.iter().filter(|check| gone.checks.contains(&check.name));
        let rate_now = Rate { count: 0, trials: rerun.map(|check| check.passed().trials).sum() };
        let rate_then = gone.faults.total();
        let was_certain = rate_then.count == rate_then.trials && rate_now.trials >= rate_then.trials;
        let is_fixed = was_certain || rate_then.exceeds(rate_now) >= Support::Supported;
        changes.push(Change {
            target,
            change: if is_fixed { Direction::Fixed } else { Direction::Unseen },
            subject: gone.kind.clone(),
            before: Some(rate_then),
            after: Some(rate_now),
        });
    }
    for present in after {
        let rate_then = rate_of(&present.kind, before);
        changes.push(Change {
            target,
            change: if rate_then.is_some() { Direction::Remains } else { Direction::New },
            subject: present.kind.clone(),
            before: rate_then,
            after: Some(present.faults.total()),
        });
    }
    changes
}

fn rate_of(kind: &str, findings: &[&Finding]) -> Option<Rate> {
    findings.iter().find(|finding| finding.kind == kind).map(|finding| finding.faults.total())
}

/// Checks whose rate moved with no fault on either side, as when another model follows requests less well.
fn changed_checks(target: usize, then: &TargetReport, now: &TargetReport) -> Vec<Change> {
    let earlier = then.checks_by_identity();
    let mut changes = Vec::new();
    for check in &now.checks {
        let Some(old) = earlier.get(&check.identity()) else { continue };
        if old.result == CheckResult::Fault || check.result == CheckResult::Fault {
            continue;
        }
        let before = old.passed();
        let after = check.passed();
        let change = if after.exceeds(before) >= Support::Supported {
            Direction::Better
        } else if before.exceeds(after) >= Support::Supported {
            Direction::Worse
        } else {
            continue;
        };
        changes.push(Change {
            target,
            change,
            subject: check.name.clone(),
            before: Some(before),
            after: Some(after),
        });
    }
    changes
}

fn settings_that_differ(target: usize, then: &TargetReport, now: &TargetReport) -> Vec<SettingChange> {
    let mut earlier = then.settings_and_version();
    let mut changes = Vec::new();
    for (name, after) in now.settings_and_version() {
        if let Some(before) = earlier.remove(&name).filter(|before| *before != after) {
            changes.push(SettingChange { target, name, before, after });
        }
    }
    changes
}

impl TargetReport {
    fn settings_and_version(&self) -> Map<String, Value> {
        let version = self.server_version.iter().map(|version| ("version".into(), version.as_str().into()));
        version.chain(self.settings.clone()).collect()
    }

    fn is_reference(&self) -> bool {
        self.tool_calls.as_ref().is_some_and(|scores| scores.is_reference)
    }

    /// With several trials of a request, each of ours is paired with each of the reference's.
    fn score_against(&mut self, reference: &Self) {
        let f1 = Modes::each(|mode| self.f1_against(reference, mode));
        if let Some(scores) = &mut self.tool_calls {
            scores.f1 = f1;
        }
    }

    fn f1_against(&self, reference: &Self, mode: Mode) -> Option<f64> {
        let truth = reference.checks_by_identity();
        let mut both_called = 0.0;
        let mut calls = 0.0;
        for check in &self.checks {
            let Some(theirs) = truth.get(&check.identity()) else { continue };
            let Some(theirs) = theirs.counts[mode].called().share() else { continue };
            let Some(ours) = check.counts[mode].called().share() else { continue };
            both_called += ours * theirs;
            calls += ours + theirs;
        }
        (calls > 0.0).then(|| rounded(2.0 * both_called / calls))
    }
}
