//! Records live turns as rows, off the threads that serve them. Nothing here can fail or delay a turn.

mod slot;
mod store;

use std::{
    mem,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread::{self, JoinHandle},
};

use truetoken_codec::{Message, Role};
use truetoken_turn::Record;
use xxhash_rust::xxh3::Xxh3;

pub use self::slot::ModelSlot;
use self::{slot::ExpectedModel, store::Store};
use crate::{Model, Row, recording::Label, row::nests_too_deep};

const SOURCE: &str = "capture";
/// How many turns may wait for the disk. Past that they are dropped, since a client must never wait for it.
const BACKLOG: usize = 512;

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
    Write(Arc<ExpectedModel>, Box<Record>),
    Finish,
}

impl Capture {
    /// Will start a run in `folder`, or continue the one that is there, once it has a model.
    pub fn start(folder: PathBuf) -> Self {
        let (queue, tasks) = mpsc::sync_channel(BACKLOG);
        let unrecorded = Arc::new(Unrecorded::default());
        let shared = Arc::clone(&unrecorded);
        // Without the thread, every turn counts as unrecorded.
        let writer = thread::Builder::new()
            .name(SOURCE.into())
            .spawn(move || work(&tasks, Store::new(folder), &shared));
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
    pub fn record(&self, record: &Record) {
        if self.queue.try_send(Task::Write(self.current_model(), record.clone().into())).is_err() {
            self.unrecorded.count("too many turns wait for the disk, or for the model's files");
        }
    }

    /// How many turns were given to [`Capture::record`], and will never be rows.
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
    for task in tasks {
        match task {
            Task::Open(model) => {
                if let Ok(model) = model.wait()
                    && let Err(error) = store.open(&model)
                {
                    tracing::warn!("serving without capture for now: {error}");
                }
            }
            Task::Write(model, record) => {
                if let Err(reason) = write(&mut store, &model, *record) {
                    unrecorded.count(&reason);
                }
            }
            Task::Finish => break,
        }
    }
    store.close();
}

/// The reason for a failure is safe to log: it holds none of the turn's text.
fn write(store: &mut Store, model: &ExpectedModel, record: Record) -> Result<(), String> {
    let model = model.wait()?;
    let row = row_of(&model, record)?;
    store.append(&model, &row).map_err(|error| error.to_string())
}

fn row_of(model: &Model, record: Record) -> Result<Row, &'static str> {
    if record.model != model.name {
        return Err("another model than the run's wrote it");
    }
    if record.conversation.messages.iter().any(Message::has_media) {
        return Err("it has an image or other attachment, whose ids only the server knows");
    }
    let label = label_of(&record.conversation.messages);
    let row = model.row(record, label).map_err(|_| "the model's template or tokenizer does not accept it")?;
    if row.tools.iter().chain(&row.messages).chain(row.options.values()).any(nests_too_deep) {
        return Err("its JSON nests too deep to be read back");
    }
    Ok(row)
}

fn label_of(messages: &[Message]) -> Label {
    // Clients send no id for a conversation, but each of its requests opens alike.
    let mut opening = Xxh3::new();
    for message in messages.iter().take_while(|message| message.role != Role::Assistant) {
        opening.update(message.text().as_bytes());
    }
    let conversation = format!("{:016x}", opening.digest());
    let turn = messages.iter().filter(|message| message.role == Role::Assistant).count();
    let id = format!("{conversation}-{turn}-{:016x}", rand::random::<u64>());
    Label { id, conversation, turn, source: SOURCE.into() }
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
