//! Decides which rows are written, which are merged, and which are held out.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::Range,
};

use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use super::{Options, Report};
use crate::{Defect, Error, Row, Run, folder::Place};

/// The rows to write, in the order in which they were read. Those merged into a later one are `None`.
pub(super) struct Plan {
    entries: Vec<Option<Entry>>,
    held_out: HashSet<u64>,
}

pub(super) struct Entry {
    run: usize,
    place: Place,
    /// The hash of the conversation's opening, by which it is held out or not.
    opening: u64,
    /// How many different rows with this id came before it, from runs with other seeds.
    earlier_samples: u32,
    /// The spans that the model chose, in this turn and in those merged into it.
    generated: Vec<Range<usize>>,
}

/// A row as the possible beginning of a later one. Keys sort by conversation, and within it by length.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PrefixKey {
    /// The hash of its conversation and origin.
    conversation: u64,
    /// The length of its ids, in bytes.
    length: usize,
    ids_hash: u64,
    /// Its index in the plan. Sessions that open alike may have equal rows.
    entry: usize,
}

/// A plan while the rows are read.
#[derive(Default)]
struct Planner {
    entries: Vec<Option<Entry>>,
    /// The hashes of each row's id and of its token ids.
    seen: HashSet<(u64, u64)>,
    /// How many different rows have had each id, by its hash.
    rows_by_id: HashMap<u64, u32>,
    /// The entries that no later row has taken in yet.
    unmerged: BTreeSet<PrefixKey>,
}

impl Plan {
    pub(super) fn make(runs: &[Run], options: &Options, report: &mut Report) -> Result<Self, Error> {
        let mut planner = Planner::default();
        for (index, run) in runs.iter().enumerate() {
            for placed in run.placed_rows() {
                let (place, row) = placed?;
                report.read += 1;
                if let Err(reason) = planner.add(&row, index, place, options) {
                    *report.dropped.entry(reason).or_default() += 1;
                }
            }
        }
        let entries = planner.entries;
        if entries.is_empty() {
            let mut dropped: String =
                report.dropped.iter().map(|(reason, count)| format!(", {count} {reason}")).collect();
            if report.dropped.contains_key(Defect::MISCOUNTED) {
                dropped += "; --max-count-difference keeps rows that are only near their provider's counts";
            }
            return Err(Error::Refused(format!("no row is left to export: {} read{dropped}", report.read)));
        }
        report.merged = entries.iter().filter(|entry| entry.is_none()).count();
        let openings = entries.iter().flatten().map(|entry| entry.opening).collect();
        Ok(Self { held_out: hold_out(openings, options.validation)?, entries })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().flatten()
    }

    /// Whether the entry is for validation.
    pub(super) fn holds_out(&self, entry: &Entry) -> bool {
        self.held_out.contains(&entry.opening)
    }
}

impl Entry {
    /// The row as it is to be written.
    pub(super) fn read(&self, runs: &[Run]) -> Result<Row, Error> {
        let mut row = runs[self.run].row_at(self.place)?;
        for span in &self.generated {
            if let Some(bits) = row.loss_mask.get_mut(span.clone()) {
                bits.fill(1);
            }
        }
        if self.earlier_samples > 0 {
            row.id = format!("{}.{}", row.id, self.earlier_samples + 1);
        }
        Ok(row)
    }
}

impl Planner {
    /// Plans to write the row, or says why it is left out.
    fn add(&mut self, row: &Row, run: usize, place: Place, options: &Options) -> Result<(), &'static str> {
        if let Some(reason) = options.reason_to_drop(row) {
            return Err(reason);
        }
        let bytes: Vec<u8> = row.input_ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        let id_hash = xxh3_64(row.id.as_bytes());
        let ids_hash = xxh3_64(&bytes);
        if !self.seen.insert((id_hash, ids_hash)) {
            return Err("repeated");
        }
        let mut generated = generated_spans(&row.loss_mask);
        if !options.keep_turns_apart {
            let conversation = xxh3_64_with_seed(row.conversation.as_bytes(), row.origin as u64);
            if let Some(earlier) = self.take_longest_prefix(conversation, &bytes) {
                generated.extend(earlier.generated);
            }
            let entry = self.entries.len();
            self.unmerged.insert(PrefixKey { conversation, length: bytes.len(), ids_hash, entry });
        }
        let samples = self.rows_by_id.entry(id_hash).or_default();
        let opening = opening(row, options.seed);
        self.entries.push(Some(Entry { run, place, opening, earlier_samples: *samples, generated }));
        *samples += 1;
        Ok(())
    }

    /// Removes the longest row of this conversation whose ids begin the ids in `bytes`.
    ///
    /// Each byte is hashed once, and each length is tried once: a health check gives one conversation countless rows.
    fn take_longest_prefix(&mut self, conversation: u64, bytes: &[u8]) -> Option<Entry> {
        let first_of_length = |length| PrefixKey { conversation, length, ids_hash: 0, entry: 0 };
        let too_long = first_of_length(bytes.len());
        let mut hasher = Xxh3::new();
        let mut hashed = 0;
        let mut longest = None;
        while let Some(next) = self.unmerged.range(first_of_length(hashed + 1)..too_long).next() {
            hasher.update(&bytes[hashed..next.length]);
            hashed = next.length;
            let first = PrefixKey { ids_hash: hasher.digest(), ..first_of_length(hashed) };
            let last = PrefixKey { entry: usize::MAX, ..first };
            longest = self.unmerged.range(first..=last).next().copied().or(longest);
        }
        let key = self.unmerged.take(&longest?)?;
        self.entries[key.entry].take()
    }
}

fn generated_spans(mask: &[u8]) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    let mut start = 0;
    for bits in mask.chunk_by(|a, b| a == b) {
        let end = start + bits.len();
        if bits[0] == 1 {
            spans.push(start..end);
        }
        start = end;
    }
    spans
}

/// Conversations that differ only in later turns share their first row's prompt, so they must stay together.
fn opening(row: &Row, seed: u64) -> u64 {
    let mut hasher = Xxh3::with_seed(seed);
    for message in row.messages.iter().take_while(|message| message["role"] != "assistant") {
        hasher.update(message["content"].to_string().as_bytes());
    }
    hasher.digest()
}

/// The lowest `share` of the openings: at least one, and never all.
fn hold_out(mut openings: Vec<u64>, share: f64) -> Result<HashSet<u64>, Error> {
    if share <= 0.0 {
        return Ok(HashSet::new());
    }
    openings.sort_unstable();
    openings.dedup();
    if openings.len() < 2 {
        return Err(Error::Refused("one conversation cannot be split; export without --validation".into()));
    }
    let count = ((openings.len() as f64 * share).round() as usize).clamp(1, openings.len() - 1);
    Ok(openings.into_iter().take(count).collect())
}
