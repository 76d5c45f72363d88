//! Records live turns as rows, off the threads that serve them. Nothing here can fail or delay a turn.

mod slot;
mod store;
mod turn;

use std::{
    mem,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use self::{
    slot::ExpectedModel,
    store::Store,
    turn::{Outcome, QueuedTurn},
};
pub use self::{slot::ModelSlot, turn::LiveTurn};

const SOURCE: &str = "capture";
/// How many turns may wait for the disk. Past that they are dropped, since a client must never wait for it.
const BACKLOG: usize = 512;
/// How often an idle writer looks for lines to sync.
const IDLE_TICK: Duration = Duration::from_secs(1);

/// A folder that takes the turns of a gateway. Only its owner can read its files.
#[derive(Debug)]
pub struct Capture {
    queue: SyncSender<Task>,
    writer: Option<JoinHandle<()>>,
    /// The model of the turns that end now.
    model: Mutex<Arc<ExpectedModel>>,
    unrecorded: Arc<Unrecorded>,
}

enum Task {
    /// Open the run before the first turn, so that trouble shows in the log at once.
    Open(Arc<ExpectedModel>),
    Write(Arc<ExpectedModel>, Box<QueuedTurn>),
    Finish,
}

impl Capture {
    /// Will start a run in `folder`, or continue the one that is there, once it has a model.
    ///
    /// Turns that would take the folder's rows and failures past `max_disk` bytes are not recorded.
    pub fn start(folder: PathBuf, max_disk: Option<u64>) -> Self {
        let (queue, tasks) = mpsc::sync_channel(BACKLOG);
        let unrecorded = Arc::new(Unrecorded::default());
        let shared = Arc::clone(&unrecorded);
        // Without the thread, every turn counts as unrecorded.
        let writer = thread::Builder::new()
            .name(SOURCE.into())
            .spawn(move || work(&tasks, Store::new(folder, max_disk), &shared));
        let no_model = ExpectedModel::default();
        no_model.stop_waiting();
        Self { queue, writer: writer.ok(), model: Mutex::new(no_model.into()), unrecorded }
    }

    /// Takes the turns from now on for those of the model that will be put in the slot.
    pub fn expect_model(&self) -> ModelSlot {
        let model = Arc::new(ExpectedModel::default());
        let earlier = mem::replace(&mut *self.model.lock().expect("no holder panics"), Arc::clone(&model));
        earlier.stop_waiting();
        _ = self.queue.try_send(Task::Open(Arc::clone(&model)));
        ModelSlot(model)
    }

    /// Queues a turn, and returns at once whatever the disk does.
    pub fn record(&self, turn: LiveTurn<'_>) {
        if self.queue.try_send(Task::Write(self.current_model(), Box::new(turn.into()))).is_err() {
            self.unrecorded.count("too many turns wait for the disk, or for the model's files");
        }
    }

    /// How many turns were given to [`Capture::record`], and will never be stored.
    pub fn unrecorded_turns(&self) -> u64 {
        self.unrecorded.0.load(Ordering::Relaxed)
    }

    fn current_model(&self) -> Arc<ExpectedModel> {
        Arc::clone(&self.model.lock().expect("no holder panics"))
    }
}

/// Waits until every queued turn is on disk.
impl Drop for Capture {
    fn drop(&mut self) {
        self.current_model().stop_waiting();
        _ = self.queue.send(Task::Finish);
        if let Some(writer) = self.writer.take() {
            _ = writer.join();
        }
        let unrecorded = self.unrecorded_turns();
        if unrecorded > 0 {
            tracing::warn!("turns that were not captured: {unrecorded}");
        }
    }
}

fn work(tasks: &Receiver<Task>, mut store: Store, unrecorded: &Unrecorded) {
    loop {
        match tasks.recv_timeout(IDLE_TICK) {
            Ok(Task::Open(model)) => {
                if let Ok(model) = model.wait()
                    && let Err(error) = store.open(&model)
                {
                    tracing::warn!("serving without capture for now: {error}");
                }
            }
            Ok(Task::Write(model, turn)) => {
                if let Err(reason) = write(&mut store, &model, *turn) {
                    unrecorded.count(&reason);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Task::Finish) | Err(RecvTimeoutError::Disconnected) => break,
        }
        store.sync_if_due();
    }
    store.sync();
}

/// The reason for an error is safe to log: it holds none of the turn's text.
fn write(store: &mut Store, model: &ExpectedModel, turn: QueuedTurn) -> Result<(), String> {
    let model = model.wait()?;
    let written = match turn.outcome {
        Outcome::Delivered(record) => store.append_row(&model, turn.stamp.row(&model, *record)?),
        Outcome::Failed(error, asked) => store.append_failure(&model, turn.stamp.failure(*error, &asked)?),
    };
    written.map_err(|error| error.to_string())
}

/// Counts the turns that were not recorded, and logs ever fewer of them.
#[derive(Debug, Default)]
struct Unrecorded(AtomicU64);

impl Unrecorded {
    fn count(&self, reason: &str) {
        let count = self.0.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            tracing::warn!("a turn was not captured ({count} so far): {reason}");
        }
    }
}
