//! One file of states, with speculators' tensors: `token_ids` `[T]`, and `hidden_states` `[T, 4, H]` in bf16, which
//! are the three taps and then the stream before the final norm.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use half::bf16;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{IDS, SLOTS, STATES, Store, format_1, index::PrefixHash};
use crate::{
    Error, Taps,
    error::Result,
    files,
    tensors::{self, Entry, TensorFile},
};

const NAME_PREFIX: &str = "hs_";
const LABEL: &str = "truetoken";
const FORMAT_VERSION: u32 = 2;
const REMEDY: &str = "delete it, or the whole hidden_states folder, and it is extracted again";

/// What a file says of itself, in its header's metadata.
#[derive(Serialize, Deserialize)]
struct Label {
    format_version: u32,
    target_fingerprint: String,
    taps: Taps,
    /// The position of its first token.
    #[serde(default)]
    start: usize,
    #[serde(default)]
    prefix_hash: PrefixHash,
    /// Format 1 has this in place of the two above.
    #[serde(default, skip_serializing)]
    prefix: Option<format_1::Prefix>,
    /// XXH3 of the states' bytes.
    checksum: u64,
}

/// How a file names the tokens before its own.
pub(super) enum Context {
    Hash(PrefixHash),
    Row(Option<format_1::Prefix>),
}

/// A file whose label was checked. It is not kept open, as a run may have millions.
pub(super) struct StatesFile {
    pub(super) path: PathBuf,
    pub(super) positions: Range<usize>,
    checksum: u64,
    /// Many rows may read one file, and its checksum is computed for the first.
    is_verified: AtomicBool,
}

/// What tells a file of states from the others, or `None` if this is no such file's name.
pub(super) fn stem(path: &Path) -> Option<&str> {
    path.file_stem()?.to_str()?.strip_prefix(NAME_PREFIX)
}

impl Store {
    /// Stores the `states` of the tokens from `start` to the end of `ids`. The caller holds the lock.
    pub(crate) fn write(&self, ids: &[u32], start: usize, states: &[f32]) -> Result<()> {
        let (before, own) = ids.split_at(start);
        let prefix_hash = PrefixHash::of(before);
        let states = Entry::bf16(STATES, &[own.len(), SLOTS, self.hidden], states);
        let label = Label {
            format_version: FORMAT_VERSION,
            target_fingerprint: self.fingerprint.clone(),
            taps: self.taps,
            start,
            prefix_hash,
            prefix: None,
            checksum: xxh3_64(&states.bytes),
        };
        let entries = [Entry::integers(IDS, own.iter().map(|&id| id.into())), states];
        let name = format!("{NAME_PREFIX}{:016x}.safetensors", prefix_hash.extended(own).0);
        files::replace(&self.folder.join(name), self.file_mode, |out| {
            tensors::write(out, &[(LABEL, &serde_json::to_string(&label)?)], &entries)
        })
    }
}

impl StatesFile {
    /// Also gives what comes before its tokens, and their ids.
    pub(super) fn open(path: &Path, store: &Store) -> Result<(Self, Context, Vec<u32>)> {
        let file = TensorFile::open(path, REMEDY)?;
        let label = read_label(&file, path, store)?;
        let ids =
            file.require(IDS)?.integers()?.into_iter().map(u32::try_from).collect::<Result<Vec<_>, _>>();
        let ids = ids.map_err(|_| file.fault("it is damaged (a token id is out of range)"))?;

        let start = label.prefix.map_or(label.start, |prefix| prefix.tokens);
        let opened = Self {
            path: path.into(),
            positions: start..start.saturating_add(ids.len()),
            checksum: label.checksum,
            is_verified: AtomicBool::new(false),
        };
        opened.states(&file, store)?;
        let context = match label.format_version {
            1 => Context::Row(label.prefix),
            _ => Context::Hash(label.prefix_hash),
        };
        Ok((opened, context, ids))
    }

    /// Appends the states at these positions to `states`.
    pub(super) fn read(&self, store: &Store, positions: Range<usize>, states: &mut Vec<bf16>) -> Result<()> {
        let file = TensorFile::open(&self.path, REMEDY)?;
        let bytes = self.states(&file, store)?;
        if positions.start < self.positions.start || positions.end > self.positions.end {
            return Err(file.fault("it is damaged (its label has a wrong position)").into());
        }
        if !self.is_verified.load(Ordering::Relaxed) && xxh3_64(bytes) != self.checksum {
            return Err(file.fault("it is damaged (its checksum is wrong)").into());
        }
        self.is_verified.store(true, Ordering::Relaxed);

        let skipped = (positions.start - self.positions.start) * store.width();
        let wanted = &bytes.as_chunks().0[skipped..][..positions.len() * store.width()];
        states.extend(wanted.iter().copied().map(bf16::from_le_bytes));
        Ok(())
    }

    /// The bytes of its states, if they have the right shape and type.
    fn states<'a>(&self, file: &'a TensorFile, store: &Store) -> Result<&'a [u8]> {
        let states = file.require(STATES)?.shaped(&[self.positions.len(), SLOTS, store.hidden])?;
        if states.dtype() != Dtype::BF16 {
            return Err(file.fault("its states are not bf16").into());
        }
        Ok(states.bytes())
    }
}

fn read_label(file: &TensorFile, path: &Path, store: &Store) -> Result<Label> {
    let text =
        file.note(LABEL).ok_or_else(|| file.fault("it does not say which model and taps it is from"))?;
    let label: Label =
        serde_json::from_str(text).map_err(|error| file.fault(format!("its label is damaged ({error})")))?;
    if label.format_version > FORMAT_VERSION {
        Err(Error::read(path, "a later release wrote it; upgrade"))
    } else if label.target_fingerprint != store.fingerprint {
        Err(file.fault("it holds the states of another model").into())
    } else if label.taps != store.taps {
        Err(file.fault(format!("it holds taps {:?}, not {:?}", label.taps, store.taps)).into())
    } else {
        Ok(label)
    }
}
