//! Runs the checks on each target, and spends more trials where the result is unclear.

use std::num::NonZeroUsize;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use crate::{
    Cost, Costly, Error, Report, Requests, Target,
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
pub(crate) const MAX_DOUBLINGS: u32 = 2;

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
    /// Where the checks that send long prompts run.
    pub costly: Costly,
    /// The length of the prompt in `long-prompt`. Without it, that is 32,000 tokens or what fits the context.
    pub long_prompt_tokens: Option<NonZeroUsize>,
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
            costly: Costly::default(),
            long_prompt_tokens: None,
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

/// A target's trials so far.
struct Progress<'a> {
    done: usize,
    planned: usize,
    tell: &'a (dyn Fn(usize, usize) + Sync),
}

impl Progress<'_> {
    fn advance(&mut self) {
        self.done += 1;
        (self.tell)(self.done, self.planned);
    }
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
            // The profile takes a greeting and a call, and a greeting in each other API.
            let other_apis = profile::other_apis(&self.options).count();
            usual += 2 + other_apis;
            most += profile::MAX_REQUESTS + other_apis;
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

    /// What the costly checks take on each target, those that they will spare included.
    pub fn costs(&self) -> Vec<Cost> {
        self.targets.iter().filter_map(|target| Cost::of(target, &self.options)).collect()
    }

    /// Probes the targets one after another, since they may share hardware. `progress` is told how many trials
    /// are done, and how many are planned so far for that target.
    ///
    /// Fails, before any check runs, if a target does not answer a plain request.
    pub async fn run(&self, progress: &(dyn Fn(usize, usize) + Sync)) -> Result<Report, Error> {
        let started = Timestamp::now();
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
        Ok(Report::new(started, results))
    }
}

async fn probe(
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> (TargetReport, Vec<Finding>) {
    let RequestBuilder { target, profile, options } = builder;
    let settings = target.server.settings().await;
    let counters = speed::draft_counters(&target.server).await;
    let checks = Check::all(target, profile, options);
    let mut runs: Vec<_> = checks.into_iter().map(|check| Run { check, trials: Vec::new() }).collect();
    let mut wanted: Vec<_> = (0..runs.len()).collect();
    let mut progress = Progress { done: 0, planned: 0, tell: progress };
    for doublings in 0..=MAX_DOUBLINGS {
        let jobs = jobs(&runs, &wanted, options.trials.get() << doublings);
        progress.planned += jobs.len();
        let (costly, cheap) = jobs.into_iter().partition(|job| runs[job.run].check.is_costly());
        run_together(cheap, &mut runs, session, builder, &mut progress).await;
        run_in_turn(costly, &mut runs, session, builder, &mut progress).await;
        wanted = Analysis::of(&runs).unclear();
    }

    let speculation = speed::speculation(&target.server, counters).await;
    let speculation = speculation.or_else(|| session.stats().timings.speculation());
    let analysis = Analysis::of(&runs);
    let findings = diagnosis::findings(&analysis, session, builder, &settings, speculation.is_some()).await;
    (TargetReport::of(&analysis, session, builder, &settings, speculation), findings)
}

async fn run_together(
    jobs: Vec<Job>,
    runs: &mut [Run],
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
    progress: &mut Progress<'_>,
) {
    let trials = stream::iter(jobs).map(|Job { run, mode }| {
        let check = &runs[run].check;
        async move { (run, Trial::run(check, mode, session, builder).await) }
    });
    let finished = trials.buffer_unordered(builder.options.concurrency.get()).inspect(|_| progress.advance());
    let finished: Vec<_> = finished.collect().await;
    for (run, trial) in finished {
        runs[run].trials.extend(trial);
    }
}

/// Long prompts go one at a time, so that none evicts another from the cache or waits behind it. A check that turns
/// out not to apply spends nothing more.
async fn run_in_turn(
    jobs: Vec<Job>,
    runs: &mut [Run],
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
    progress: &mut Progress<'_>,
) {
    for job in jobs {
        let run = &mut runs[job.run];
        if run.trials.iter().all(Trial::applies) {
            run.trials.extend(Trial::run(&run.check, job.mode, session, builder).await);
        }
        progress.advance();
    }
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
                // A server that is too slow for a long prompt shows that ten times sooner in a stream.
                jobs.extend([Mode::Streamed, Mode::Whole].map(|mode| Job { run, mode }));
            }
        }
    }
    jobs
}
