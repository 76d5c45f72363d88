//! Holds every conversation of a [`Mix`] with a model, and stores each of its turns as a row.
//!
//! The rows are the only record of progress. A conversation goes on from its last row, whether that was written
//! a moment ago or before a crash, so resuming is the ordinary path.

mod budget;
mod conversation;
mod estimate;
mod history;
mod providers;
mod report;
mod request;
mod retry;
mod settings;

use std::{
    path::Path,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use serde_json::{Map, Value};
use tokio::{sync::Notify, time};
use truetoken_turn::{Connection, Driver, Policy, Pool, Replica};

use self::{budget::Budget, history::History, providers::ReasoningLosses, settings::RequestTemplate};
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

/// The servers of one model.
pub struct Replicas {
    /// All of them, whether or not they are up yet.
    pub all: Vec<Replica>,
    /// The connection to one that is.
    pub connected: Arc<Connection>,
}

/// A mix of prompts, ready to be sent to a model.
pub struct Job {
    mix: Mix,
    model: Model,
    /// Absent in a job that can only be estimated.
    driver: Option<Driver>,
    settings: Settings,
    template: RequestTemplate,
}

/// A job while it runs. Its conversations share one task, so its lock is never contended.
struct Session<'a> {
    job: &'a Job,
    driver: &'a Driver,
    run: Run,
    state: Mutex<State>,
    /// Wakes the conversations that wait for room at a replica, or in the budget.
    room: Notify,
    /// Wakes those that wait to try again.
    stopping: Notify,
}

struct State {
    writer: Writer,
    budget: Budget,
    reasoning_losses: ReasoningLosses,
    report: Report,
    /// How many turns have failed for good since the last row.
    failures_in_a_row: usize,
    /// How many of those failed because the server was away.
    outages_in_a_row: usize,
}

impl Job {
    /// A job without replicas can only be estimated.
    pub fn new(
        mix: Mix,
        model: Model,
        replicas: Option<Replicas>,
        settings: Settings,
    ) -> Result<Self, Error> {
        let connection = replicas.as_ref().map(|replicas| replicas.connected.as_ref());
        let template = RequestTemplate::new(&settings, &model, connection)?;
        let pool = replicas.map(|replicas| Pool::new(replicas.all, settings.concurrency.get()));
        // A row is what the model wrote, so no turn is mended.
        let driver = pool.map(|pool| Driver::new(pool, Policy::without_recovery()));
        Ok(Self { mix, model, driver, settings, template })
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
        if let Some(run) = &run
            && self.driver.is_none()
        {
            manifest.model.clone_from(&run.manifest().model);
        }
        manifest.continuing(folder)?;
        let history = match run {
            Some(run) => History::read(&run, self.mix.shard)?,
            None => History::default(),
        };
        Estimate::of(self, &history)
    }

    /// Writes the rows that `folder` lacks, and shows `on_progress` the progress a few times a second.
    ///
    /// Once `on_progress` returns a grace period, no request is begun, and those in flight have that long to finish.
    /// A later call may shorten it. An error means that the job never began: any later end is a [`Report::stop`].
    pub async fn run(
        &self,
        folder: &Path,
        on_progress: impl FnMut(&Report) -> Option<Duration>,
    ) -> Result<Report, Error> {
        let Some(driver) = &self.driver else {
            return Err(Error::Refused("there is no server to generate with".into()));
        };
        let (writer, run) = Writer::open(folder, self.manifest(), self.mix.shard)?;
        let history = History::read(&run, self.mix.shard)?;
        let state = State {
            writer,
            budget: Budget::new(self, &history),
            reasoning_losses: ReasoningLosses::default(),
            report: Report::starting(&self.mix, &history),
            failures_in_a_row: 0,
            outages_in_a_row: 0,
        };
        let session = Session {
            job: self,
            driver,
            run,
            state: state.into(),
            room: Notify::new(),
            stopping: Notify::new(),
        };

        let picks = stream::iter(history::unfinished(&self.mix.picks, &history));
        let conversations = picks
            .take_while(|_| std::future::ready(!session.is_stopping()))
            .for_each_concurrent(self.settings.concurrency.get(), |pick| session.converse(pick, &history));
        session.supervise(conversations, on_progress).await;
        Ok(session.finish())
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

    /// Drives `conversations` until they end or a grace period does. Meanwhile syncs the rows and reports progress.
    async fn supervise(
        &self,
        conversations: impl Future<Output = ()>,
        mut on_progress: impl FnMut(&Report) -> Option<Duration>,
    ) {
        let mut conversations = pin!(conversations);
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        let mut synced_at = Instant::now();
        let mut interrupted_at = None;
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {}
                () = &mut conversations => return,
            }
            if synced_at.elapsed() >= SYNC_INTERVAL {
                self.sync();
                synced_at = Instant::now();
            }
            let grace = on_progress(&self.state().report);
            if let Some(grace) = grace {
                self.stop(Stop::Interrupted);
                if interrupted_at.get_or_insert_with(Instant::now).elapsed() >= grace {
                    return;
                }
            }
        }
    }

    fn finish(&self) -> Report {
        self.sync();
        let mut report = self.state().report.clone();
        // The last requests in flight may have been all that was left.
        let is_complete = report.rows == report.expected_rows;
        if is_complete && !matches!(report.stop, Some(Stop::Failed(_))) {
            report.stop = None;
        }
        report
    }

    fn is_stopping(&self) -> bool {
        self.state().report.stop.is_some()
    }

    /// Begins no more requests. Those in flight are paid for, so they still become rows. The first reason stands.
    fn stop(&self, reason: Stop) {
        self.state().report.stop.get_or_insert(reason);
        self.room.notify_waiters();
        self.stopping.notify_waiters();
    }

    fn sync(&self) {
        let synced = self.state().writer.rows.sync();
        if let Err(error) = synced {
            self.stop(error.into());
        }
    }
}
