//! Keeps the reasoning behind recent calls, for clients that drop it from their history.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use truetoken_codec::{Message, ToolCall};

use crate::{budget::Share, failure::Failure};

/// What an entry costs beside its reasoning.
const ENTRY_BYTES: usize = 256;

/// The reasoning of turns that made calls, found again by a call's id. The least recently used goes first.
pub(crate) struct ReasoningMemory {
    capacity: usize,
    shelf: Mutex<Shelf>,
}

struct Shelf {
    entries: LruCache<(u64, String), Arc<str>>,
    bytes: usize,
}

impl ReasoningMemory {
    /// A memory that holds about this many bytes.
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self { capacity, shelf: Mutex::new(Shelf { entries: LruCache::unbounded(), bytes: 0 }) }
    }

    /// Keeps a delivered turn's reasoning. Only the same `caller` can get it back.
    pub(crate) fn remember(&self, caller: u64, turn: &Message) {
        let Some(reasoning) = turn.reasoning.as_deref().filter(|_| !turn.tool_calls.is_empty()) else {
            return;
        };
        let reasoning = Arc::<str>::from(reasoning);
        let mut shelf = self.shelf();
        // Under every id, because some clients keep only the calls that they ran.
        for call in &turn.tool_calls {
            shelf.bytes += cost(&reasoning);
            if let Some(replaced) = shelf.entries.put(key(caller, call), Arc::clone(&reasoning)) {
                shelf.bytes -= cost(&replaced);
            }
        }
        while shelf.bytes > self.capacity
            && let Some((_, evicted)) = shelf.entries.pop_lru()
        {
            shelf.bytes -= cost(&evicted);
        }
    }

    /// Puts reasoning back into the turns that lack it, at the cost of `share`. Returns whether there were any.
    pub(crate) fn restore(
        &self,
        caller: u64,
        history: &mut [Message],
        share: &mut Share,
    ) -> Result<bool, Failure> {
        let lacks_reasoning =
            |turn: &&mut Message| turn.reasoning.as_ref().is_none_or(|text| text.trim().is_empty());
        // A history that repeats one id must not grow past what the memory could hold.
        let mut room = self.capacity;
        for turn in history.iter_mut().filter(lacks_reasoning) {
            let found =
                turn.tool_calls.iter().find_map(|call| self.shelf().entries.get(&key(caller, call)).cloned());
            if let Some(reasoning) = found.filter(|reasoning| cost(reasoning) <= room) {
                room -= cost(&reasoning);
                share.add_text(reasoning.len())?;
                turn.reasoning = Some(reasoning.as_ref().into());
            }
        }
        Ok(room < self.capacity)
    }

    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn cost(reasoning: &str) -> usize {
    ENTRY_BYTES + reasoning.len()
}

/// Some clients strip the punctuation from an id.
fn key(caller: u64, call: &ToolCall) -> (u64, String) {
    (caller, call.id.chars().filter(char::is_ascii_alphanumeric).collect())
}
