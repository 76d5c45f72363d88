//! The table of tokens, from id to bytes and back.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// Far above any model's vocabulary, and low enough that a damaged id cannot exhaust memory.
const MAX_ID: u32 = 1 << 24;

/// Every token's bytes, in one allocation.
#[derive(Default)]
pub(super) struct Vocabulary {
    arena: Vec<u8>,
    by_id: Vec<Option<Span>>,
    by_bytes: HashTable<(Span, u32)>,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    fn of(self, arena: &[u8]) -> &[u8] {
        &arena[self.start as usize..self.end as usize]
    }
}

impl Vocabulary {
    /// Adds a token that decodes to these bytes, but that [`Self::id`] does not find.
    pub(super) fn add_hidden(&mut self, id: u32, bytes: &[u8]) -> Result<(), String> {
        self.store(id, bytes).map(drop)
    }

    /// Adds a token that ordinary text may become.
    pub(super) fn add(&mut self, id: u32, bytes: &[u8]) -> Result<(), String> {
        let span = self.store(id, bytes)?;
        let hash = |(span, _): &(Span, u32)| self.hasher.hash_one(span.of(&self.arena));
        self.by_bytes.insert_unique(hash(&(span, id)), (span, id), hash);
        Ok(())
    }

    fn store(&mut self, id: u32, bytes: &[u8]) -> Result<Span, String> {
        if id >= MAX_ID {
            return Err(format!("the id {id} is above the limit of {MAX_ID}"));
        }
        let end =
            u32::try_from(self.arena.len() + bytes.len()).map_err(|_| "its tokens take more than 4 GiB")?;
        let span = Span { start: self.arena.len() as u32, end };
        self.arena.extend_from_slice(bytes);
        self.by_id.resize(self.by_id.len().max(id as usize + 1), None);
        self.by_id[id as usize] = Some(span);
        Ok(span)
    }

    pub(super) fn bytes(&self, id: u32) -> Option<&[u8]> {
        Some((*self.by_id.get(id as usize)?)?.of(&self.arena))
    }

    pub(super) fn id(&self, bytes: &[u8]) -> Option<u32> {
        let found =
            self.by_bytes.find(self.hasher.hash_one(bytes), |(span, _)| span.of(&self.arena) == bytes);
        found.map(|&(_, id)| id)
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }
}
