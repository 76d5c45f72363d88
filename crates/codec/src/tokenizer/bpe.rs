//! Byte-pair merging: of all neighbouring tokens, the pair of lowest rank joins, the leftmost first.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use foldhash::HashMap;

use super::{characters::WholeCharacters, vocabulary::Vocabulary};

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
    pub(super) merges: Merges,
}

/// The pairs that join.
pub(super) enum Merges {
    Listed(HashMap<(u32, u32), Merge>),
    /// Any two that spell a token, whose id is their rank.
    Spelled(WholeCharacters),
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
    #[inline]
    pub(super) fn encode(
        &self,
        piece: &str,
        vocabulary: &Vocabulary,
        merger: &mut Merger,
        ids: &mut Vec<u32>,
    ) {
        match self.takes_whole_pieces.then(|| vocabulary.id(piece.as_bytes())).flatten() {
            Some(id) => ids.push(id),
            None => self.merge(piece, vocabulary, merger, ids),
        }
    }

    fn merge(&self, piece: &str, vocabulary: &Vocabulary, merger: &mut Merger, ids: &mut Vec<u32>) {
        let bytes = piece.as_bytes();
        merger.symbols.clear();
        for (start, character) in piece.char_indices() {
            let span = start..start + character.len_utf8();
            let whole = match &self.merges {
                Merges::Spelled(characters) if !character.is_ascii() => {
                    characters.id(character, start, bytes)
                }
                _ if self.starts_from_characters => vocabulary.id(&bytes[span.clone()]),
                _ => None,
            };
            match whole {
                Some(id) => merger.push(id, span),
                None if self.starts_from_characters => self.push_bytes(bytes, span, merger),
                None => span.for_each(|at| self.push_bytes(bytes, at..at + 1, merger)),
            }
        }
        match &self.merges {
            Merges::Listed(merges) => merger.run(ids, |pair, _| merges.get(&pair).copied()),
            Merges::Spelled(_) => {
                merger.run(ids, |_, span| vocabulary.id(&bytes[span]).map(|id| Merge { rank: id, id }))
            }
        }
    }

    #[inline]
    fn push_bytes(&self, piece: &[u8], span: Range<usize>, merger: &mut Merger) {
        let ids = piece[span.clone()].iter().map(|&byte| self.bytes[usize::from(byte)]);
        if ids.clone().all(|id| id.is_some()) {
            ids.flatten().zip(span).for_each(|(id, at)| merger.push(id, at..at + 1));
        } else if let Some(unknown) = self.unknown
            && !(unknown.fuses && merger.symbols.last().is_some_and(|last| last.id == unknown.id))
        {
            merger.push(unknown.id, span);
        }
    }
}

/// A token in a linked list. When two join, the left one takes the result and the right one drops out.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Its bytes in the piece.
    start: u32,
    end: u32,
    previous: u32,
    next: u32,
    with_next: Merge,
}

/// A merge's rank above its position, so that the least is the one to make.
fn candidate(rank: u32, at: u32) -> u64 {
    u64::from(rank) << 32 | u64::from(at)
}

/// Working memory, kept from one piece to the next.
#[derive(Default)]
pub(super) struct Merger {
    symbols: Vec<Symbol>,
    /// A candidate is stale once its symbol has another rank.
    queue: BinaryHeap<Reverse<u64>>,
}

impl Merger {
    #[inline]
    fn push(&mut self, id: u32, span: Range<usize>) {
        let at = self.symbols.len() as u32;
        self.symbols.push(Symbol {
            id,
            start: span.start as u32,
            end: span.end as u32,
            previous: at.wrapping_sub(1),
            next: at + 1,
            with_next: Merge::NEVER,
        });
    }

    /// Merges the symbols into `ids`. `merge` is given two ids, and the bytes that they cover.
    fn run(&mut self, ids: &mut Vec<u32>, merge: impl Fn((u32, u32), Range<usize>) -> Option<Merge>) {
        for at in 0..self.symbols.len() as u32 {
            self.rank(at, &merge);
        }
        while let Some(at) = self.best() {
            let left = self.symbols[at as usize];
            let right = &mut self.symbols[left.next as usize];
            right.with_next = Merge::NEVER;
            let Symbol { next, end, .. } = *right;
            self.symbols[at as usize] = Symbol { id: left.with_next.id, next, end, ..left };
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
    #[inline]
    fn rank(&mut self, at: u32, merge: impl Fn((u32, u32), Range<usize>) -> Option<Merge>) {
        let Some(left) = self.symbols.get(at as usize) else { return };
        let right = self.symbols.get(left.next as usize);
        let found =
            right.and_then(|right| merge((left.id, right.id), left.start as usize..right.end as usize));
        self.symbols[at as usize].with_next = found.unwrap_or(Merge::NEVER);
        if self.symbols.len() > SCAN_LIMIT
            && let Some(found) = found
        {
            self.queue.push(Reverse(candidate(found.rank, at)));
        }
    }

    fn best(&mut self) -> Option<u32> {
        if self.symbols.len() <= SCAN_LIMIT {
            let least = self
                .symbols
                .iter()
                .zip(0..)
                .map(|(symbol, at)| candidate(symbol.with_next.rank, at))
                .min()?;
            return (least < candidate(Merge::NEVER.rank, 0)).then_some(least as u32);
        }
        loop {
            let Reverse(least) = self.queue.pop()?;
            let at = least as u32;
            if candidate(self.symbols[at as usize].with_next.rank, at) == least {
                return Some(at);
            }
        }
    }
}
