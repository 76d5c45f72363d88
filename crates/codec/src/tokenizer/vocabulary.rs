//! The table of tokens, from id to bytes and back.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// Far above any model's vocabulary, and low enough that a damaged id cannot exhaust memory.
const MAX_ID: u32 = 1 << 24;

/// Every token's bytes, in one allocation.
pub(super) struct Vocabulary {
    arena: Vec<u8>,
    by_id: Vec<Option<Span>>,
    by_bytes: HashTable<Entry>,
    /// Tokens of two bytes, which every merge starts by looking up.
    pairs: Vec<[Option<u32>; 256]>,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
}

/// Most tokens fit in their key, so finding one touches no other memory.
#[derive(Clone, Copy)]
struct Entry {
    key: u64,
    length: u32,
    id: u32,
}

/// With their length, this tells apart any two texts of up to eight bytes. It reads no byte in a loop.
#[inline]
pub(super) fn key(bytes: &[u8]) -> u64 {
    if let Some(&first) = bytes.first_chunk() {
        u64::from_le_bytes(first)
    } else if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        u64::from(u32::from_le_bytes(first)) << 32 | u64::from(u32::from_le_bytes(last))
    } else if let (Some(&first), Some(&last)) = (bytes.first(), bytes.last()) {
        u64::from(first) << 16 | u64::from(bytes[bytes.len() / 2]) << 8 | u64::from(last)
    } else {
        0
    }
}

#[inline]
fn hash(hasher: &RandomState, bytes: &[u8]) -> u64 {
    if bytes.len() <= size_of::<u64>() {
        hasher.hash_one((key(bytes), bytes.len()))
    } else {
        hasher.hash_one(bytes)
    }
}

impl Span {
    fn of(self, arena: &[u8]) -> &[u8] {
        &arena[self.start as usize..self.end as usize]
    }
}

impl Default for Vocabulary {
    fn default() -> Self {
        Self {
            arena: Vec::new(),
            by_id: Vec::new(),
            by_bytes: HashTable::new(),
            pairs: vec![[None; 256]; 256],
            hasher: RandomState::default(),
        }
    }
}

impl Vocabulary {
    /// Adds a token that ordinary text may become.
    pub(super) fn add(&mut self, id: u32, bytes: &[u8]) -> Result<(), String> {
        self.add_hidden(id, bytes)?;
        if let &[first, second] = bytes {
            self.pairs[usize::from(first)][usize::from(second)].get_or_insert(id);
        }
        let entry = Entry { key: key(bytes), length: bytes.len() as u32, id };
        let stored = |id: u32| self.by_id[id as usize].map_or(&[][..], |span| span.of(&self.arena));
        self.by_bytes
            .insert_unique(hash(&self.hasher, bytes), entry, |entry| hash(&self.hasher, stored(entry.id)));
        Ok(())
    }

    /// Adds a token that decodes to these bytes, but that [`Self::id`] does not find.
    pub(super) fn add_hidden(&mut self, id: u32, bytes: &[u8]) -> Result<(), String> {
        if id >= MAX_ID {
            return Err(format!("the id {id} is above the limit of {MAX_ID}"));
        }
        let end =
            u32::try_from(self.arena.len() + bytes.len()).map_err(|_| "its tokens take more than 4 GiB")?;
        let span = Span { start: self.arena.len() as u32, end };
        self.arena.extend_from_slice(bytes);
        self.by_id.resize(self.by_id.len().max(id as usize + 1), None);
        self.by_id[id as usize] = Some(span);
        Ok(())
    }

    pub(super) fn bytes(&self, id: u32) -> Option<&[u8]> {
        Some((*self.by_id.get(id as usize)?)?.of(&self.arena))
    }

    #[inline]
    pub(super) fn id(&self, bytes: &[u8]) -> Option<u32> {
        if let &[first, second] = bytes {
            return self.pairs[usize::from(first)][usize::from(second)];
        }
        let key = key(bytes);
        let is_all_in_key = bytes.len() <= size_of::<u64>();
        let entry = self.by_bytes.find(hash(&self.hasher, bytes), |entry| {
            entry.key == key
                && entry.length as usize == bytes.len()
                && (is_all_in_key || self.bytes(entry.id) == Some(bytes))
        })?;
        Some(entry.id)
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }
}
