//! The caches of sequences that have ended, kept for the prompts that will continue them.
//!
//! A hit shows in `cached_tokens` and in the time to the first token, so each cache serves only its own caller.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::cache::{KvCache, PagePool};

/// Bounds the search for a prefix, and the memory that prompts which never return can hold.
const MAX_KEPT: usize = 128;

pub(super) struct Prefixes {
    pool: Arc<PagePool>,
    /// How many of the tokens after it a cache's entry depends on: one with a drafter, and else none.
    lookahead: usize,
    /// The oldest first. Pages that a later sequence shares outlive their entry here.
    kept: VecDeque<Kept>,
}

struct Kept {
    caller: u64,
    cache: KvCache,
}

impl Prefixes {
    pub(super) fn new(pool: Arc<PagePool>, lookahead: usize) -> Self {
        Self { pool, lookahead, kept: VecDeque::new() }
    }

    pub(super) fn keep(&mut self, caller: u64, mut cache: KvCache) {
        cache.truncate(cache.len());
        self.forget_starts_of(caller, cache.tokens());
        self.kept.push_back(Kept { caller, cache });
        if self.kept.len() > MAX_KEPT {
            self.kept.pop_front();
        }
    }

    /// Forgets the caches that one of `tokens` makes redundant.
    pub(super) fn forget_starts_of(&mut self, caller: u64, tokens: &[u32]) {
        self.kept.retain(|kept| kept.caller != caller || !tokens.starts_with(kept.cache.tokens()));
    }

    /// A cache of the longest start of `tokens` that a kept or a `running` cache holds.
    pub(super) fn longest<'a>(
        &'a self,
        caller: u64,
        tokens: &[u32],
        running: impl Iterator<Item = &'a KvCache>,
    ) -> KvCache {
        let kept = self.kept.iter().filter(|kept| kept.caller == caller).map(|kept| &kept.cache);
        let matches = kept.chain(running).map(|cache| (cache, common_length(cache.tokens(), tokens)));
        match matches.max_by_key(|&(_, length)| length) {
            Some((cache, length)) => cache.fork(length.saturating_sub(self.lookahead)),
            None => KvCache::new(&self.pool),
        }
    }

    /// Lets `cache` grow to `length` tokens and leaves `spare` pages free, forgetting the oldest prefixes as
    /// needed. Returns false if even that is not enough.
    pub(super) fn reserve(&mut self, cache: &mut KvCache, length: usize, spare: usize) -> bool {
        while cache.pages_needed(length) + spare > self.pool.free_pages() {
            if self.kept.pop_front().is_none() {
                return false;
            }
        }
        cache.reserve(length);
        true
    }
}

fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
