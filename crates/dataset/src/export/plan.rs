//! Decides which rows are written, which are merged, and which are held out.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
};

use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use super::{Options, Report};
use crate::{Error, Row, Run, folder::Place};

/// The rows to write, in the order in which they were read. Those merged into a later one are `None`.
pub(super) struct Plan {
    entries: Vec<Option<Entry>>,
    held_out: HashSet<u64>,
}

struct Entry {
    run: usize,
    place: Place,
    /// The hash of the conversation's opening, by which it is held out or not.
    opening: u64,
    /// How many different rows with this id came before it, from runs with other seeds.
    namesakes: u32,
    /// The stretches that the model chose, in this turn and in those merged into it.
    generated: Vec<Range<usize>>,
}

/// A row's conversation and origin, its length, and the hash of its ids.
type Key = (u64, usize, u64);

impl Plan {
    pub(super) fn make(runs: &[Run], options: &Options, report: &mut Report) -> Result<Self, Error> {
        let mut entries: Vec<Option<Entry>> = Vec::new();
        let (mut seen, mut namesakes) = (HashSet::new(), HashMap::<u64, u32>::new());
        let mut unmerged = BTreeMap::<Key, usize>::new();
        let placed =
            runs.iter().enumerate().flat_map(|(index, run)| run.placed_rows().map(move |row| (index, row)));
        for (run, placed) in placed {
            let (place, row) = placed?;
            report.read += 1;
            let bytes: Vec<u8> = row.input_ids.iter().flat_map(|id| id.to_le_bytes()).collect();
            let (name, content) = (xxh3_64(row.id.as_bytes()), xxh3_64(&bytes));
            if let Some(reason) =
                options.reason_to_drop(&row).or_else(|| (!seen.insert((name, content))).then_some("repeated"))
            {
                *report.dropped.entry(reason).or_default() += 1;
                continue;
            }
            let mut generated = generated_stretches(&row.loss_mask);
            if !options.keep_turns_apart {
                let conversation = xxh3_64_with_seed(row.conversation.as_bytes(), row.origin as u64);
                let earlier =
                    longest_prefix(&unmerged, conversation, &bytes).and_then(|key| unmerged.remove(&key));
                if let Some(earlier) = earlier.and_then(|index| entries[index].take()) {
                    generated.extend(earlier.generated);
                    report.merged += 1;
                }
                unmerged.insert((conversation, row.input_ids.len(), content), entries.len());
            }
            let namesakes = *namesakes.entry(name).and_modify(|count| *count += 1).or_default();
            entries.push(Some(Entry {
                run,
                place,
                opening: opening(&row, options.seed),
                namesakes,
                generated,
            }));
        }
        if entries.is_empty() {
            let dropped: String =
                report.dropped.iter().map(|(reason, count)| format!(", {count} {reason}")).collect();
            return Err(Error::Refused(format!("no row is left to export: {} read{dropped}", report.read)));
        }
        let held_out =
            hold_out(entries.iter().flatten().map(|entry| entry.opening).collect(), options.validation)?;
        Ok(Self { entries, held_out })
    }

    /// Each row as it is to be written, and whether it is for validation.
    pub(super) fn rows(&self, runs: &[Run]) -> impl Iterator<Item = Result<(Row, bool), Error>> {
        self.entries.iter().flatten().map(|entry| {
            let mut row = runs[entry.run].row_at(entry.place)?;
            for stretch in &entry.generated {
                row.loss_mask.iter_mut().take(stretch.end).skip(stretch.start).for_each(|bit| *bit = 1);
            }
            if entry.namesakes > 0 {
                row.id = format!("{}.{}", row.id, entry.namesakes + 1);
            }
            Ok((row, self.held_out.contains(&entry.opening)))
        })
    }
}

/// The longest row of this conversation whose ids begin the ids in `bytes`. Each byte is hashed once.
fn longest_prefix(unmerged: &BTreeMap<Key, usize>, conversation: u64, bytes: &[u8]) -> Option<Key> {
    let (mut hasher, mut hashed, mut longest) = (Xxh3::new(), 0, None);
    for (key, _) in unmerged.range((conversation, 0, 0)..(conversation, bytes.len() / size_of::<u32>(), 0)) {
        let end = key.1 * size_of::<u32>();
        hasher.update(&bytes[hashed..end]);
        hashed = end;
        if hasher.digest() == key.2 {
            longest = Some(*key);
        }
    }
    longest
}

fn generated_stretches(mask: &[u8]) -> Vec<Range<usize>> {
    let mut end = 0;
    let stretches = mask.chunk_by(|a, b| a == b).filter_map(|bits| {
        end += bits.len();
        (bits[0] == 1).then(|| end - bits.len()..end)
    });
    stretches.collect()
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
