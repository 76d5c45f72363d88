//! Reads the trials together: which kind each flaw really is, and where more trials would tell.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use truetoken_codec::FaultKind;

use crate::{
    checks::Contrast,
    judge::{Flaw, Outcome, Symptom},
    run::Run,
    stats::{Modes, Rate, Support},
    trial::Trial,
};

/// A fault's rate is unclear while its interval is wider than this.
const WIDEST_INTERVAL: f64 = 0.4;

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
                if let Outcome::Faulty(flaws) = outcome {
                    flaws.iter().for_each(|flaw| analysis.add(run, trial, flaw.clone()));
                }
            }
        }
        for (run, Run { check, .. }) in runs.iter().enumerate() {
            check.contrast.into_iter().for_each(|contrast| analysis.contrast(run, contrast));
        }
        analysis.find_losses_in_streams();
        for kind in analysis.by_kind().into_keys().collect::<Vec<_>>() {
            analysis.weigh(kind);
        }
        analysis
    }

    /// The runs that deserve more trials.
    pub(crate) fn unclear(self) -> Vec<usize> {
        self.unclear.into_iter().collect()
    }

    pub(crate) fn by_kind(&self) -> BTreeMap<FaultKind, Vec<&Occurrence>> {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        self.occurrences.iter().flatten().for_each(|seen| kinds.entry(seen.kind).or_default().push(seen));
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
        let occurrences = runs.iter().flat_map(|&run| &self.occurrences[run]);
        let faulty: HashSet<_> = (occurrences.filter(|seen| kind.is_none_or(|kind| seen.kind == kind)))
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
                if !matches!(trial.outcome, Outcome::Inapplicable(_)) {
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
    fn blame_server(&mut self, run: usize, symptom: Symptom, is_meant: impl Fn(&Trial) -> bool) {
        for (index, trial) in self.runs[run].trials.iter().enumerate().filter(|(_, trial)| is_meant(trial)) {
            if let Outcome::Otherwise { evidence, .. } = &trial.outcome {
                self.add(run, index, symptom.with_evidence(evidence));
            }
        }
    }

    fn contrast(&mut self, run: usize, Contrast { control, blames }: Contrast) {
        let Some(control) = self.runs.iter().position(|other| other.check.name == control) else { return };
        let kinds: BTreeSet<_> = self.occurrences[run].iter().map(|seen| seen.kind).collect();
        for kind in kinds.into_iter().filter(|&kind| kind != blames) {
            let [here, there] = [run, control].map(|run| self.faults(&[run], Some(kind)).total());
            let needed = if there.count == 0 { Support::Supported } else { Support::BeyondDoubt };
            if here.exceeds(there) >= needed {
                self.occurrences[run]
                    .iter_mut()
                    .filter(|seen| seen.kind == kind)
                    .for_each(|seen| seen.kind = blames);
            } else if self.showing(kind).iter().all(|&other| self.runs[other].check.contrast.is_some()) {
                self.unclear.extend([run, control]);
            }
        }
        // Only here is the question the same in both, so that even a sound but different turn counts.
        if blames == FaultKind::ToolId {
            let [here, there] = [run, control].map(|run| self.otherwise(&[run]).total());
            match here.exceeds(there) {
                Support::BeyondDoubt => self.blame_server(run, Symptom::MisledByIds, |_| true),
                Support::None => {}
                _ => self.unclear.extend([run, control]),
            }
        }
    }

    /// A model cannot know whether it is streamed, so choices that it makes only then are not its own.
    fn find_losses_in_streams(&mut self) {
        let is_mixed = |run: &usize| is_mixed(self.otherwise(&[*run]).total());
        let mixed: Vec<_> = (0..self.runs.len()).filter(is_mixed).collect();
        let support = |rates: Modes<Rate>| rates.streamed.exceeds(rates.non_streamed);
        let together = support(self.otherwise(&mixed));
        for run in mixed {
            let rates = self.otherwise(&[run]);
            if rates.streamed.share() > rates.non_streamed.share() {
                match support(rates).max(together) {
                    Support::BeyondDoubt => self.blame_server(run, Symptom::LostInStream, Trial::is_streamed),
                    Support::None => {}
                    _ => _ = self.unclear.insert(run),
                }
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

    fn weigh(&mut self, kind: FaultKind) {
        let runs = self.showing(kind);
        let rates = self.faults(&runs, Some(kind));
        let is_vague =
            |rate: Rate| is_mixed(rate) && rate.interval()[1] - rate.interval()[0] > WIDEST_INTERVAL;
        let is_lopsided = (rates.streamed.count == 0) != (rates.non_streamed.count == 0);
        if is_vague(rates.streamed)
            || is_vague(rates.non_streamed)
            || (is_lopsided && rates.differ() < Support::Supported)
        {
            self.unclear.extend(runs);
        }
        let of_kind = || self.occurrences.iter().flatten().filter(|seen| seen.kind == kind);
        if kind == FaultKind::BadArguments
            && rates.is_streaming_only()
            && of_kind().all(|seen| seen.flaw.symptom == Symptom::CutArguments)
        {
            let occurrences = self.occurrences.iter_mut().flatten().filter(|seen| seen.kind == kind);
            occurrences.for_each(|seen| seen.kind = FaultKind::DeltaBoundary);
        }
    }
}

fn is_mixed(rate: Rate) -> bool {
    rate.count > 0 && rate.count < rate.trials
}
