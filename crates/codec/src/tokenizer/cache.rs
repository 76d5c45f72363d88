//! The ids of the stretches between markers in recent prompts. An agent sends nearly all of them again each turn.

use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;

/// About eight million tokens, with their text.
const CAPACITY_BYTES: usize = 64 << 20;
/// What an entry costs beside its text and ids.
const ENTRY_BYTES: usize = 112;
/// A shorter stretch is encoded as fast as it is found. A longer one would push out too many others.
const WORTH_KEEPING: std::ops::Range<usize> = 48..CAPACITY_BYTES / 32;

pub(crate) struct StretchCache(Mutex<Entries>);

struct Entries {
    ids: LruCache<Box<str>, Box<[u32]>, foldhash::fast::RandomState>,
    bytes: usize,
}

impl Default for StretchCache {
    fn default() -> Self {
        Self(Mutex::new(Entries { ids: LruCache::unbounded_with_hasher(Default::default()), bytes: 0 }))
    }
}

impl StretchCache {
    /// Appends the ids of `stretch`, with `encode` unless they are known.
    pub(super) fn append(&self, stretch: &str, ids: &mut Vec<u32>, encode: impl FnOnce(&mut Vec<u32>)) {
        if !WORTH_KEEPING.contains(&stretch.len()) {
            return encode(ids);
        }
        if let Some(known) = self.entries().ids.get(stretch) {
            return ids.extend_from_slice(known);
        }
        let start = ids.len();
        encode(ids);
        self.keep(stretch.into(), ids[start..].into());
    }

    fn keep(&self, stretch: Box<str>, ids: Box<[u32]>) {
        let mut entries = self.entries();
        entries.bytes += cost(&stretch, &ids);
        // Another thread may have kept the same stretch meanwhile.
        if let Some((stretch, ids)) = entries.ids.push(stretch, ids) {
            entries.bytes -= cost(&stretch, &ids);
        }
        while entries.bytes > CAPACITY_BYTES
            && let Some((stretch, ids)) = entries.ids.pop_lru()
        {
            entries.bytes -= cost(&stretch, &ids);
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The memory that an entry takes.
fn cost(stretch: &str, ids: &[u32]) -> usize {
    ENTRY_BYTES + stretch.len() + size_of_val(ids)
}
