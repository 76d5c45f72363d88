//! Reads the trials together: which kind each flaw really is, and where more trials would tell.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use truetoken_codec::FaultKind;

use crate::{
    checks::Contrast,
    judge::{Flaw, Outcome, Symptom},
    run::Run,
    stats::{Interval, Modes, Rate, Support},
    trial::Trial,
};

/// A fault's rate is unclear while its interval is wider than this.
const MAX_INTERVAL_WIDTH: f64 = 0.4;

/// Suspect turns are worth more trials from this share on, and with a control can be a fault from twice that.
const WORRYING_SHARE: f64 = 0.25;
/// Without a control, they are a fault once their interval lies above this.
const INTOLERABLE_SHARE: f64 = 0.4;

/// A flaw in one trial of one run.
pub(crate) struct Occurrence {
    pub(crate) run: usize,
    pub(crate) trial: usize,
    pub(crate) kind: FaultKind,
    pub(crate) flaw: Flaw,
}

pub(crate) struct Analysis<'a> {
    pub(crate) runs: &'a [Run],
    /// For each run.
    pub(crate) occurrences: Vec<Vec<Occurrence>>,
    unclear: BTreeSet<usize>,
}

impl<'a> Analysis<'a> {
    pub(crate) fn of(runs: &'a [Run]) -> Self {
        let occurrences = runs.iter().map(|_| Vec::new()).collect();
        let mut analysis = Self { runs, occurrences, unclear: BTreeSet::new() };
        for (run, Run { trials, .. }) in runs.iter().enumerate() {
            for (trial, Trial { outcome, .. }) in trials.iter().enumerate() {
                let Outcome::Faulty(flaws) = outcome else { continue };
                for flaw in flaws {
                    analysis.add(run, trial, flaw.clone());
                }
            }
        }
        for (run, Run { check, .. }) in runs.iter().enumerate() {
            if let Some(contrast) = check.contrast {
                analysis.compare_with_control(run, contrast);
            }
            analysis.weigh_suspects(run, check.contrast);
        }
        analysis.find_losses_in_streams();
        let kinds: Vec<_> = analysis.by_kind().into_keys().collect();
        for kind in kinds {
            analysis.mark_if_unclear(kind);
            if kind == FaultKind::BadArguments {
                analysis.find_arguments_cut_by_streams();
            }
        }
        analysis
    }

    pub(crate) fn trial_of(&self, seen: &Occurrence) -> &Trial {
        &self.runs[seen.run].trials[seen.trial]
    }

    /// The runs that deserve more trials.
    pub(crate) fn unclear(self) -> Vec<usize> {
        self.unclear.into_iter().collect()
    }

    pub(crate) fn by_kind(&self) -> BTreeMap<FaultKind, Vec<&Occurrence>> {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for seen in self.occurrences.iter().flatten() {
            kinds.entry(seen.kind).or_default().push(seen);
        }
        kinds
    }

    /// The runs in which a kind of fault was seen.
    pub(crate) fn showing(&self, kind: FaultKind) -> Vec<usize> {
        (0..self.runs.len())
            .filter(|&run| self.occurrences[run].iter().any(|seen| seen.kind == kind))
            .collect()
    }

    /// How many trials of these runs had a fault of this kind, or of any.
    pub(crate) fn faults(&self, runs: &[usize], kind: Option<FaultKind>) -> Modes<Rate> {
        let faulty: HashSet<_> = runs
            .iter()
            .flat_map(|&run| &self.occurrences[run])
            .filter(|seen| kind.is_none_or(|kind| seen.kind == kind))
            .map(|seen| (seen.run, seen.trial))
            .collect();
        self.rates(runs, |run, trial, _| Some(faulty.contains(&(run, trial))))
    }

    /// How often `happened`, among the trials that apply and of which it says anything.
    pub(crate) fn rates(
        &self,
        runs: &[usize],
        happened: impl Fn(usize, usize, &Outcome) -> Option<bool>,
    ) -> Modes<Rate> {
        let mut rates = Modes::<Rate>::default();
        for &run in runs {
            for (index, trial) in self.runs[run].trials.iter().enumerate() {
                if trial.applies() {
                    rates[trial.mode] = rates[trial.mode] + Rate::of(happened(run, index, &trial.outcome));
                }
            }
        }
        rates
    }

    fn add(&mut self, run: usize, trial: usize, flaw: Flaw) {
        self.occurrences[run].push(Occurrence { run, trial, kind: flaw.symptom.kind(), flaw });
    }

    /// What looked like the model's choice was the server's fault.
    fn blame_server(&mut self, run: usize, symptom: Symptom, applies_to: impl Fn(&Trial) -> bool) {
        for (index, trial) in self.runs[run].trials.iter().enumerate().filter(|(_, trial)| applies_to(trial))
        {
            if let Outcome::Otherwise { evidence, .. } = &trial.outcome {
                self.add(run, index, symptom.with_evidence(evidence));
            }
        }
    }

    /// Gives a kind of fault to what the contrast blames, where the run shows more of it than its control does.
    fn compare_with_control(&mut self, run: usize, contrast: Contrast) {
        let Some(control) = self.control_of(contrast) else { return };
        let mut kinds: BTreeSet<_> = self.occurrences[run].iter().map(|seen| seen.kind).collect();
        kinds.remove(&contrast.blames);
        for kind in kinds {
            let in_run = self.faults(&[run], Some(kind)).total();
            let in_control = self.faults(&[control], Some(kind)).total();
            let needed = if in_control.count == 0 { Support::Supported } else { Support::BeyondDoubt };
            if in_run.exceeds(in_control) >= needed {
                self.reclassify(run, kind, contrast.blames);
            } else if self.showing(kind).iter().all(|&other| self.runs[other].check.contrast.is_some()) {
                self.unclear.extend([run, control]);
            }
        }
        // Only the checks on ids ask their control's very question, so that even a sound but different turn counts.
        if contrast.blames == FaultKind::ToolId {
            let in_run = self.otherwise(&[run]).total();
            let in_control = self.otherwise(&[control]).total();
            match in_run.exceeds(in_control) {
                Support::BeyondDoubt => self.blame_server(run, Symptom::MisledByIds, |_| true),
                Support::Suggestive | Support::Supported => self.unclear.extend([run, control]),
                Support::None => {}
            }
        }
    }

    fn control_of(&self, contrast: Contrast) -> Option<usize> {
        self.runs.iter().position(|other| other.check.name == contrast.control)
    }

    /// Any model misses a fact now and then, and any cache a prompt. It is a fault when that is the rule, and
    /// when the control shows that the model can do better.
    fn weigh_suspects(&mut self, run: usize, contrast: Option<Contrast>) {
        let suspects = self.rates(&[run], |_, _, outcome| match outcome {
            Outcome::Faulty(_) => None,
            outcome => Some(matches!(outcome, Outcome::Otherwise { suspect: Some(_), .. })),
        });
        let suspects = suspects.total();
        let Some(share) = suspects.share().filter(|&share| share >= WORRYING_SHARE) else { return };
        let control = contrast.and_then(|contrast| self.control_of(contrast));
        let is_fault = match control.map(|control| self.otherwise(&[control]).total()) {
            Some(strays) if strays.share().is_none_or(|share| share > 0.5) => return,
            Some(strays) => share >= 2.0 * WORRYING_SHARE && suspects.exceeds(strays) == Support::BeyondDoubt,
            None => suspects.interval().low > INTOLERABLE_SHARE,
        };
        if !is_fault {
            self.unclear.extend(control.into_iter().chain([run]));
            return;
        }
        for (trial, Trial { outcome, .. }) in self.runs[run].trials.iter().enumerate() {
            if let Outcome::Otherwise { evidence, suspect: Some(symptom), .. } = outcome {
                let kind = contrast.map_or(symptom.kind(), |contrast| contrast.blames);
                self.occurrences[run].push(Occurrence {
                    run,
                    trial,
                    kind,
                    flaw: symptom.with_evidence(evidence),
                });
            }
        }
    }

    fn has_blamed_suspects(&self, run: usize) -> bool {
        let mut outcomes = self.occurrences[run].iter().map(|seen| &self.trial_of(seen).outcome);
        outcomes.any(|outcome| matches!(outcome, Outcome::Otherwise { suspect: Some(_), .. }))
    }

    fn reclassify(&mut self, run: usize, from: FaultKind, to: FaultKind) {
        for seen in &mut self.occurrences[run] {
            if seen.kind == from {
                seen.kind = to;
            }
        }
    }

    /// A model cannot know whether it is streamed, so choices that it makes only then are not its own.
    fn find_losses_in_streams(&mut self) {
        let unexplained = (0..self.runs.len()).filter(|&run| !self.has_blamed_suspects(run));
        let mixed: Vec<_> = unexplained.filter(|&run| is_mixed(self.otherwise(&[run]).total())).collect();
        let pooled = self.otherwise(&mixed);
        let pooled_support = pooled.streamed.exceeds(pooled.non_streamed);
        for run in mixed {
            let Modes { streamed, non_streamed } = self.otherwise(&[run]);
            if streamed.share() <= non_streamed.share() {
                continue;
            }
            match streamed.exceeds(non_streamed).max(pooled_support) {
                Support::BeyondDoubt => self.blame_server(run, Symptom::LostInStream, Trial::is_streamed),
                Support::Suggestive | Support::Supported => _ = self.unclear.insert(run),
                Support::None => {}
            }
        }
    }

    /// Of the sound turns, how many were not what was asked for.
    fn otherwise(&self, runs: &[usize]) -> Modes<Rate> {
        self.rates(runs, |_, _, outcome| match outcome {
            Outcome::Faulty(_) => None,
            outcome => Some(matches!(outcome, Outcome::Otherwise { .. })),
        })
    }

    /// Asks for more trials where a fault's rate is imprecise, or where it may be confined to one mode.
    fn mark_if_unclear(&mut self, kind: FaultKind) {
        let runs = self.showing(kind);
        let rates = self.faults(&runs, Some(kind));
        let is_in_one_mode = (rates.streamed.count == 0) != (rates.non_streamed.count == 0);
        let may_be_chance = is_in_one_mode && rates.differ() < Support::Supported;
        if may_be_chance || is_imprecise(rates.streamed) || is_imprecise(rates.non_streamed) {
            self.unclear.extend(runs);
        }
    }

    /// Arguments that are only ever cut short, and only in streams, were lost between deltas.
    fn find_arguments_cut_by_streams(&mut self) {
        let kind = FaultKind::BadArguments;
        let runs = self.showing(kind);
        let mut of_kind = self.occurrences.iter().flatten().filter(|seen| seen.kind == kind);
        let are_all_cut = of_kind.all(|seen| seen.flaw.symptom == Symptom::CutArguments);
        if are_all_cut && self.faults(&runs, Some(kind)).is_streaming_only() {
            for run in runs {
                self.reclassify(run, kind, FaultKind::DeltaBoundary);
            }
        }
    }
}

fn is_imprecise(rate: Rate) -> bool {
    let Interval { low, high } = rate.interval();
    is_mixed(rate) && high - low > MAX_INTERVAL_WIDTH
}

/// Whether it happened in some trials, and not in all.
fn is_mixed(rate: Rate) -> bool {
    rate.count > 0 && rate.count < rate.trials
}
