//! Mixes sources into one shuffled list of distinct prompts, of which only an index stays in memory.
//!
//! A prompt's rank is a hash of its content and the seed, and a limit takes the lowest ranks. So the order does
//! not depend on how the files are sorted, and a higher limit keeps every prompt that a lower one chose.

use std::{
    collections::{BinaryHeap, HashSet},
    env, fmt,
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    path::Path,
    str::FromStr,
    sync::{Mutex, PoisonError},
};

use serde::Serialize;
use serde_json::Value;
use truetoken_codec::Conversation;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Source, container, layout::Layouts, script::Script};
use crate::Error;

/// How many bad rows of one source are described. All are counted.
const DESCRIBED_BAD_ROWS: usize = 100;

/// Which prompts to take.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Fields or dotted paths that hold the prompt. A record with none of them is recognised as usual.
    pub fields: Vec<String>,
    /// The most prompts, over all sources and shards.
    pub limit: Option<usize>,
    /// Decides the order, and so which prompts a limit or a cap takes.
    pub seed: u64,
    /// The part of the chosen prompts that falls to this process.
    pub shard: Shard,
}

/// One of several disjoint parts, written `I/N` with `I` from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub(crate) index: u64,
    pub(crate) count: u64,
}

impl Shard {
    pub(crate) fn owns(self, conversation: u64) -> bool {
        conversation % self.count == self.index
    }
}

impl Default for Shard {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        match numbers {
            Some((index, count)) if index < count => Ok(Self { index, count }),
            _ => Err("write I/N, where I counts from 0 and is less than N: 0/4, 1/4, 2/4 or 3/4".into()),
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

/// What became of one source's records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SourceCount {
    /// The source's name.
    pub source: String,
    /// All of its records.
    pub read: usize,
    /// Those that hold no usable prompt.
    pub bad: usize,
    /// Those that repeat an earlier one, here or in an earlier source.
    pub duplicates: usize,
    /// Those in the mix.
    pub selected: usize,
    /// The assistant turns that they ask for.
    pub turns: usize,
    /// The first bad rows, each as `FILE:LINE: reason`.
    pub problems: Vec<String>,
}

/// One conversation to hold with the model.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) id: u64,
    pub(crate) source: String,
    pub(crate) script: Script,
}

impl Prompt {
    /// The name of the source that it came from.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The conversation before the model's first turn.
    pub fn opening(&self) -> Conversation {
        self.script.opening()
    }
}

/// A chosen prompt, whose script lies in the spool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pick {
    rank: u64,
    pub(crate) id: u64,
    offset: u64,
    length: u32,
    pub(crate) turns: u32,
    source: u32,
}

/// The chosen prompts, in their shuffled order.
#[derive(Debug)]
pub struct Mix {
    pub(crate) picks: Vec<Pick>,
    pub(crate) shard: Shard,
    counts: Vec<SourceCount>,
    /// A temporary file without a name, so that not even `kill -9` leaves it behind.
    spool: Mutex<File>,
}

impl Mix {
    /// Reads every source once. A bad row is counted and passed over, but a source without a good one is an error.
    pub fn read(sources: &[Source], selection: &Selection) -> Result<Self, Error> {
        let spool = tempfile::tempfile().map_err(spool_error)?;
        let mut reader = Reader {
            layouts: Layouts::new(&selection.fields),
            unused_fields: selection.fields.iter().map(Some).collect(),
            seen: HashSet::new(),
            spool: BufWriter::with_capacity(1 << 16, spool),
            spooled: 0,
        };
        let (mut picks, mut counts) = (Vec::new(), Vec::new());
        for (index, source) in (0..).zip(sources) {
            // A cap draws lots of its own. If it took the lowest ranks, its source would crowd the head of the mix.
            let seed = if source.cap.is_some() { !selection.seed } else { selection.seed };
            let room = source.cap.or(selection.limit).unwrap_or(usize::MAX);
            let count = SourceCount { source: source.name.clone(), ..SourceCount::default() };
            let mut intake = Intake { index, seed, room, lowest: BinaryHeap::new(), count };
            source.files.iter().try_for_each(|file| reader.read_file(file, &mut intake))?;
            if intake.count.read == intake.count.bad {
                let first = intake.count.problems.first().map_or("it has no records", String::as_str);
                return Err(Error::Refused(format!("{} holds no prompts: {first}", source.name)));
            }
            picks.extend(
                intake.lowest.into_iter().map(|pick| Pick { rank: rank(pick.id, selection.seed), ..pick }),
            );
            counts.push(intake.count);
        }
        if let Some(field) = reader.unused_fields.iter().flatten().next() {
            return Err(Error::Refused(format!(
                "no record has the field `{field}`; check the spelling of --field"
            )));
        }
        picks.sort_unstable();
        picks.truncate(selection.limit.unwrap_or(usize::MAX));
        picks.retain(|pick| selection.shard.owns(pick.id));
        picks.shrink_to_fit();
        for pick in &picks {
            let count = &mut counts[pick.source as usize];
            count.selected += 1;
            count.turns += pick.turns as usize;
        }
        let spool = reader.spool.into_inner().map_err(|error| spool_error(error.into_error()))?;
        Ok(Self { picks, shard: selection.shard, counts, spool: Mutex::new(spool) })
    }

    /// What each source gave.
    pub fn counts(&self) -> &[SourceCount] {
        &self.counts
    }

    /// The prompts, read back one at a time.
    pub fn prompts(&self) -> impl ExactSizeIterator<Item = Result<Prompt, Error>> + '_ {
        self.picks.iter().map(|pick| self.prompt(pick))
    }

    pub(crate) fn prompt(&self, pick: &Pick) -> Result<Prompt, Error> {
        let read = || -> io::Result<Script> {
            let mut spool = self.spool.lock().unwrap_or_else(PoisonError::into_inner);
            let mut json = vec![0; pick.length as usize];
            spool.seek(SeekFrom::Start(pick.offset))?;
            spool.read_exact(&mut json)?;
            Ok(serde_json::from_slice(&json)?)
        };
        let script = read().map_err(|error| Error::read(&env::temp_dir(), error))?;
        Ok(Prompt { id: pick.id, source: self.counts[pick.source as usize].source.clone(), script })
    }
}

/// What reading needs across all sources.
struct Reader<'a> {
    layouts: Layouts,
    unused_fields: Vec<Option<&'a String>>,
    seen: HashSet<u64>,
    spool: BufWriter<File>,
    spooled: u64,
}

/// One source while it is read.
struct Intake {
    index: u32,
    seed: u64,
    room: usize,
    lowest: BinaryHeap<Pick>,
    count: SourceCount,
}

impl Reader<'_> {
    fn read_file(&mut self, file: &Path, intake: &mut Intake) -> Result<(), Error> {
        let layouts = self.layouts.clone();
        let mut is_spool_at_fault = false;
        let outcome = container::read(file, &layouts, &mut |line, record| {
            let records = record.map_or_else(
                |reason| vec![Err(reason)],
                |record| layouts.unwrap(record).into_iter().map(Ok).collect(),
            );
            for record in records {
                intake.count.read += 1;
                match record.and_then(|record| self.script(record)) {
                    Ok(script) => self.offer(&script, intake).inspect_err(|_| is_spool_at_fault = true)?,
                    Err(reason) => {
                        intake.count.bad += 1;
                        if intake.count.problems.len() < DESCRIBED_BAD_ROWS {
                            intake.count.problems.push(format!("{}:{line}: {reason}", file.display()));
                        }
                    }
                }
            }
            Ok(())
        });
        outcome.map_err(|error| if is_spool_at_fault { spool_error(error) } else { Error::read(file, error) })
    }

    fn script(&mut self, record: Value) -> Result<Script, String> {
        let (script, field) = self.layouts.read(record)?;
        if let Some(field) = field {
            self.unused_fields[field] = None;
        }
        Ok(script)
    }

    /// Spools a script if it is new and among its source's lowest so far.
    fn offer(&mut self, script: &Script, intake: &mut Intake) -> io::Result<()> {
        let json = serde_json::to_vec(script)?;
        let id = xxh3_64(&json);
        if !self.seen.insert(id) {
            intake.count.duplicates += 1;
            return Ok(());
        }
        let rank = rank(id, intake.seed);
        if intake.lowest.len() == intake.room {
            if intake.lowest.peek().is_none_or(|highest| highest.rank < rank) {
                return Ok(());
            }
            intake.lowest.pop();
        }
        let (length, turns) = (json.len() as u32, script.cues.len() as u32);
        intake.lowest.push(Pick { rank, id, offset: self.spooled, length, turns, source: intake.index });
        self.spooled += u64::from(length);
        self.spool.write_all(&json)
    }
}

fn rank(id: u64, seed: u64) -> u64 {
    xxh3_64_with_seed(&id.to_le_bytes(), seed)
}

fn spool_error(cause: io::Error) -> Error {
    let cause =
        io::Error::new(cause.kind(), format!("{cause}; set TMPDIR to a folder with room for the prompts"));
    Error::Write { path: env::temp_dir(), cause }
}
