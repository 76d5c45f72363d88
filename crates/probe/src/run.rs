//! Runs the checks on each target, and spends more trials where the result is unclear.

use std::num::NonZeroUsize;

use futures_util::{StreamExt, stream};

use crate::{
    Error, Report, Requests, Target,
    checks::{Check, RequestBuilder},
    diagnosis::{self, Analysis},
    profile::{self, Profile},
    report::{Finding, TargetReport},
    session::Session,
    speed,
    stats::Mode,
    trial::Trial,
};

/// How often the trials of an unclear check are doubled.
const MAX_DOUBLINGS: u32 = 2;

/// How to probe.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How often each check runs at first, both streamed and not. An unclear one gets up to four times as many.
    pub trials: NonZeroUsize,
    /// The most requests in flight.
    pub concurrency: NonZeroUsize,
    /// A system message for every built-in check.
    pub system: Option<String>,
    /// The limit on a turn's tokens. Without it, the model's first turns set one.
    pub max_tokens: Option<NonZeroUsize>,
    /// The built-in checks to run, beside their controls. Empty means all.
    pub checks: Vec<String>,
    /// What to send in place of the built-in checks.
    pub requests: Option<Requests>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            trials: const { NonZeroUsize::new(4).unwrap() },
            concurrency: const { NonZeroUsize::new(16).unwrap() },
            system: None,
            max_tokens: None,
            checks: Vec::new(),
            requests: None,
        }
    }
}

/// A check and its trials so far.
pub(crate) struct Run {
    pub(crate) check: Check,
    pub(crate) trials: Vec<Trial>,
}

/// A trial that is still to be made.
struct Job {
    /// An index into the target's runs.
    run: usize,
    mode: Mode,
}

/// A probe that has sent nothing yet.
#[derive(Debug)]
pub struct Probe {
    targets: Vec<Target>,
    options: Options,
}

impl Probe {
    /// Plans to probe these targets.
    pub fn new(targets: Vec<Target>, options: Options) -> Self {
        Self { targets, options }
    }

    /// How many requests to generate it will send to capable and healthy targets, and how many at the most.
    /// A request that a busy server turns away is not counted.
    pub fn requests(&self) -> (usize, usize) {
        let mut usual = 0;
        let mut most = 0;
        let trials = self.options.trials.get();
        for target in &self.targets {
            // The profile takes a greeting and a call.
            usual += 2;
            most += profile::MAX_REQUESTS;
            if target.files.is_some() {
                most += diagnosis::TOKEN_TRIALS;
            }
            for check in Check::all(target, &Profile::assumed(target, &self.options), &self.options) {
                usual += Mode::BOTH.len() * check.trials(trials) * check.requests().usual;
                most += Mode::BOTH.len() * check.trials(trials << MAX_DOUBLINGS) * check.requests().max;
            }
        }
        (usual, most)
    }

    /// Probes the targets one after another, since they may share hardware. `progress` is told how many trials
    /// are done, and how many are planned so far for that target.
    ///
    /// Fails, before any check runs, if a target does not answer a plain request.
    pub async fn run(&self, progress: &(dyn Fn(usize, usize) + Sync)) -> Result<Report, Error> {
        let mut sessions = Vec::new();
        for target in &self.targets {
            let session = Session::new(target);
            sessions.push((Profile::find(&session, &self.options).await?, session));
        }
        let mut results = Vec::new();
        for (profile, session) in &sessions {
            let builder = RequestBuilder { target: session.target, profile, options: &self.options };
            results.push(probe(session, builder, progress).await);
        }
        Ok(Report::new(results))
    }
}

async fn probe(
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> (TargetReport, Vec<Finding>) {
    let RequestBuilder { target, profile, options } = builder;
    let counters = speed::draft_counters(&target.server).await;
    let checks = Check::all(target, profile, options);
    let mut runs: Vec<_> = checks.into_iter().map(|check| Run { check, trials: Vec::new() }).collect();
    let mut wanted: Vec<_> = (0..runs.len()).collect();
    let mut done = 0;
    for doublings in 0..=MAX_DOUBLINGS {
        let jobs = jobs(&runs, &wanted, options.trials.get() << doublings);
        let planned = done + jobs.len();
        let trials = stream::iter(jobs).map(|Job { run, mode }| {
            let check = &runs[run].check;
            async move { (run, Trial::run(check, mode, session, builder).await) }
        });
        let finished = trials.buffer_unordered(options.concurrency.get()).inspect(|_| {
            done += 1;
            progress(done, planned);
        });
        let finished: Vec<_> = finished.collect().await;
        for (run, trial) in finished {
            runs[run].trials.extend(trial);
        }
        wanted = Analysis::of(&runs).unclear();
    }

    let speculation = speed::speculation(&target.server, counters).await;
    let speculation = speculation.or_else(|| session.stats().timings.speculation());
    let analysis = Analysis::of(&runs);
    let findings = diagnosis::findings(&analysis, session, builder, speculation.is_some()).await;
    (TargetReport::of(&analysis, session, builder, speculation), findings)
}

/// What brings each wanted check to `trials` in each mode. Checks and modes take turns, so that a spell of
/// trouble on the server falls on all alike.
fn jobs(runs: &[Run], wanted: &[usize], trials: usize) -> Vec<Job> {
    let mut jobs = Vec::new();
    for round in 0..trials {
        for &run in wanted {
            let rounds_done = runs[run].trials.len() / Mode::BOTH.len();
            let rounds_wanted = runs[run].check.trials(trials);
            if (rounds_done..rounds_wanted).contains(&round) {
                jobs.extend(Mode::BOTH.map(|mode| Job { run, mode }));
            }
        }
    }
    jobs
}
