//! The turns in progress, and as many ended ones as the memory holds. The oldest goes first.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use truetoken_codec::Message;

use super::{
    paged::{Charge, Meter},
    recording::RunningTurn,
    turn::{Summary, Turn},
};

/// Each poll of the page goes through all of them.
const MAX_TURNS: usize = 50_000;
/// A turn that needs more than this part of the memory is kept without its texts, or it would drive out the rest.
const LARGEST_SHARE: usize = 4;
/// How many of a session's latest turns a new one is compared with. Subagents take turns within one session.
const COMPARED_TURNS: usize = 8;

pub(super) struct Store {
    pub(super) capacity: usize,
    meter: Meter,
    next_number: AtomicU64,
    turns: Mutex<Turns>,
}

#[derive(Default)]
struct Turns {
    running: BTreeMap<u64, RunningTurn>,
    /// In the order in which they ended, as are each session's.
    ended: VecDeque<(Arc<Turn>, Charge)>,
    by_session: HashMap<String, VecDeque<Arc<Turn>>>,
}

impl Store {
    pub(super) fn new(capacity: usize) -> Self {
        // So that a link to a turn from before a restart finds no other turn.
        let first_number = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self { capacity, meter: Meter::default(), next_number: first_number.into(), turns: Mutex::default() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.meter.bytes()
    }

    pub(super) fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn begin(&self, number: u64, turn: RunningTurn) {
        self.turns().running.insert(number, turn);
    }

    pub(super) fn end(&self, mut turn: Turn) {
        if turn.bytes() > self.capacity / LARGEST_SHARE {
            turn.drop_texts();
        }
        self.share_pages(&mut turn);
        let charge = self.meter.charge(turn.own_bytes());
        let turn = Arc::new(turn);

        let mut turns = self.turns();
        turns.running.remove(&turn.summary.number);
        if let Some(session) = &turn.summary.session {
            turns.by_session.entry(session.clone()).or_default().push_back(Arc::clone(&turn));
        }
        turns.ended.push_back((turn, charge));
        while turns.ended.len() > MAX_TURNS || (self.meter.bytes() > self.capacity && turns.ended.len() > 1) {
            turns.forget_oldest();
        }
    }

    fn share_pages(&self, turn: &mut Turn) {
        let earlier = self.turns().latest_of_session(turn, |_| true);
        let bodies: Vec<_> = earlier.iter().map(|earlier| &earlier.body).collect();
        let prompts: Vec<_> = earlier.iter().map(|earlier| &earlier.prompt).collect();
        turn.body = turn.body.sharing(&bodies, &self.meter);
        turn.prompt = turn.prompt.sharing(&prompts, &self.meter);
    }

    /// Every turn, the latest first.
    pub(super) fn summaries(&self) -> Vec<Arc<Summary>> {
        let turns = self.turns();
        let running: Vec<_> = turns.running.values().cloned().collect();
        let mut summaries: Vec<_> = turns.ended.iter().map(|(turn, _)| Arc::clone(&turn.summary)).collect();
        drop(turns);
        summaries.extend(running.iter().map(|turn| Arc::new(turn.summary())));
        summaries.sort_by_key(|summary| summary.number);
        summaries.reverse();
        summaries
    }

    pub(super) fn find(&self, number: u64) -> Option<Arc<Turn>> {
        let turns = self.turns();
        if let Some(running) = turns.running.get(&number).cloned() {
            drop(turns);
            return Some(Arc::new(running.snapshot()));
        }
        turns.ended.iter().rfind(|(turn, _)| turn.summary.number == number).map(|(turn, _)| Arc::clone(turn))
    }

    /// The latest turns of its session that `turn` may go on from, the latest first.
    pub(super) fn before_in_session(&self, turn: &Turn) -> Vec<Arc<Turn>> {
        self.turns().latest_of_session(turn, |other| may_precede(other, turn))
    }

    /// The latest turn that `turn` may go on from, and whose reply `is_quoted` in it.
    pub(super) fn before_in_any_session(
        &self,
        turn: &Turn,
        is_quoted: impl Fn(&Message) -> bool,
    ) -> Option<Arc<Turn>> {
        let turns = self.turns();
        let mut candidates =
            turns.ended.iter().map(|(other, _)| other).filter(|other| may_precede(other, turn));
        candidates.rfind(|other| other.sent.as_ref().is_some_and(&is_quoted)).cloned()
    }

    fn turns(&self) -> MutexGuard<'_, Turns> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Turns {
    fn latest_of_session(&self, turn: &Turn, is_wanted: impl Fn(&Turn) -> bool) -> Vec<Arc<Turn>> {
        let session = turn.summary.session.as_ref().and_then(|session| self.by_session.get(session));
        let latest_first = session.into_iter().flatten().rev();
        latest_first.filter(|other| is_wanted(other)).take(COMPARED_TURNS).cloned().collect()
    }

    fn forget_oldest(&mut self) {
        let Some((turn, _)) = self.ended.pop_front() else { return };
        if let Some(session) = &turn.summary.session
            && let Some(turns) = self.by_session.get_mut(session)
        {
            turns.pop_front();
            if turns.is_empty() {
                self.by_session.remove(session);
            }
        }
    }
}

/// Whether the server can have had `earlier`'s prompt in its cache when `turn` came.
fn may_precede(earlier: &Turn, turn: &Turn) -> bool {
    earlier.caller_id == turn.caller_id
        && earlier.summary.model == turn.summary.model
        && earlier.summary.mode == turn.summary.mode
        && earlier.trace.attempts.iter().any(|attempt| attempt.times.first_output.is_some())
        && !earlier.is_too_large
        && earlier.summary.number != turn.summary.number
        && earlier.ended_before(turn)
}
