//! What earlier sittings of a run have done and spent.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Run,
    folder::{Lines, Place},
    prompts::{Pick, Shard},
};

/// A line of `failures/*.jsonl`: a turn that was given up, or a reply that was paid for and thrown away.
#[derive(Serialize)]
pub(super) struct Failure<'a> {
    pub(super) conversation: &'a str,
    pub(super) turn: usize,
    pub(super) source: &'a str,
    pub(super) kind: &'a str,
    pub(super) message: &'a str,
    pub(super) provider: Option<&'a str>,
    pub(super) cost: Option<f64>,
}

/// The fields that rows and failures share.
#[derive(Deserialize)]
struct Entry {
    conversation: String,
    turn: usize,
    cost: Option<f64>,
}

/// Covers one shard's conversations, whichever files they are in.
#[derive(Default)]
pub(super) struct History {
    /// Each conversation's number of turns, and the row of its last.
    last_rows: HashMap<u64, (usize, Place)>,
    failed: HashSet<u64>,
    pub(super) spent: Option<f64>,
    /// The highest cost of one reply.
    pub(super) dearest: Option<f64>,
}

impl History {
    pub(super) fn read(run: &Run, shard: Shard) -> Result<Self, Error> {
        let mut history = Self::default();
        for line in run.skim::<Entry>() {
            let (place, row) = line?;
            if let Some(id) = history.charge(&row, shard) {
                let last = history.last_rows.entry(id).or_insert((0, place));
                if row.turn >= last.0 {
                    *last = (row.turn.saturating_add(1), place);
                }
            }
        }
        for line in Lines::<Entry>::new(&run.failure_files()?, |_| None) {
            let id = history.charge(&line?.1, shard);
            history.failed.extend(id);
        }
        Ok(history)
    }

    /// Adds the entry's cost and returns its conversation, if that is one of the shard's.
    fn charge(&mut self, entry: &Entry, shard: Shard) -> Option<u64> {
        let id = u64::from_str_radix(&entry.conversation, 16).ok().filter(|&id| shard.owns(id))?;
        if let Some(cost) = entry.cost {
            *self.spent.get_or_insert(0.0) += cost;
            self.dearest = Some(cost.max(self.dearest.unwrap_or(0.0)));
        }
        Some(id)
    }

    pub(super) fn turns_done(&self, pick: &Pick) -> usize {
        self.last_rows.get(&pick.id).map_or(0, |(turns, _)| (*turns).min(pick.turns as usize))
    }

    pub(super) fn last_row(&self, pick: &Pick) -> Option<Place> {
        self.last_rows.get(&pick.id).map(|(_, place)| *place)
    }

    pub(super) fn has_failed(&self, pick: &Pick) -> bool {
        self.failed.contains(&pick.id)
    }
}
