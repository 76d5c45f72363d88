//! What is remembered of a caller's turns, to put back what its history has lost.

mod answers;
mod sampled;

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lru::LruCache;
use rand::distr::{Alphanumeric, SampleString};
use truetoken_codec::{EarlierTurns, Message, Role, ToolCall};

use self::sampled::SampledTurns;
pub(crate) use self::{
    answers::HistoryHash,
    sampled::{Continuation, Position, PromptKey},
};

/// What an entry costs beside its texts.
const ENTRY_BYTES: usize = 256;
/// The letters and digits in an id of ours.
const ID_LENGTH: usize = 24;

/// An id that nobody can guess, in the characters that every client accepts.
pub fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), ID_LENGTH))
}

/// Whether a call's id has the form of those that we issue. Some clients strip its punctuation.
pub(crate) fn is_our_call_id(id: &str) -> bool {
    let Some(rest) = id.strip_prefix("call_").or(id.strip_prefix("call")) else { return false };
    rest.len() == ID_LENGTH && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// What is remembered of all callers' turns. The least recently used goes first.
pub struct SessionStore {
    sampled: SampledTurns,
    capacity: usize,
    entries: Mutex<Entries>,
    hasher: RandomState,
}

struct Entries {
    turns: LruCache<Key, RememberedTurn>,
    bytes: usize,
}

#[derive(Hash, PartialEq, Eq)]
enum Key {
    /// The id has no punctuation, which some clients strip.
    Call {
        caller: u64,
        id: String,
    },
    Answer {
        caller: u64,
        history: u64,
    },
}

#[derive(Clone)]
struct RememberedTurn {
    /// The id that the model or its server gave the call that it is found by, if any.
    upstream_id: Arc<str>,
    /// The reasoning that led to it.
    reasoning: Arc<str>,
    /// The hash of the reasoning that the caller was sent, which after a retry may be another attempt's.
    sent_reasoning: u64,
}

impl RememberedTurn {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.upstream_id.len() + self.reasoning.len()
    }
}

impl SessionStore {
    /// A store for about this many bytes of reasoning, and this many of sampled ids.
    pub fn with_capacity(capacity: usize, id_capacity: usize) -> Arc<Self> {
        let entries = Entries { turns: LruCache::unbounded(), bytes: 0 };
        Arc::new(Self {
            sampled: SampledTurns::new(id_capacity),
            capacity,
            entries: Mutex::new(entries),
            hasher: RandomState::new(),
        })
    }

    /// One caller's part of the store. No other number gets at it.
    pub fn session(self: &Arc<Self>, caller: u64) -> Session {
        Session { store: Arc::clone(self), caller }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One caller's part of a [`SessionStore`].
#[derive(Clone)]
pub struct Session {
    store: Arc<SessionStore>,
    caller: u64,
}

impl Session {
    pub(crate) fn caller(&self) -> u64 {
        self.caller
    }

    /// About how much a history will grow by when its reasoning is restored.
    pub fn restorable_bytes(&self, history: &[Message]) -> usize {
        let restored = history.iter().filter_map(|turn| self.own_reasoning(turn));
        restored.map(|reasoning| reasoning.len()).sum::<usize>().min(self.store.capacity)
    }

    /// Keeps a turn that was `sent` after `history`, with the `reasoning` and `calls` of the attempt behind it.
    pub(crate) fn remember(
        &self,
        history: Option<HistoryHash>,
        sent: &Message,
        reasoning: &str,
        calls: &[ToolCall],
    ) {
        let turn = RememberedTurn {
            upstream_id: Arc::default(),
            reasoning: reasoning.into(),
            sent_reasoning: self.hash(sent.reasoning.as_deref().unwrap_or_default()),
        };
        // Under every id, because some clients keep only the calls that they ran.
        for (shown, call) in sent.tool_calls.iter().zip(calls) {
            self.keep(
                self.key(shown),
                RememberedTurn { upstream_id: call.id.as_str().into(), ..turn.clone() },
            );
        }
        if let Some(mut history) = history.filter(|_| calls.is_empty() && !reasoning.is_empty()) {
            history.add(sent);
            self.keep(Key::Answer { caller: self.caller, history: history.finish() }, turn);
        }
    }

    fn keep(&self, key: Key, turn: RememberedTurn) {
        let mut entries = self.store.entries();
        entries.bytes += turn.bytes();
        if let Some(replaced) = entries.turns.put(key, turn) {
            entries.bytes -= replaced.bytes();
        }
        while entries.bytes > self.store.capacity
            && let Some((_, evicted)) = entries.turns.pop_lru()
        {
            entries.bytes -= evicted.bytes();
        }
    }

    /// Gives each answer the reasoning that led to it, and returns the hash of the whole history.
    pub(crate) fn restore_answers(&self, history: &mut [Message]) -> HistoryHash {
        let mut hash = HistoryHash(self.store.hasher.build_hasher());
        for message in history {
            hash.add(message);
            if message.role != Role::Assistant || !message.tool_calls.is_empty() {
                continue;
            }
            let remembered = self.find(&Key::Answer { caller: self.caller, history: hash.finish() });
            if let Some(reasoning) = remembered.and_then(|remembered| self.reasoning_for(message, remembered))
            {
                message.reasoning = Some(reasoning.as_ref().into());
            }
        }
        hash
    }

    /// Gives each turn the reasoning that led to its calls. Returns whether the caller had dropped any.
    pub(crate) fn restore_reasoning(&self, history: &mut [Message]) -> bool {
        let mut was_dropped = false;
        // A history that repeats one id must not grow past what the store could hold.
        let mut room = self.store.capacity;
        for turn in history {
            let Some(reasoning) = self.own_reasoning(turn).filter(|reasoning| reasoning.len() <= room) else {
                continue;
            };
            room -= reasoning.len();
            was_dropped |= lacks_reasoning(turn);
            turn.reasoning = Some(reasoning.as_ref().into());
        }
        was_dropped
    }

    /// The `rendered` prompt, with each turn that `model` wrote for this caller as the ids that it sampled.
    pub(crate) fn continuation(
        &self,
        model: &str,
        rendered: &[u32],
        turns: &EarlierTurns<'_>,
    ) -> Continuation {
        self.store.sampled.continuation(self.caller, model, rendered, turns)
    }

    /// Keeps a turn's ids, from where it opens up to its end token.
    pub(crate) fn remember_ids(&self, prompt: PromptKey, position: Position, ids: Box<[u32]>) {
        self.store.sampled.remember(prompt, position, ids);
    }

    /// The id that the model or its server gave a call that we delivered.
    pub(crate) fn upstream_id(&self, call: &ToolCall) -> Option<String> {
        Some(self.find(&self.key(call))?.upstream_id.as_ref().to_owned()).filter(|id| !id.is_empty())
    }

    fn own_reasoning(&self, turn: &Message) -> Option<Arc<str>> {
        self.reasoning_for(turn, turn.tool_calls.iter().find_map(|call| self.find(&self.key(call)))?)
    }

    /// The reasoning that belongs in a turn, if it has none or has a failed attempt's. A caller's own text stays.
    fn reasoning_for(&self, turn: &Message, remembered: RememberedTurn) -> Option<Arc<str>> {
        let given = turn.reasoning.as_deref().unwrap_or_default();
        if remembered.reasoning.is_empty() || given.trim() == remembered.reasoning.trim() {
            return None;
        }
        (lacks_reasoning(turn) || self.hash(given) == remembered.sent_reasoning)
            .then_some(remembered.reasoning)
    }

    fn find(&self, key: &Key) -> Option<RememberedTurn> {
        self.store.entries().turns.get(key).cloned()
    }

    fn key(&self, call: &ToolCall) -> Key {
        Key::Call { caller: self.caller, id: call.id.chars().filter(char::is_ascii_alphanumeric).collect() }
    }

    fn hash(&self, reasoning: &str) -> u64 {
        self.store.hasher.hash_one(reasoning.trim())
    }
}

fn lacks_reasoning(turn: &Message) -> bool {
    turn.reasoning.as_ref().is_none_or(|text| text.trim().is_empty())
}
