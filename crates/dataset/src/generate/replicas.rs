//! Spreads requests over the servers, and sends fewer to one that is overloaded.

use std::time::{Duration, Instant};

/// A replica's window is the most requests that it may have in flight. It loses one place for each overload and
/// gains this for each reply. It settles where a fifth of the requests are turned away, so the stray refusals
/// of a busy router do not throttle a run.
const WINDOW_GROWTH: f64 = 0.25;
/// How long a server that is down is asked only if no other has room.
const COOLDOWN: Duration = Duration::from_secs(10);

pub(super) struct Replicas {
    all: Vec<Replica>,
    max_window: f64,
}

#[derive(Clone)]
struct Replica {
    /// The requests in flight, and those that wait out an overload.
    in_flight: usize,
    window: f64,
    down_since: Option<Instant>,
}

/// What a conversation's last request says about where to send its next.
#[derive(Clone, Copy, Default)]
pub(super) enum Affinity {
    #[default]
    None,
    /// This replica has the conversation in its prefix cache.
    Prefer(usize),
    Avoid(usize),
}

impl Replicas {
    pub(super) fn new(count: usize, concurrency: usize) -> Self {
        let max_window = concurrency as f64;
        let idle = Replica { in_flight: 0, window: max_window, down_since: None };
        Self { all: vec![idle; count], max_window }
    }

    pub(super) fn in_flight(&self) -> usize {
        self.all.iter().map(|replica| replica.in_flight).sum()
    }

    /// Takes a place at the least busy replica that has one.
    pub(super) fn acquire(&mut self, affinity: Affinity) -> Option<usize> {
        let with_room = self
            .all
            .iter_mut()
            .enumerate()
            .filter(|(_, replica)| replica.in_flight < replica.window as usize);
        let (index, replica) = with_room.min_by_key(|(index, replica)| {
            let is_down = replica.down_since.is_some_and(|since| since.elapsed() < COOLDOWN);
            let is_avoided = matches!(affinity, Affinity::Avoid(avoided) if avoided == *index);
            let is_preferred = matches!(affinity, Affinity::Prefer(preferred) if preferred == *index);
            (is_down, is_avoided, replica.in_flight, !is_preferred)
        })?;
        replica.in_flight += 1;
        Some(index)
    }

    pub(super) fn release(&mut self, index: usize) {
        self.all[index].in_flight -= 1;
    }

    pub(super) fn on_reply(&mut self, index: usize) {
        let replica = &mut self.all[index];
        replica.window = (replica.window + WINDOW_GROWTH).min(self.max_window);
        replica.down_since = None;
    }

    pub(super) fn on_overload(&mut self, index: usize) {
        let replica = &mut self.all[index];
        replica.window = (replica.window - 1.0).max(1.0);
    }

    pub(super) fn on_down(&mut self, index: usize) {
        self.all[index].down_since = Some(Instant::now());
    }
}
