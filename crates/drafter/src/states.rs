//! A run's hidden states on disk: `hidden_states/hs_{row}.safetensors`, in speculators' layout.
//!
//! A file has `token_ids` `[T]` and `hidden_states` `[T, 4, H]` in bf16: the three taps, then the stream before
//! the final norm. A row that starts like an earlier one stores only the rest, and its label names that row.

use std::path::{Path, PathBuf};

use half::bf16;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, Taps, Target,
    corpus::Document,
    error::Result,
    files,
    tensors::{self, Entry, TensorFile},
};

/// Vectors for each token: the taps and the final state.
pub(crate) const SLOTS: usize = 4;
pub(crate) const IDS: &str = "token_ids";
pub(crate) const STATES: &str = "hidden_states";
const LABEL: &str = "truetoken";
const FORMAT_VERSION: u32 = 1;
const HEADER_BYTES: usize = 400;
const REMEDY: &str = "delete it, or the whole hidden_states folder, and it is extracted again";

/// The first `tokens` of an earlier `row`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Prefix {
    pub(crate) row: usize,
    pub(crate) tokens: usize,
}

/// What a file says of itself, in its header's metadata.
#[derive(Serialize, Deserialize)]
struct Label {
    format_version: u32,
    target_fingerprint: String,
    taps: Taps,
    prefix: Option<Prefix>,
    /// XXH3 of the states' bytes.
    checksum: u64,
}

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) folder: PathBuf,
    pub(crate) taps: Taps,
    fingerprint: String,
    hidden: usize,
    file_mode: u32,
}

/// A file whose label and ids were checked.
struct Part {
    file: TensorFile,
    label: Label,
    /// The positions that it holds.
    start: usize,
    end: usize,
}

impl Store {
    pub(crate) fn new(run: &Path, target: &Target, taps: Taps, file_mode: u32) -> Self {
        let fingerprint = target.fingerprint.clone();
        Self { folder: run.join(STATES), taps, fingerprint, hidden: target.hidden, file_mode }
    }

    /// Numbers for each token.
    pub(crate) fn width(&self) -> usize {
        SLOTS * self.hidden
    }

    /// An upper bound on the size of a file of this many tokens.
    pub(crate) fn file_bytes(&self, tokens: usize) -> u64 {
        (HEADER_BYTES + tokens * (self.width() * size_of::<bf16>() + size_of::<i64>())) as u64
    }

    fn path(&self, row: usize) -> PathBuf {
        self.folder.join(format!("hs_{row}.safetensors"))
    }

    /// Whether the document's own file is there and long enough. One that holds something else is an error.
    pub(crate) fn has(&self, document: &Document) -> Result<bool> {
        Ok(self.path(document.row).exists()
            && self.part(document.row, &document.ids)?.end >= document.ids.len())
    }

    /// Stores the part that the document does not share, given the `states` of all its tokens.
    pub(crate) fn write(&self, document: &Document, states: &[f32]) -> Result<()> {
        let ids = &document.ids[document.own_start()..];
        let own = &states[document.own_start() * self.width()..];
        let states = Entry::bf16(STATES, &[ids.len(), SLOTS, self.hidden], own);
        let label = Label {
            format_version: FORMAT_VERSION,
            target_fingerprint: self.fingerprint.clone(),
            taps: self.taps,
            prefix: document.shared,
            checksum: xxh3_64(&states.bytes),
        };
        let entries = [Entry::integers(IDS, ids.iter().map(|&id| id.into())), states];
        files::replace(&self.path(document.row), self.file_mode, |out| {
            tensors::write(out, &[(LABEL, &serde_json::to_string(&label)?)], &entries)
        })
    }

    /// The states of all the document's tokens, `[T, 4, H]`.
    pub(crate) fn read(&self, document: &Document) -> Result<Vec<bf16>> {
        let mut states = vec![bf16::ZERO; document.ids.len() * self.width()];
        let mut wanted = Some(Prefix { row: document.row, tokens: document.ids.len() });
        while let Some(Prefix { row, tokens }) = wanted {
            let Part { file, label, start, end } = self.part(row, &document.ids[..tokens])?;
            if end < tokens {
                return Err(file.fault(format!("it ends at token {end}, and {tokens} are needed")).into());
            }
            if start < tokens {
                let bytes = file.require(STATES)?.bytes();
                if xxh3_64(bytes) != label.checksum {
                    return Err(file.fault("it is damaged (its checksum is wrong)").into());
                }
                let place = &mut states[start * self.width()..tokens * self.width()];
                for (value, &pair) in place.iter_mut().zip(bytes.as_chunks().0) {
                    *value = bf16::from_le_bytes(pair);
                }
            }
            wanted = label.prefix.map(|prefix| Prefix { tokens: prefix.tokens.min(tokens), ..prefix });
        }
        Ok(states)
    }

    /// Opens a row's file, which must agree with `ids` as far as both go.
    fn part(&self, row: usize, ids: &[u32]) -> Result<Part> {
        let file = TensorFile::open(&self.path(row), REMEDY)?;
        let label = self.label(&file, row)?;
        let stored = file.require(IDS)?.integers()?;
        let start = label.prefix.map_or(0, |prefix| prefix.tokens);
        if !stored.iter().zip(ids.iter().skip(start)).all(|(&stored, &id)| stored == i64::from(id)) {
            return Err(file.fault(format!("it holds other tokens than row {row} of the run")).into());
        }
        file.require(STATES)?.shaped(&[stored.len(), SLOTS, self.hidden])?;
        Ok(Part { file, label, start, end: start.saturating_add(stored.len()) })
    }

    fn label(&self, file: &TensorFile, row: usize) -> Result<Label> {
        let text =
            file.note(LABEL).ok_or_else(|| file.fault("it does not say which model and taps it is from"))?;
        let label: Label = serde_json::from_str(text)
            .map_err(|error| file.fault(format!("its label is damaged ({error})")))?;
        if label.format_version > FORMAT_VERSION {
            Err(Error::read(&self.path(row), "a later release wrote it; upgrade"))
        } else if label.target_fingerprint != self.fingerprint {
            Err(file.fault("it holds the states of another model").into())
        } else if label.taps != self.taps {
            Err(file.fault(format!("it holds taps {:?}, not {:?}", label.taps, self.taps)).into())
        } else if label.prefix.is_some_and(|prefix| prefix.row >= row) {
            Err(file.fault("its prefix is in no earlier row").into())
        } else {
            Ok(label)
        }
    }
}
