//! What earlier invocations on a run folder have done and spent.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use crate::{
    Error, Run,
    folder::{Lines, Place},
    prompts::{Pick, Shard},
};

/// The fields that rows and failures share.
#[derive(Deserialize)]
struct Entry {
    conversation: String,
    turn: usize,
    cost: Option<f64>,
}

/// How far one conversation has come.
struct Progress {
    turns: usize,
    last_row: Place,
}

/// Covers one shard's conversations, whichever files they are in.
#[derive(Default)]
pub(super) struct History {
    progress: HashMap<u64, Progress>,
    failed: HashSet<u64>,
    pub(super) spent: Option<f64>,
    /// The highest cost of one reply.
    pub(super) highest_cost: Option<f64>,
}

impl History {
    pub(super) fn read(run: &Run, shard: Shard) -> Result<Self, Error> {
        let mut history = Self::default();
        for line in run.skim::<Entry>() {
            let (place, row) = line?;
            let Some(id) = history.charge(&row, shard) else { continue };
            let progress = history.progress.entry(id).or_insert(Progress { turns: 0, last_row: place });
            if row.turn >= progress.turns {
                progress.turns = row.turn.saturating_add(1);
                progress.last_row = place;
            }
        }
        for line in Lines::<Entry>::new(&run.failure_files()?) {
            let (_, failure) = line?;
            if let Some(id) = history.charge(&failure, shard) {
                history.failed.insert(id);
            }
        }
        Ok(history)
    }

    /// Adds the entry's cost and returns its conversation, if that is one of the shard's.
    fn charge(&mut self, entry: &Entry, shard: Shard) -> Option<u64> {
        let id = u64::from_str_radix(&entry.conversation, 16).ok().filter(|&id| shard.owns(id))?;
        if let Some(cost) = entry.cost {
            *self.spent.get_or_insert(0.0) += cost;
            self.highest_cost = Some(cost.max(self.highest_cost.unwrap_or(0.0)));
        }
        Some(id)
    }

    pub(super) fn turns_done(&self, pick: &Pick) -> usize {
        self.progress.get(&pick.id).map_or(0, |progress| progress.turns.min(pick.turns as usize))
    }

    pub(super) fn last_row(&self, pick: &Pick) -> Option<Place> {
        self.progress.get(&pick.id).map(|progress| progress.last_row)
    }

    fn has_failed(&self, pick: &Pick) -> bool {
        self.failed.contains(&pick.id)
    }
}

/// The conversations with turns left. Those that failed before come last, since they may fail again, and must not
/// keep the rest from being tried.
pub(super) fn unfinished<'a>(picks: &'a [Pick], history: &'a History) -> impl Iterator<Item = &'a Pick> {
    let unfinished = picks.iter().filter(|pick| history.turns_done(pick) < pick.turns as usize);
    let failed_before = unfinished.clone().filter(|pick| history.has_failed(pick));
    unfinished.filter(|pick| !history.has_failed(pick)).chain(failed_before)
}
