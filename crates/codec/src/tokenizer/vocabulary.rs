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
    head: u64,
    tail: u32,
    /// The id above the length's lowest byte.
    id_and_length: u32,
}

impl Entry {
    /// Four Chinese characters.
    const KEY_BYTES: usize = 12;

    /// Its key tells apart any two texts of up to [`Self::KEY_BYTES`]. Making it reads no byte in a loop.
    #[inline(always)]
    fn new(id: u32, bytes: &[u8]) -> Self {
        let tail = bytes.last_chunk().copied().map_or(0, u32::from_le_bytes);
        let head = if let Some(&first) = bytes.first_chunk() {
            u64::from_le_bytes(first)
        } else if let Some(&first) = bytes.first_chunk() {
            u32::from_le_bytes(first).into()
        } else if let (Some(&first), Some(&last)) = (bytes.first(), bytes.last()) {
            u64::from(first) << 16 | u64::from(bytes[bytes.len() / 2]) << 8 | u64::from(last)
        } else {
            0
        };
        Self { head, tail, id_and_length: id << u8::BITS | bytes.len().min(u8::MAX.into()) as u32 }
    }

    fn id(self) -> u32 {
        self.id_and_length >> u8::BITS
    }

    /// All but the id.
    #[inline(always)]
    fn key(self) -> u128 {
        u128::from(self.head) | u128::from(self.tail) << 64 | u128::from(self.id_and_length as u8) << 96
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
        let entry = Entry::new(id, bytes);
        let hash = |entry: &Entry| self.hasher.hash_one(entry.key());
        self.by_bytes.insert_unique(hash(&entry), entry, hash);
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

    #[inline(always)]
    pub(super) fn id(&self, bytes: &[u8]) -> Option<u32> {
        if let &[first, second] = bytes {
            return self.pairs[usize::from(first)][usize::from(second)];
        }
        let key = Entry::new(0, bytes).key();
        let entry = self.by_bytes.find(self.hasher.hash_one(key), |entry| {
            entry.key() == key && (bytes.len() <= Entry::KEY_BYTES || self.bytes(entry.id()) == Some(bytes))
        })?;
        Some(entry.id())
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }
}
