//! Holds every conversation of a [`Mix`] with a model, and stores each of its turns as a row.
//!
//! The rows are the only record of progress. A conversation goes on from its last row, whether that was written
//! a moment ago or before a crash, so resuming is the ordinary path.

mod budget;
mod conversation;
mod estimate;
mod history;
mod providers;
mod replicas;
mod report;
mod request;
mod setbacks;
mod settings;

use std::{
    path::Path,
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use serde_json::{Map, Value};
use tokio::{sync::Notify, time};
use truetoken_turn::Driver;

use self::{budget::Budget, history::History, providers::Providers, replicas::Replicas, settings::Template};
pub use self::{
    estimate::Estimate,
    report::{Failures, Report, Stop},
    settings::{CallMatch, Price, Routing, Settings},
};
use crate::{Error, Manifest, Model, Run, folder::Writer, prompts::Mix};

/// How often the caller hears of progress.
const TICK: Duration = Duration::from_millis(250);
/// The most work that a power cut can lose.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

/// A mix of prompts, ready to be sent to a model.
pub struct Job {
    mix: Mix,
    model: Model,
    drivers: Vec<Driver>,
    settings: Settings,
    template: Template,
}

/// A job while it runs. Its conversations share one task, so its lock is never contended.
struct Session<'a> {
    job: &'a Job,
    run: Run,
    state: Mutex<State>,
    /// Wakes the conversations that wait for room at a replica, or in the budget.
    room: Notify,
    /// Wakes those that wait to try again.
    stopping: Notify,
}

struct State {
    writer: Writer,
    replicas: Replicas,
    budget: Budget,
    providers: Providers,
    report: Report,
    /// How many turns have failed for good since the last row.
    failures_in_a_row: usize,
}

impl Job {
    /// `drivers` are replicas of `model`. They should not recover, or rows will hold their repairs. A job without
    /// any can only be estimated.
    pub fn new(mix: Mix, model: Model, drivers: Vec<Driver>, settings: Settings) -> Result<Self, Error> {
        let template = Template::new(&settings, &model, drivers.first())?;
        Ok(Self { mix, model, drivers, settings, template })
    }

    /// The prompts.
    pub fn mix(&self) -> &Mix {
        &self.mix
    }

    /// The settings that decide what the model writes, with the defaults filled in.
    pub fn sampling(&self) -> &Map<String, Value> {
        &self.template.recorded
    }

    /// What running in `folder` would take. Sends and writes nothing.
    pub fn estimate(&self, folder: &Path) -> Result<Estimate, Error> {
        let run = Run::is_at(folder).then(|| Run::open(folder)).transpose()?;
        let mut manifest = self.manifest();
        // Only a server could say what it calls the model.
        if let Some(run) = run.as_ref().filter(|_| self.drivers.is_empty()) {
            manifest.model.clone_from(&run.manifest().model);
        }
        manifest.continuing(folder)?;
        let history = run.map(|run| History::read(&run, self.mix.shard)).transpose()?;
        Estimate::of(self, &history.unwrap_or_default())
    }

    /// Writes the rows that `folder` lacks, and shows `watch` the progress a few times a second.
    ///
    /// Once `watch` returns a grace period, no request is begun, and those in flight have that long to finish.
    /// A later call may shorten it. An error means that the job never began: any later end is a [`Report::stop`].
    pub async fn run(
        &self,
        folder: &Path,
        mut watch: impl FnMut(&Report) -> Option<Duration>,
    ) -> Result<Report, Error> {
        if self.drivers.is_empty() {
            return Err(Error::Refused("there is no server to generate with".into()));
        }
        let (writer, run) = Writer::open(folder, self.manifest(), self.mix.shard)?;
        let history = History::read(&run, self.mix.shard)?;
        let state = State {
            writer,
            replicas: Replicas::new(self.drivers.len(), self.settings.concurrency.get()),
            budget: Budget::new(self, &history),
            providers: Providers::default(),
            report: Report::starting(&self.mix, &history),
            failures_in_a_row: 0,
        };
        let session =
            Session { job: self, run, state: state.into(), room: Notify::new(), stopping: Notify::new() };

        // What failed before may fail again, and must not keep the rest from being tried.
        let unfinished = |has_failed: bool| {
            let history = &history;
            let picks = self.mix.picks.iter().filter(|pick| history.turns_done(pick) < pick.turns as usize);
            picks.filter(move |pick| history.has_failed(pick) == has_failed)
        };
        let mut conversations = pin!(
            stream::iter(unfinished(false).chain(unfinished(true)))
                .take_while(|_| std::future::ready(session.state().report.stop.is_none()))
                .for_each_concurrent(self.settings.concurrency.get(), |pick| session
                    .converse(pick, &history))
        );
        let (mut ticks, mut synced, mut interrupted) = (time::interval(TICK), Instant::now(), None);
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {}
                () = &mut conversations => break,
            }
            if synced.elapsed() >= SYNC_INTERVAL {
                session.sync();
                synced = Instant::now();
            }
            let grace = watch(&session.state().report);
            if let Some(grace) = grace {
                session.stop(Stop::Interrupted);
                if interrupted.get_or_insert_with(Instant::now).elapsed() >= grace {
                    break;
                }
            }
        }
        session.sync();
        let mut report = session.state().report.clone();
        // The last requests in flight may have been all that was left.
        report.stop.take_if(|stop| !matches!(stop, Stop::Failed(_)) && report.rows == report.expected_rows);
        Ok(report)
    }

    fn manifest(&self) -> Manifest {
        Manifest {
            sampling: Some(self.sampling().clone()),
            sources: self.mix.counts().iter().map(|count| count.source.clone()).collect(),
            ..self.model.manifest.clone()
        }
    }
}

impl Session<'_> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Begins no more requests. Those in flight are paid for, so they still become rows. The first reason stands.
    fn stop(&self, reason: Stop) {
        self.state().report.stop.get_or_insert(reason);
        self.room.notify_waiters();
        self.stopping.notify_waiters();
    }

    fn sync(&self) {
        let synced = self.state().writer.rows.sync();
        synced.unwrap_or_else(|error| self.stop(error.into()));
    }
}
