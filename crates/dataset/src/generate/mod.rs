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
mod upstreams;

use std::{
    collections::HashMap,
    path::Path,
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError, atomic::AtomicUsize},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream};
use serde_json::{Map, Value};
use tokio::{sync::Notify, time};

use self::{
    budget::Budget, history::History, providers::ReasoningLosses, settings::RequestTemplate,
    upstreams::Upstreams,
};
pub use self::{
    estimate::Estimate,
    report::{Failures, Report, Stop},
    settings::{CallMatch, HistorySource, Price, Routing, Settings},
    upstreams::Upstream,
};
use crate::{
    Error, Manifest, Model, Run,
    counts::{Comparison, CountOffsets},
    folder::{SYNC_INTERVAL, Writer},
    prompts::Mix,
};

/// How often the caller hears of progress.
const TICK: Duration = Duration::from_millis(250);

/// A mix of prompts, ready to be sent to a model.
pub struct Job {
    mix: Mix,
    model: Model,
    /// Absent in a job that can only be estimated.
    upstreams: Option<Upstreams>,
    settings: Settings,
    /// What holds for every server, with the price of one that charges.
    template: RequestTemplate,
}

/// A job while it runs. Its conversations share one task, so its lock is never contended.
struct Session<'a> {
    job: &'a Job,
    upstreams: &'a Upstreams,
    run: Run,
    paid_in_flight: AtomicUsize,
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
    count_offsets: CountOffsets,
    /// The new rows that are sound unless they are miscounted, which later rows may show them not to be.
    compared_rows: HashMap<Comparison, usize>,
    report: Report,
    /// How many turns have failed for good since the last row.
    failures_in_a_row: usize,
    /// How many of those failed because the server was away.
    outages_in_a_row: usize,
}

impl State {
    /// The report, with the counts of its rows judged on all the evidence so far.
    fn current_report(&mut self) -> &Report {
        let compared = self.compared_rows.iter();
        let miscounted = compared.filter(|(comparison, _)| self.count_offsets.is_miscounted(comparison));
        let miscounted = miscounted.map(|(_, rows)| rows).sum();
        self.report.defective = self.report.defective - self.report.miscounted + miscounted;
        self.report.miscounted = miscounted;
        &self.report
    }
}

impl Job {
    /// A job can only be estimated unless one of its `upstreams` is up.
    pub fn new(mix: Mix, model: Model, upstreams: Vec<Upstream>, settings: Settings) -> Result<Self, Error> {
        let upstreams = Upstreams::new(upstreams, &settings, &model)?;
        let template = match &upstreams {
            Some(upstreams) => upstreams.costliest_template().clone(),
            None => RequestTemplate::new(&settings, &model, None)?,
        };
        Ok(Self { mix, model, upstreams, settings, template })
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
            && self.upstreams.is_none()
        {
            manifest.model.clone_from(&run.manifest().model);
        }
        let history_source = manifest.continuing(folder)?.history.unwrap_or_default();
        let history = match run {
            Some(run) => History::read(&run, self.mix.shard)?,
            None => History::default(),
        };
        Estimate::of(self, &history, history_source)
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
        let Some(upstreams) = &self.upstreams else {
            return Err(Error::Refused("there is no server to generate with".into()));
        };
        let (writer, run) = Writer::open(folder, self.manifest(), self.mix.shard)?;
        let history = History::read(&run, self.mix.shard)?;
        let state = State {
            writer,
            budget: Budget::new(self, &history),
            reasoning_losses: ReasoningLosses::default(),
            count_offsets: run.count_offsets().clone(),
            compared_rows: HashMap::new(),
            report: Report::starting(&self.mix, &history),
            failures_in_a_row: 0,
            outages_in_a_row: 0,
        };
        let session = Session {
            job: self,
            upstreams,
            run,
            paid_in_flight: AtomicUsize::new(0),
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
            history: self.settings.history,
            sources: self.mix.counts().iter().map(|count| count.source.clone()).collect(),
            ..self.model.manifest.clone()
        }
    }
}

impl Session<'_> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drives `conversations` until they end or a grace period does. Meanwhile syncs the rows, reports progress and
    /// takes up the servers that come late.
    async fn supervise(
        &self,
        conversations: impl Future<Output = ()>,
        mut on_progress: impl FnMut(&Report) -> Option<Duration>,
    ) {
        let mut conversations = pin!(conversations);
        let mut late_servers = pin!(self.take_up_late_servers().then(|()| std::future::pending::<()>()));
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        let mut synced_at = Instant::now();
        let mut interrupted_at = None;
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {}
                () = &mut late_servers => {}
                () = &mut conversations => return,
            }
            if synced_at.elapsed() >= SYNC_INTERVAL {
                self.sync();
                synced_at = Instant::now();
            }
            let grace = on_progress(self.state().current_report());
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
        let mut report = self.state().current_report().clone();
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
        let synced = self.state().writer.sync();
        if let Err(error) = synced {
            self.stop(error.into());
        }
    }
}
