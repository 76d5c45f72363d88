//! The run folder: `manifest.json`, and append-only `rows/*.jsonl` and `failures/*.jsonl`.
//!
//! The newline commits a row. Readers take no lock and ignore a torn tail, so they may run beside a writer.

mod extension;
mod lines;
mod manifest;
mod resolver;
mod writer;

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, PoisonError},
};

pub(crate) use extension::{Content, Extensible, Extension, RecentLines};
pub(crate) use lines::{Lines, Place};
pub use manifest::Manifest;
use resolver::Resolver;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
pub(crate) use writer::{SYNC_INTERVAL, Writer};

use crate::{
    Error, Failure, Origin, Row,
    counts::{CountFields, CountOffsets},
};

const ROWS: &str = "rows";
const FAILURES: &str = "failures";
const CONTINUATION_PREFIX: &str = "capture-";

/// A run folder, open for reading.
///
/// ```no_run
/// let run = truetoken_dataset::Run::open("run".as_ref())?;
/// for row in run.rows() {
///     println!("{} tokens", row?.input_ids.len());
/// }
/// # Ok::<(), truetoken_dataset::Error>(())
/// ```
#[derive(Debug)]
pub struct Run {
    path: PathBuf,
    manifest: Manifest,
    files: Vec<PathBuf>,
    resolver: Mutex<Resolver>,
    count_offsets: OnceLock<CountOffsets>,
}

impl Run {
    /// Reads the manifest and lists the files of rows.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let run = Self::read(path)?;
        for inner in (2..).map(|number| continuation(path, number)).take_while(|inner| inner.is_dir()) {
            tracing::warn!("{} is a run of its own, and is read only if it is named", inner.display());
        }
        Ok(run)
    }

    fn read(path: &Path) -> Result<Self, Error> {
        let Some(manifest) = Manifest::read(path)? else {
            let reason = "it has no manifest.json; name a folder that `generate` or `serve --capture` wrote";
            return Err(Error::read(path, reason));
        };
        Ok(Self {
            path: path.into(),
            manifest,
            files: list(&path.join(ROWS))?,
            resolver: Mutex::default(),
            count_offsets: OnceLock::new(),
        })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What all of its rows have in common.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Every row, as a stream: file by file, in the order written. A damaged line is an error, and the rest follow.
    ///
    /// Each is whole, however it is stored, and its counts are judged on the evidence of the whole run.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row, Error>> + '_ {
        self.placed_rows().map(|placed| placed.map(|(_, row)| row))
    }

    pub(crate) fn placed_rows(&self) -> impl Iterator<Item = Result<(Place, Row), Error>> + '_ {
        Lines::new(&self.files).map(|line| {
            let (place, row) = line?;
            Ok((place, self.complete(place, row)?))
        })
    }

    /// The row that was parsed at `place`, as readers get it.
    fn complete(&self, place: Place, mut row: Row) -> Result<Row, Error> {
        self.resolver.lock().unwrap_or_else(PoisonError::into_inner).make_whole(
            &self.files,
            place,
            &mut row,
        )?;
        if let Some(reason) = row.malformation() {
            return Err(place.damaged(&self.files, reason));
        }
        if row.origin == Origin::Rebuilt {
            self.count_offsets().judge(&mut row);
        }
        Ok(row)
    }

    /// What all of its rows show of how their providers count.
    pub(crate) fn count_offsets(&self) -> &CountOffsets {
        self.count_offsets.get_or_init(|| {
            let mut offsets = CountOffsets::default();
            for comparison in self.skim::<CountFields>().flatten().filter_map(|(_, row)| row.compare()) {
                offsets.observe(&comparison);
            }
            offsets
        })
    }

    /// The last failure that `is_wanted`, whole. `is_wanted` must not look at its messages or tools.
    pub(crate) fn last_failure(
        &self,
        is_wanted: impl Fn(&Failure) -> bool,
    ) -> Result<Option<Failure>, Error> {
        let files = self.failure_files()?;
        let wanted = Lines::new(&files).flatten().filter(|(_, failure)| is_wanted(failure));
        let Some((place, mut failure)) = wanted.last() else { return Ok(None) };
        Resolver::default().make_whole(&files, place, &mut failure)?;
        Ok(Some(failure))
    }

    /// Only the fields that `T` names, which is several times as fast as whole rows.
    pub(crate) fn skim<T: DeserializeOwned>(&self) -> Lines<'_, T> {
        Lines::new(&self.files)
    }

    pub(crate) fn failure_files(&self) -> Result<Vec<PathBuf>, Error> {
        list(&self.path.join(FAILURES))
    }

    pub(crate) fn row_at(&self, place: Place) -> Result<Row, Error> {
        self.complete(place, lines::read_at(&self.files, place)?)
    }

    /// Whether a file at `path` would be taken for rows of this run.
    pub(crate) fn would_read(&self, path: &Path) -> bool {
        let rows = self.path.join(ROWS).canonicalize();
        rows.is_ok_and(|rows| folder_of(path).canonicalize().is_ok_and(|folder| folder == rows))
    }

    /// Whether `path` holds a run, and so no prompts.
    pub(crate) fn is_at(path: &Path) -> bool {
        path.join(manifest::NAME).is_file() && path.join(ROWS).is_dir()
    }
}

/// The run of this number, from 2, in which a capture goes on when the one in `folder` cannot take its rows.
pub(crate) fn continuation(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("{CONTINUATION_PREFIX}{number}"))
}

/// The bytes of the rows and failures in `folder`, and in each [`continuation`] of it.
pub(crate) fn size_with_continuations(folder: &Path) -> Result<u64, Error> {
    let mut runs = vec![folder.to_owned()];
    for entry in folder.read_dir().map_err(|error| Error::read(folder, error))?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(CONTINUATION_PREFIX) && entry.path().is_dir() {
            runs.push(entry.path());
        }
    }
    let mut size = 0;
    for run in runs {
        let files = [list(&run.join(ROWS))?, list(&run.join(FAILURES))?].concat();
        size += files.iter().flat_map(|file| file.metadata()).map(|metadata| metadata.len()).sum::<u64>();
    }
    Ok(size)
}

/// The JSON Lines files of a folder, by name.
fn list(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = match entries {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries.map_err(|error| Error::read(folder, error))?,
    };
    files.retain(|file| file.extension().is_some_and(|extension| extension == "jsonl") && !is_hidden(file));
    files.sort();
    Ok(files)
}

/// Copying from macOS leaves a hidden `._NAME` beside each file.
fn is_hidden(file: &Path) -> bool {
    file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Whether a file of rows is empty, and no writer is about to fill it.
fn is_abandoned(path: &Path) -> bool {
    let is_empty = path.metadata().is_ok_and(|metadata| metadata.len() == 0);
    is_empty && File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
}

/// A hidden file beside `path`, to be filled and then [`commit`]ted. A private one is for its owner alone.
pub(crate) fn draft_of(path: &Path, is_private: bool) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .make_in(folder_of(path), |name| file_options(is_private).create_new(true).open(name))
}

/// Puts a draft in the place of `path`, so that a crash leaves the old file or the new one.
pub(crate) fn commit(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|error| error.error)
}

fn file_options(is_private: bool) -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(if is_private { 0o600 } else { 0o666 });
    options
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
