//! Compares targets with a saved report, and with a reference.

use super::{Baseline, Change, CheckReport, CheckResult, Direction, Finding, Report, TargetReport};
use crate::stats::{Mode, Modes, Rate, Support, rounded};

impl Report {
    /// Sets each target beside its counterpart in `before`: the one of the same URL and model, or else in the
    /// same place. A reference that `before` had, or else its first target, is the reference for the F1.
    pub fn compare_with(&mut self, mut before: Self) {
        let mut changes = Vec::new();
        for (place, now) in self.targets.iter().enumerate() {
            let same =
                before.targets.iter().position(|then| (&then.url, &then.model) == (&now.url, &now.model));
            let earlier = same.unwrap_or(place.min(before.targets.len().saturating_sub(1)));
            if let Some(then) = before.targets.get(earlier) {
                let found = changed_findings(&before.findings_of(earlier), &self.findings_of(place), now);
                let all = found.into_iter().chain(changed_checks(then, now));
                changes.extend(all.map(|change| Change { target: place, ..change }));
            }
        }
        if !self.targets.iter().any(TargetReport::is_reference) && !before.targets.is_empty() {
            before.use_reference(before.targets.iter().position(TargetReport::is_reference).unwrap_or(0));
            if let Some(reference) = before.targets.iter().find(|target| target.is_reference()) {
                self.targets.iter_mut().for_each(|target| target.score_against(reference));
            }
        } else {
            // They were scored against another reference.
            for scores in before.targets.iter_mut().filter_map(|target| target.tool_calls.as_mut()) {
                (scores.f1, scores.is_reference) = (Modes::default(), false);
            }
        }
        self.baseline = Some(Baseline { changes, targets: before.targets });
    }

    /// Takes the target in this place as the truth of which requests end in calls, and gives the others their F1.
    pub fn use_reference(&mut self, place: usize) {
        let Some(scores) = self.targets.get_mut(place).and_then(|target| target.tool_calls.as_mut()) else {
            return;
        };
        scores.is_reference = true;
        let reference = self.targets[place].clone();
        let others = self.targets.iter_mut().filter(|target| !target.is_reference());
        others.for_each(|target| target.score_against(&reference));
    }

    fn findings_of(&self, target: usize) -> Vec<&Finding> {
        self.findings.iter().filter(|finding| finding.target == target).collect()
    }
}

fn changed_findings(before: &[&Finding], after: &[&Finding], now: &TargetReport) -> Vec<Change> {
    let change = |change, finding: &Finding, before, after| Change {
        target: 0,
        change,
        subject: finding.kind.clone(),
        before,
        after,
    };
    let rate_in = |findings: &[&Finding], kind: &str| {
        findings.iter().find(|finding| finding.kind == kind).map(|finding| finding.faults.total())
    };
    let gone = before.iter().filter(|finding| rate_in(after, &finding.kind).is_none()).map(|finding| {
        let rerun = now.checks.iter().filter(|check| finding.checks.contains(&check.name));
        let none = Rate { count: 0, trials: rerun.map(|check| check.passed().trials).sum() };
        let was = finding.faults.total();
        let was_certain = was.count == was.trials && none.trials >= was.trials;
        let is_fixed = was_certain || was.exceeds(none) >= Support::Supported;
        change(if is_fixed { Direction::Fixed } else { Direction::Unseen }, finding, Some(was), Some(none))
    });
    let present = after.iter().map(|finding| {
        let was = rate_in(before, &finding.kind);
        change(was.map_or(Direction::New, |_| Direction::Remains), finding, was, Some(finding.faults.total()))
    });
    gone.chain(present).collect()
}

/// Checks whose rate moved with no fault on either side, as when another model follows requests less well.
fn changed_checks(then: &TargetReport, now: &TargetReport) -> Vec<Change> {
    let earlier = then.checks_by_identity();
    let changes = now.checks.iter().filter_map(|check| {
        let old = earlier.get(&check.identity())?;
        let (before, after) = (old.passed(), check.passed());
        let change = match (after.exceeds(before), before.exceeds(after)) {
            _ if [old.result, check.result].contains(&CheckResult::Fault) => return None,
            (Support::Supported | Support::BeyondDoubt, _) => Direction::Better,
            (_, Support::Supported | Support::BeyondDoubt) => Direction::Worse,
            _ => return None,
        };
        Some(Change {
            target: 0,
            change,
            subject: check.name.clone(),
            before: Some(before),
            after: Some(after),
        })
    });
    changes.collect()
}

impl TargetReport {
    fn is_reference(&self) -> bool {
        self.tool_calls.as_ref().is_some_and(|scores| scores.is_reference)
    }

    /// With several trials of a request, each of ours is paired with each of the reference's.
    fn score_against(&mut self, reference: &Self) {
        let truth = reference.checks_by_identity();
        let f1 = Modes::each(|mode: Mode| {
            let share = |check: &CheckReport| check.tallies[mode].called().share();
            let pairs =
                self.checks.iter().filter_map(|check| share(check).zip(share(truth.get(&check.identity())?)));
            let (both, either) = pairs.fold((0.0, 0.0), |(both, either), (ours, theirs)| {
                (both + ours * theirs, either + ours + theirs)
            });
            (either > 0.0).then(|| rounded(2.0 * both / either))
        });
        if let Some(scores) = &mut self.tool_calls {
            scores.f1 = f1;
        }
    }
}
