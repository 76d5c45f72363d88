//! The run that captured turns go to. It is opened when it can be, and again when the model changes.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use lru::LruCache;

use super::SOURCE;
use crate::{
    Error, Failure, Manifest, Model, Row,
    counts::CountOffsets,
    folder::{self, Extensible, RecentLines, SYNC_INTERVAL, Writer, continuation},
    prompts::Shard,
};

/// How many runs one folder may hold, its own included.
const MAX_RUNS: usize = 1000;
/// The memory for the latest lines of sessions. One that is forgotten has its next line stored whole.
const SESSION_BYTES: usize = 32 << 20;
/// What a session takes of that beside its lines.
const ENTRY_BYTES: usize = 512;

pub(super) struct Store {
    folder: PathBuf,
    max_disk: Option<u64>,
    is_full: bool,
    offsets: CountOffsets,
    run: Option<OpenRun>,
}

struct OpenRun {
    writer: Writer,
    /// That of the model which it was opened for.
    manifest: Manifest,
    sessions: LruCache<SessionKey, RecentLines>,
    session_bytes: usize,
    /// When the first line was written that a power cut could lose.
    unsynced_since: Option<Instant>,
}

/// A line extends only one with the same key, so that a conversation's or a caller's lines can be deleted.
#[derive(PartialEq, Eq, Hash)]
struct SessionKey {
    is_failure: bool,
    conversation: String,
    caller: Option<String>,
}

impl Store {
    pub(super) fn new(folder: PathBuf, max_disk: Option<u64>) -> Self {
        Self { folder, max_disk, is_full: false, offsets: CountOffsets::default(), run: None }
    }

    pub(super) fn append_row(&mut self, model: &Model, mut row: Row) -> Result<(), Error> {
        self.offsets.admit(&mut row);
        let key = SessionKey {
            is_failure: false,
            conversation: row.conversation.clone(),
            caller: row.caller.clone(),
        };
        self.append(model, key, row)
    }

    pub(super) fn append_failure(&mut self, model: &Model, failure: Failure) -> Result<(), Error> {
        let conversation = failure.conversation.clone();
        let key = SessionKey { is_failure: true, conversation, caller: failure.caller.clone() };
        self.append(model, key, failure)
    }

    fn append(&mut self, model: &Model, key: SessionKey, item: impl Extensible) -> Result<(), Error> {
        self.open(model)?;
        let room = self.room()?;
        let run = self.run.as_mut().expect("it was just opened");
        if run.append(key, item, room)? {
            return Ok(());
        }
        let reason = format!(
            "{} has reached --capture-max-disk; move the folder away, or raise the limit",
            self.folder.display()
        );
        if !self.is_full {
            tracing::warn!("{reason}");
            self.is_full = true;
        }
        Err(Error::Refused(reason))
    }

    /// Measured each time, since another gateway may write in the folder, and its owner may delete from it.
    fn room(&self) -> Result<u64, Error> {
        let Some(max_disk) = self.max_disk else { return Ok(u64::MAX) };
        Ok(max_disk.saturating_sub(folder::size_with_continuations(&self.folder)?))
    }

    /// Opens a run that takes `model`'s turns, unless one is open.
    pub(super) fn open(&mut self, model: &Model) -> Result<(), Error> {
        if self.run.as_ref().is_some_and(|run| run.manifest == model.manifest && run.writer.is_in_place()) {
            return Ok(());
        }
        self.sync();
        self.run = None;
        self.is_full = false;
        self.run = Some(OpenRun {
            writer: open_first_that_fits(&self.folder, model)?,
            manifest: model.manifest.clone(),
            sessions: LruCache::unbounded(),
            session_bytes: 0,
            unsynced_since: None,
        });
        Ok(())
    }

    pub(super) fn sync_if_due(&mut self) {
        let unsynced_since = self.run.as_ref().and_then(|run| run.unsynced_since);
        if unsynced_since.is_some_and(|since| since.elapsed() >= SYNC_INTERVAL) {
            self.sync();
        }
    }

    pub(super) fn sync(&mut self) {
        let Some(run) = &mut self.run else { return };
        run.unsynced_since = None;
        if let Err(error) = run.writer.sync() {
            tracing::warn!("{error}");
        }
    }
}

impl OpenRun {
    /// Returns whether the line fitted in `room` bytes, and so was written.
    fn append(&mut self, key: SessionKey, item: impl Extensible, room: u64) -> Result<bool, Error> {
        let log = if key.is_failure { &mut self.writer.failures } else { &mut self.writer.rows };
        let encoded = log.encode(item, self.sessions.peek(&key).unwrap_or(&RecentLines::default()))?;
        if encoded.line.len() as u64 > room {
            return Ok(false);
        }
        log.append_line(&encoded.line)?;
        self.unsynced_since.get_or_insert_with(Instant::now);

        let earlier = self.sessions.pop(&key);
        self.session_bytes -= earlier.as_ref().map_or(0, bytes_of);
        let mut session = earlier.unwrap_or_default();
        session.remember(encoded);
        self.session_bytes += bytes_of(&session);
        self.sessions.put(key, session);
        while self.session_bytes > SESSION_BYTES
            && let Some((_, oldest)) = self.sessions.pop_lru()
        {
            self.session_bytes -= bytes_of(&oldest);
        }
        Ok(true)
    }
}

fn bytes_of(session: &RecentLines) -> usize {
    ENTRY_BYTES + session.bytes()
}

/// A run holds the rows of one model and template, from one writer. Where the folder's own run has others, the
/// rows go to a run inside it, which lies on the same volume and is as private.
fn open_first_that_fits(folder: &Path, model: &Model) -> Result<Writer, Error> {
    let manifest = Manifest { sources: vec![SOURCE.into()], ..model.manifest.clone() };
    let mut first_refusal = None;
    for number in 1..=MAX_RUNS {
        let path = if number == 1 { folder.into() } else { continuation(folder, number) };
        match Writer::open(&path, manifest.clone(), Shard::default()) {
            Ok((writer, _)) => {
                if let Some(refusal) = first_refusal {
                    tracing::warn!("going on in another run: {refusal}");
                }
                tracing::info!("capturing every turn, prompts included, in {}", path.display());
                return Ok(writer);
            }
            Err(refusal @ (Error::Refused(_) | Error::Read { .. })) => {
                _ = first_refusal.get_or_insert(refusal)
            }
            Err(error) => return Err(error),
        }
    }
    Err(first_refusal.expect("every run refused"))
}
