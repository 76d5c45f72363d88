//! Spreads turns over replicas, and sends fewer to one that is overloaded.

use std::time::{Duration, Instant};

/// A window loses one place for each overload and gains this for each reply. It settles where a fifth of the
/// requests are turned away, so the stray refusals of a busy router do not throttle a run.
const WINDOW_GROWTH: f64 = 0.25;
/// How long a server that is down is asked only if no other has room.
const DOWN_TIME: Duration = Duration::from_secs(10);

/// What a conversation's last request says about where to send its next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Affinity {
    /// Nothing.
    #[default]
    None,
    /// This replica has the conversation in its prefix cache.
    Prefer(usize),
    /// This replica failed it.
    Avoid(usize),
}

/// How busy each replica is.
pub(super) struct Loads {
    replicas: Vec<Load>,
    widest_window: f64,
}

#[derive(Clone)]
struct Load {
    /// The requests in flight, and those that wait out an overload.
    taken: usize,
    /// How many it is sent at once.
    window: f64,
    down_since: Option<Instant>,
}

/// The replica with the least of these is chosen, and the first field counts most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_down: bool,
    is_avoided: bool,
    taken: usize,
    is_not_preferred: bool,
}

impl Loads {
    pub(super) fn new(count: usize, concurrency: usize) -> Self {
        let widest_window = concurrency as f64;
        Self {
            replicas: vec![Load { taken: 0, window: widest_window, down_since: None }; count],
            widest_window,
        }
    }

    /// Takes a place at the best replica that has one.
    pub(super) fn take(&mut self, affinity: Affinity, is_allowed: impl Fn(usize) -> bool) -> Option<usize> {
        let allowed = (0..self.replicas.len()).filter(|&index| is_allowed(index));
        let with_room = allowed.filter(|&index| self.replicas[index].has_room());
        let index = with_room.min_by_key(|&index| self.rank(index, affinity))?;
        self.replicas[index].taken += 1;
        Some(index)
    }

    pub(super) fn take_any(&mut self, affinity: Affinity) -> usize {
        let index = (0..self.replicas.len()).min_by_key(|&index| self.rank(index, affinity)).unwrap_or(0);
        self.replicas[index].taken += 1;
        index
    }

    pub(super) fn give_back(&mut self, index: usize) {
        self.replicas[index].taken -= 1;
    }

    pub(super) fn answered(&mut self, index: usize) {
        let load = &mut self.replicas[index];
        load.window = (load.window + WINDOW_GROWTH).min(self.widest_window);
        load.down_since = None;
    }

    pub(super) fn overloaded(&mut self, index: usize) {
        let load = &mut self.replicas[index];
        load.window = (load.window - 1.0).max(1.0);
    }

    pub(super) fn found_down(&mut self, index: usize) {
        self.replicas[index].down_since = Some(Instant::now());
    }

    fn rank(&self, index: usize, affinity: Affinity) -> Rank {
        let load = &self.replicas[index];
        Rank {
            is_down: load.down_since.is_some_and(|since| since.elapsed() < DOWN_TIME),
            is_avoided: affinity == Affinity::Avoid(index),
            taken: load.taken,
            is_not_preferred: affinity != Affinity::Prefer(index),
        }
    }
}

impl Load {
    fn has_room(&self) -> bool {
        self.taken < self.window as usize
    }
}
