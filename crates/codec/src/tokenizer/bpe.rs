//! Byte-pair merging: of all neighbouring tokens, the pair of lowest rank joins, the leftmost first.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use foldhash::HashMap;

use super::vocabulary::Vocabulary;

/// Up to this many symbols, scanning for the best pair is faster than keeping a heap.
const SCAN_LIMIT: usize = 48;

/// How a piece of text becomes tokens.
pub(super) struct Bpe {
    /// The token of each byte. Some vocabularies lack a few.
    pub(super) bytes: [Option<u32>; 256],
    /// Whether merging starts from characters, with bytes only for those that have no token.
    pub(super) starts_from_characters: bool,
    /// Stands in for what has no token. Without one that is left out, as in the `tokenizers` library.
    pub(super) unknown: Option<Unknown>,
    /// Whether a piece that is a token becomes that token, even if no merges lead to it.
    pub(super) takes_whole_pieces: bool,
    /// The pairs that join. Without a list, any two that spell a token do, and its id is their rank.
    pub(super) merges: Option<HashMap<(u32, u32), Merge>>,
}

#[derive(Clone, Copy)]
pub(super) struct Unknown {
    pub(super) id: u32,
    /// Whether one stands for a whole run.
    pub(super) fuses: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Merge {
    pub(super) rank: u32,
    pub(super) id: u32,
}

impl Merge {
    const NEVER: Self = Self { rank: u32::MAX, id: 0 };
}

impl Bpe {
    pub(super) fn encode(
        &self,
        piece: &str,
        vocabulary: &Vocabulary,
        merger: &mut Merger,
        ids: &mut Vec<u32>,
    ) {
        if self.takes_whole_pieces
            && let Some(id) = vocabulary.id(piece.as_bytes())
        {
            return ids.push(id);
        }
        merger.symbols.clear();
        if self.starts_from_characters {
            for character in piece.split_inclusive(|_| true).map(str::as_bytes) {
                match vocabulary.id(character) {
                    Some(id) => merger.push(id),
                    None => self.push_bytes(character, merger),
                }
            }
        } else {
            piece.bytes().for_each(|byte| self.push_bytes(&[byte], merger));
        }
        match &self.merges {
            Some(merges) => merger.run(ids, |pair, _| merges.get(&pair).copied()),
            None => merger
                .run(ids, |_, span| vocabulary.id(&piece.as_bytes()[span]).map(|id| Merge { rank: id, id })),
        }
    }

    fn push_bytes(&self, bytes: &[u8], merger: &mut Merger) {
        let ids = bytes.iter().map(|&byte| self.bytes[usize::from(byte)]);
        if ids.clone().all(|id| id.is_some()) {
            ids.flatten().for_each(|id| merger.push(id));
        } else if let Some(unknown) = self.unknown
            && !(unknown.fuses && merger.symbols.last().is_some_and(|last| last.id == unknown.id))
        {
            merger.push(unknown.id);
        }
    }
}

/// A token in a linked list. When two join, the left one takes the result and the right one drops out.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    previous: u32,
    next: u32,
    with_next: Merge,
}

/// Working memory, kept from one piece to the next.
#[derive(Default)]
pub(super) struct Merger {
    symbols: Vec<Symbol>,
    /// Rank and position. An entry is stale once its symbol has another rank.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

impl Merger {
    fn push(&mut self, id: u32) {
        let at = self.symbols.len() as u32;
        self.symbols.push(Symbol { id, previous: at.wrapping_sub(1), next: at + 1, with_next: Merge::NEVER });
    }

    /// Merges the symbols into `ids`. `merge` is given two ids, and the first symbols that they cover.
    fn run(&mut self, ids: &mut Vec<u32>, merge: impl Fn((u32, u32), Range<usize>) -> Option<Merge>) {
        for at in 0..self.symbols.len() as u32 {
            self.rank(at, &merge);
        }
        while let Some(at) = self.best() {
            let left = self.symbols[at as usize];
            let right = &mut self.symbols[left.next as usize];
            right.with_next = Merge::NEVER;
            let next = right.next;
            self.symbols[at as usize] = Symbol { id: left.with_next.id, next, ..left };
            if let Some(after) = self.symbols.get_mut(next as usize) {
                after.previous = at;
            }
            self.rank(at, &merge);
            self.rank(left.previous, &merge);
        }
        let mut at = 0;
        while let Some(symbol) = self.symbols.get(at) {
            ids.push(symbol.id);
            at = symbol.next as usize;
        }
    }

    /// Looks up how the symbol at this position, if there is one, joins the next.
    fn rank(&mut self, at: u32, merge: impl Fn((u32, u32), Range<usize>) -> Option<Merge>) {
        let Some(left) = self.symbols.get(at as usize) else { return };
        let right = self.symbols.get(left.next as usize);
        let found = right.and_then(|right| merge((left.id, right.id), at as usize..right.next as usize));
        self.symbols[at as usize].with_next = found.unwrap_or(Merge::NEVER);
        if let Some(found) = found
            && self.symbols.len() > SCAN_LIMIT
        {
            self.queue.push(Reverse((found.rank, at)));
        }
    }

    fn best(&mut self) -> Option<u32> {
        if self.symbols.len() <= SCAN_LIMIT {
            let (rank, at) = self.symbols.iter().map(|symbol| symbol.with_next.rank).zip(0..).min()?;
            return (rank != Merge::NEVER.rank).then_some(at);
        }
        loop {
            let Reverse((rank, at)) = self.queue.pop()?;
            if self.symbols[at as usize].with_next.rank == rank {
                return Some(at);
            }
        }
    }
}
