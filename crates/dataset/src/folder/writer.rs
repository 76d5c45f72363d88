//! Appends to a run, as the only writer of its shard.

use std::{
    fs::{DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use serde::Serialize;

use super::{Extensible, FAILURES, Manifest, ROWS, RecentLines, Run, extension::Encoded, file_options, list};
use crate::{Error, prompts::Shard};

/// How long a line may wait for [`Writer::sync`], and so be lost to a power cut.
pub(crate) const SYNC_INTERVAL: Duration = Duration::from_secs(5);
/// Held for a moment while a writer starts, since the shards of a job array all do so at once.
const START_LOCK: &str = ".lock";
const CAPTURE_LOCK_TRIES: u32 = 20;
const CAPTURE_LOCK_PAUSE: Duration = Duration::from_millis(50);

/// One shard's files, locked until it is dropped. The system frees the lock of a process that was killed.
pub(crate) struct Writer {
    pub(crate) rows: Log,
    pub(crate) failures: Log,
}

impl Writer {
    /// Starts a run in `folder`, or joins the one that is there if `wanted` agrees with it.
    pub(crate) fn open(folder: &Path, wanted: Manifest, shard: Shard) -> Result<(Self, Run), Error> {
        let is_private = wanted.is_captured();
        create_folder(folder, is_private)?;
        let _starting = lock_for_start(folder, is_private)?;

        let manifest = wanted.continuing(folder)?;
        let name = format!("{}-of-{}.jsonl", shard.index, shard.count);
        refuse_rivals(folder, &name)?;
        manifest.write(folder)?;
        let rows = Log::open_in(&folder.join(ROWS), &name, is_private)?;
        let failures = Log::open_in(&folder.join(FAILURES), &name, is_private)?;
        Ok((Self { rows, failures }, Run::read(folder)?))
    }

    /// Whether its files are where and as it left them. Someone who frees a full disk may move, delete or empty them.
    pub(crate) fn is_in_place(&self) -> bool {
        self.rows.is_in_place() && self.failures.is_in_place()
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.rows.sync()?;
        self.failures.sync()
    }
}

fn create_folder(path: &Path, is_private: bool) -> Result<(), Error> {
    let mode = if is_private { 0o700 } else { 0o777 };
    DirBuilder::new().recursive(true).mode(mode).create(path).map_err(Error::writing(path))
}

/// Waits for other writers to have started. A capture waits only a moment, since it has other runs to go to.
fn lock_for_start(folder: &Path, is_capture: bool) -> Result<File, Error> {
    let path = folder.join(START_LOCK);
    let file = file_options(is_capture).create(true).open(&path).map_err(Error::writing(&path))?;
    if !is_capture {
        file.lock().map_err(Error::writing(&path))?;
        return Ok(file);
    }
    for _ in 0..CAPTURE_LOCK_TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => thread::sleep(CAPTURE_LOCK_PAUSE),
            Err(TryLockError::Error(cause)) => return Err(Error::Write { path, cause }),
        }
    }
    Err(Error::Refused(format!("another process holds {}", path.display())))
}

/// The `N.jsonl` of `I-of-N.jsonl`.
fn shard_count(name: &str) -> Option<&str> {
    name.split_once('-').map(|(_, count)| count)
}

/// Fails if a live writer may write the same rows as `name`'s. Only shards of one count are disjoint.
fn refuse_rivals(folder: &Path, name: &str) -> Result<(), Error> {
    for path in list(&folder.join(ROWS))? {
        let other = path.file_name().unwrap_or_default().to_string_lossy();
        if other != name && shard_count(&other) == shard_count(name) {
            continue;
        }
        let file = File::open(&path).map_err(|error| Error::read(&path, error))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
            return Err(Error::Refused(format!(
                "another process is writing {}; let it finish, or give each its own folder or --shard",
                path.display()
            )));
        }
    }
    Ok(())
}

/// An append-only file of JSON lines.
pub(crate) struct Log {
    path: PathBuf,
    file: File,
    /// The length of the lines that were written whole.
    committed: u64,
}

impl Log {
    fn open_in(folder: &Path, name: &str, is_private: bool) -> Result<Self, Error> {
        create_folder(folder, is_private)?;
        let path = folder.join(name);
        Self::open(&path, is_private).map_err(Error::writing(&path))
    }

    fn open(path: &Path, is_private: bool) -> io::Result<Self> {
        let file = file_options(is_private).create(true).open(path)?;
        file.try_lock()?;
        if is_private {
            // It may be left from a run that was not.
            file.set_permissions(Permissions::from_mode(0o600))?;
        }
        let committed = committed_length(&file)?;
        file.set_len(committed)?;
        Ok(Self { path: path.into(), file, committed })
    }

    /// Appends `value` whole.
    pub(crate) fn append(&mut self, value: &impl Serialize) -> Result<(), Error> {
        let mut line = serde_json::to_vec(value).map_err(|cause| self.error(cause))?;
        line.push(b'\n');
        self.append_line(&line)
    }

    /// The line for `item`, which may extend one of this file's `recent` lines.
    pub(crate) fn encode(&self, item: impl Extensible, recent: &RecentLines) -> Result<Encoded, Error> {
        recent.encode(item).map_err(|cause| self.error(cause))
    }

    /// Hands the line to the system before it returns, so that only a power cut can lose it.
    pub(crate) fn append_line(&mut self, line: &[u8]) -> Result<(), Error> {
        if let Err(cause) = self.file.write_all_at(line, self.committed) {
            // If this fails too, what is left has no newline, and the next line or writer replaces it.
            _ = self.file.set_len(self.committed);
            return Err(self.error(cause));
        }
        self.committed += line.len() as u64;
        Ok(())
    }

    fn is_in_place(&self) -> bool {
        let (Ok(found), Ok(ours)) = (self.path.metadata(), self.file.metadata()) else { return false };
        found.dev() == ours.dev() && found.ino() == ours.ino() && ours.len() == self.committed
    }

    fn sync(&self) -> Result<(), Error> {
        self.file.sync_data().map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: impl Into<io::Error>) -> Error {
        Error::Write { path: self.path.clone(), cause: cause.into() }
    }
}

/// Where the file's last newline ends.
fn committed_length(file: &File) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    let mut block = [0; 1 << 13];
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(newline) = block.iter().rposition(|&byte| byte == b'\n') {
            return Ok(start + newline as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
