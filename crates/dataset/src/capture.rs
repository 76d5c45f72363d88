//! Records live turns as rows, off the threads that serve them.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
};

use truetoken_codec::{Message, Role};
use truetoken_turn::Record;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Model, folder::Writer, prompts::Shard, recording::Label, row::nests_too_deep};

const SOURCE: &str = "capture";
/// How many turns may wait for the disk. Past that they are dropped, since a client must never wait for it.
const BACKLOG: usize = 512;

/// A run that takes the turns of a gateway. Only its owner can read its files.
#[derive(Debug)]
pub struct Capture {
    /// `None` tells the writer to finish.
    queue: SyncSender<Option<Box<Record>>>,
    writer: Option<JoinHandle<()>>,
    missed: Arc<Missed>,
}

impl Capture {
    /// Starts a run in `folder`, or continues the one that is there.
    pub fn start(folder: &Path, model: Model) -> Result<Self, Error> {
        let manifest = crate::Manifest { sources: vec![SOURCE.into()], ..model.manifest.clone() };
        let (mut writer, _) = Writer::open(folder, manifest, Shard::default())?;
        let (queue, waiting) = mpsc::sync_channel::<Option<Box<Record>>>(BACKLOG);
        let missed = Arc::new(Missed::default());
        let write_all = {
            let missed = Arc::clone(&missed);
            move || {
                for record in waiting.iter().map_while(|record| record) {
                    if let Err(reason) = write(&mut writer, &model, *record) {
                        missed.note(&reason);
                    }
                }
                if let Err(error) = writer.rows.sync() {
                    tracing::warn!("{error}");
                }
            }
        };
        let writer =
            thread::Builder::new().name(SOURCE.into()).spawn(write_all).map_err(Error::writing(folder))?;
        Ok(Self { queue, writer: Some(writer), missed })
    }

    /// Queues a turn, and returns at once whatever the disk does.
    pub fn record(&self, record: &Record) {
        if self.queue.try_send(Some(record.clone().into())).is_err() {
            self.missed.note("the disk is too slow for the traffic");
        }
    }
}

/// Waits until every queued turn is on disk.
impl Drop for Capture {
    fn drop(&mut self) {
        _ = self.queue.send(None);
        _ = self.writer.take().map(JoinHandle::join);
    }
}

/// The reason for a failure is safe to log: it holds none of the turn's text.
fn write(writer: &mut Writer, model: &Model, record: Record) -> Result<(), String> {
    let messages = &record.conversation.messages;
    if record.model != model.name {
        return Err("the upstream now serves another model than the run's".into());
    } else if messages.iter().any(Message::has_media) {
        return Err("it has an image or other attachment, whose ids only the server knows".into());
    }
    let is_model = |message: &&Message| message.role == Role::Assistant;
    // Clients send no id for a conversation, but each of its requests opens alike.
    let mut opening = Xxh3::new();
    for message in messages.iter().take_while(|message| !is_model(message)) {
        opening.update(message.text().as_bytes());
    }
    let (conversation, turn) =
        (format!("{:016x}", opening.digest()), messages.iter().filter(is_model).count());
    let id = format!("{conversation}-{turn}-{:016x}", rand::random::<u64>());
    let row = model.row(record, Label { id, conversation, turn, source: SOURCE.into() });
    let row = row.map_err(|_| "the model's template or tokenizer does not accept it")?;
    if row.tools.iter().chain(&row.messages).chain(row.options.values()).any(nests_too_deep) {
        return Err("its JSON nests too deep to be read back".into());
    }
    writer.rows.append(&row).map_err(|error| error.to_string())
}

/// Counts the turns that were not recorded, and logs ever fewer of them.
#[derive(Debug, Default)]
struct Missed(AtomicU64);

impl Missed {
    fn note(&self, reason: &str) {
        let count = self.0.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            tracing::warn!("a turn was not captured ({count} so far): {reason}");
        }
    }
}
