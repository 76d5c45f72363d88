//! The ids that a caller's turns were sampled as, so that its next prompts can hold those very ids.
//!
//! A turn is found again by the rendering that led up to it. If a client edits an earlier message, or a template drops
//! old reasoning, that rendering is another and nothing is found.

use std::{
    hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState},
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use lru::LruCache;
use truetoken_codec::EarlierTurns;

/// What a turn costs beside its ids.
const ENTRY_BYTES: usize = 256;
/// Clients that ask again, or sample several times, get several turns from one prompt.
const MOST_TURNS_FOR_A_PROMPT: usize = 16;

/// The turns of all callers. The least recently used goes first.
pub(super) struct SampledTurns {
    capacity: usize,
    entries: Mutex<Entries>,
    hasher: RandomState,
}

struct Entries {
    turns: LruCache<PromptKey, Vec<Arc<SampledTurn>>>,
    bytes: usize,
}

/// Stands for a caller, a model, and a rendered prompt up to where its turn opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PromptKey {
    caller: u64,
    hash: u64,
}

struct SampledTurn {
    /// From where it opens up to its end token.
    ids: Box<[u32]>,
    position: Position,
    /// The hash of the last rendering that was found to say the same, which saves reading both again.
    same_as: AtomicU64,
}

/// Where a turn opened in its stream.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) tokens_before: usize,
    pub(crate) turns_before: usize,
}

/// A prompt with the sampled ids in place of the rendered ones.
pub(crate) struct Continuation {
    pub(crate) ids: Vec<u32>,
    /// What to remember its turn by.
    pub(crate) key: PromptKey,
    /// The number of ids at its end that open the turn, and are kept with it.
    pub(crate) opening_len: usize,
    /// How many turns, from the start, are the stream that the last of them was sampled in.
    pub(crate) continued_turns: usize,
}

impl SampledTurns {
    pub(super) fn new(capacity: usize) -> Self {
        let entries = Entries { turns: LruCache::unbounded(), bytes: 0 };
        Self { capacity, entries: Mutex::new(entries), hasher: RandomState::new() }
    }

    pub(super) fn continuation(
        &self,
        caller: u64,
        model: &str,
        rendered: &[u32],
        turns: &EarlierTurns<'_>,
    ) -> Continuation {
        let mut keys = PromptKeys { caller, rendered, hasher: self.hasher.build_hasher(), hashed: 0 };
        model.hash(&mut keys.hasher);

        let mut ids = Vec::with_capacity(rendered.len());
        let mut copied = 0;
        let mut continued_turns = 0;
        for opening in turns.possible_openings() {
            let key = keys.up_to(opening);
            if opening < copied {
                continue;
            }
            let Some(candidates) = self.entries().turns.get(&key).cloned() else { continue };
            let Some(turn) = turns.turn_at(opening) else { break };
            if let Some(sampled) = self.same_turn(&candidates, rendered, turns, turn.clone()) {
                ids.extend(&rendered[copied..opening]);
                if ids.len() == sampled.position.tokens_before {
                    continued_turns = sampled.position.turns_before + 1;
                }
                ids.extend(&sampled.ids);
                copied = turn.end;
            }
        }
        ids.extend(&rendered[copied..]);
        let opening = turns.opening();
        Continuation { ids, key: keys.up_to(opening), opening_len: rendered.len() - opening, continued_turns }
    }

    pub(super) fn remember(&self, key: PromptKey, position: Position, ids: Box<[u32]>) {
        let turn = Arc::new(SampledTurn { ids, position, same_as: AtomicU64::new(0) });
        let entries = &mut *self.entries();
        entries.bytes += turn.bytes();
        let siblings = entries.turns.get_or_insert_mut(key, Vec::new);
        siblings.push(turn);
        if siblings.len() > MOST_TURNS_FOR_A_PROMPT {
            entries.bytes -= siblings.remove(0).bytes();
        }
        while entries.bytes > self.capacity
            && let Some((_, evicted)) = entries.turns.pop_lru()
        {
            entries.bytes -= evicted.iter().map(|turn| turn.bytes()).sum::<usize>();
        }
    }

    /// A candidate that has been used for this rendering stays in use, so that the stream does not change later.
    fn same_turn<'a>(
        &self,
        candidates: &'a [Arc<SampledTurn>],
        rendered: &[u32],
        turns: &EarlierTurns<'_>,
        turn: Range<usize>,
    ) -> Option<&'a SampledTurn> {
        let rendering = self.hasher.hash_one(&rendered[turn.clone()]);
        if let Some(known) =
            candidates.iter().find(|known| known.same_as.load(Ordering::Relaxed) == rendering)
        {
            return Some(known);
        }
        let found = candidates.iter().rfind(|sampled| turns.says_the_same(turn.clone(), &sampled.ids))?;
        found.same_as.store(rendering, Ordering::Relaxed);
        Some(found)
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SampledTurn {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + size_of_val(&*self.ids)
    }
}

/// The keys of ever longer starts of one prompt, for one pass over it.
struct PromptKeys<'a> {
    caller: u64,
    rendered: &'a [u32],
    hasher: DefaultHasher,
    hashed: usize,
}

impl PromptKeys<'_> {
    fn up_to(&mut self, length: usize) -> PromptKey {
        u32::hash_slice(&self.rendered[self.hashed..length], &mut self.hasher);
        self.hashed = length;
        PromptKey { caller: self.caller, hash: self.hasher.finish() }
    }
}
