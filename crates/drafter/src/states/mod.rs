//! A run's hidden states on disk, in `hidden_states/`.
//!
//! A token's states depend on the tokens up to it, and on nothing else. So files are named and found by those
//! tokens, never by a row's place in the run, and rows that start alike share the files of their start.

mod file;
mod format_1;
mod index;
mod plan;

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
};

use half::bf16;
pub(crate) use plan::{Gap, MIN_SHARED_TOKENS, Planner};

use self::{
    file::{Context, StatesFile},
    index::Index,
};
use crate::{Error, Taps, Target, corpus::Document, error::Result, files};

/// Vectors for each token: the taps and the final state.
pub(crate) const SLOTS: usize = 4;
pub(crate) const IDS: &str = "token_ids";
pub(crate) const STATES: &str = "hidden_states";
/// The most tokens that are written to one file. It bounds both extraction's memory and what a crash loses.
pub(crate) const FILE_TOKENS: usize = 1024;
const HEADER_BYTES: usize = 400;

/// One run's folder of states.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub(crate) folder: PathBuf,
    taps: Taps,
    fingerprint: String,
    hidden: usize,
    file_mode: u32,
}

/// The files that a [`Store`] had at one time, and their tokens.
pub(crate) struct Inventory {
    store: Store,
    files: Vec<StatesFile>,
    /// Its holders are places in `files`.
    index: Index,
}

impl Store {
    pub(crate) fn new(run: &Path, target: &Target, taps: Taps, file_mode: u32) -> Self {
        let fingerprint = target.fingerprint.clone();
        Self { folder: run.join(STATES), taps, fingerprint, hidden: target.hidden, file_mode }
    }

    /// Numbers for each token.
    fn width(&self) -> usize {
        SLOTS * self.hidden
    }

    /// An upper bound on the disk that this many consecutive tokens take.
    pub(crate) fn bytes_for(&self, tokens: usize) -> u64 {
        // One byte more for each token pays for the headers after the first.
        let token_bytes = self.width() * size_of::<bf16>() + size_of::<i64>() + 1;
        (HEADER_BYTES + tokens * token_bytes) as u64
    }

    /// Keeps other jobs from writing while the result lives, and deletes what a killed one had half written.
    pub(crate) fn lock(&self) -> Result<File> {
        let lock = files::lock(&self.folder)?;
        for draft in self.list(files::DRAFT_EXTENSION)? {
            fs::remove_file(&draft).map_err(Error::writing(&draft))?;
        }
        Ok(lock)
    }

    /// Reads each file's label and ids. One that is damaged, or of another model or other taps, is an error.
    pub(crate) fn inventory(&self) -> Result<Inventory> {
        let mut inventory = Inventory { store: self.clone(), files: Vec::new(), index: Index::default() };
        let mut numbered = format_1::Files::default();
        for path in self.list("safetensors")? {
            let (file, context, ids) = StatesFile::open(&path, self)?;
            match context {
                Context::Hash(prefix) => inventory.add(file, prefix, ids),
                Context::Row(prefix) => numbered.add(file, prefix, ids),
            }
        }
        for (file, prefix, ids) in numbered.resolve() {
            inventory.add(file, prefix, ids);
        }
        Ok(inventory)
    }

    /// The paths of its own files with this extension, in order.
    fn list(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.folder);
        let paths = entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = match paths {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            paths => paths.map_err(|error| Error::read(&self.folder, error))?,
        };
        paths.retain(|path| file::stem(path).is_some() && path.extension() == Some(OsStr::new(extension)));
        paths.sort();
        Ok(paths)
    }
}

impl Inventory {
    fn add(&mut self, file: StatesFile, prefix: index::PrefixHash, ids: Vec<u32>) {
        self.index.insert(prefix, ids, self.files.len());
        self.files.push(file);
    }

    /// How many of a document's tokens have their states, from the first on.
    pub(crate) fn stored_tokens(&self, document: &Document) -> usize {
        index::held_from_start(&self.index.spans(&document.ids))
    }

    /// The states of a document at these positions, `[positions, 4, H]`.
    pub(crate) fn read(&self, document: &Document, positions: Range<usize>) -> Result<Vec<bf16>> {
        let mut states = Vec::with_capacity(positions.len() * self.store.width());
        let mut next = positions.start;
        for span in self.index.spans(&document.ids[..positions.end]) {
            if span.positions.contains(&next) {
                self.files[span.holder].read(&self.store, next..span.positions.end, &mut states)?;
                next = span.positions.end;
            }
        }
        if next < positions.end {
            let id = &document.id;
            let reason = format!("it lacks the states of row {id:?} from token {next}; extract them");
            return Err(Error::read(&self.store.folder, reason));
        }
        Ok(states)
    }
}
