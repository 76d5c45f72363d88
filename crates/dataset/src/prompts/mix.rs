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
use truetoken_codec::Conversation;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Source,
    dialogue::Recording,
    file::{self, Found, Place},
    layout::Layouts,
    script::Script,
};
use crate::Error;

/// How many bad rows of one source are described, and how many notes it gets. All bad rows are counted.
const DESCRIBED_BAD_ROWS: usize = 100;

/// Which prompts to take.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Fields or dotted paths that hold the prompt. A record with none of them is recognised as usual.
    pub fields: Vec<String>,
    /// Fields or dotted paths whose text is put before the prompt, in this order.
    pub added_fields: Vec<String>,
    /// Fields that are read as if they were not there.
    pub ignored_fields: Vec<String>,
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
        if let Some((index, count)) = text.split_once('/')
            && let Ok(index) = index.parse()
            && let Ok(count) = count.parse()
            && index < count
        {
            return Ok(Self { index, count });
        }
        Err("write I/N, where I counts from 0 and is less than N: 0/4, 1/4, 2/4 or 3/4".into())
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
    /// What was left out of its prompts, or made up for.
    pub notes: Vec<String>,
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
        let layouts = Layouts::new(selection);
        let mut reader = Reader {
            layouts: &layouts,
            seen: HashSet::new(),
            spool: BufWriter::with_capacity(1 << 16, spool),
            spooled: 0,
        };
        let mut picks = Vec::new();
        let mut counts = Vec::new();
        for (index, source) in (0..).zip(sources) {
            let sample = reader.read_source(source, index, selection)?;
            for pick in sample.lowest {
                picks.push(Pick { rank: rank(pick.id, selection.seed), ..pick });
            }
            counts.push(sample.count);
        }
        layouts.check_spelling().map_err(Error::Refused)?;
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
        let script = self.read_script(pick).map_err(|error| Error::read(&env::temp_dir(), error))?;
        Ok(Prompt { id: pick.id, source: self.counts[pick.source as usize].source.clone(), script })
    }

    fn read_script(&self, pick: &Pick) -> io::Result<Script> {
        let mut spool = self.spool.lock().unwrap_or_else(PoisonError::into_inner);
        let mut json = vec![0; pick.length as usize];
        spool.seek(SeekFrom::Start(pick.offset))?;
        spool.read_exact(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }
}

/// What reading needs across all sources.
struct Reader<'a> {
    layouts: &'a Layouts,
    seen: HashSet<u64>,
    spool: BufWriter<File>,
    spooled: u64,
}

/// The lowest-ranked prompts of one source, while it is read.
struct SourceSample {
    index: u32,
    seed: u64,
    capacity: usize,
    lowest: BinaryHeap<Pick>,
    count: SourceCount,
}

impl SourceCount {
    fn add_bad_row(&mut self, place: &Place, reason: &str) {
        self.bad += 1;
        if self.problems.len() < DESCRIBED_BAD_ROWS {
            self.problems.push(format!("{place}: {reason}"));
        }
    }

    fn add_note(&mut self, note: String) {
        if self.notes.len() < DESCRIBED_BAD_ROWS && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Keeps a recording's notes, and makes a script of the rest.
    fn script_of(&mut self, recording: Recording) -> Result<Script, String> {
        const SHORTENED: &str =
            "some conversations end early, at an empty message or at calls whose results do not fit them";
        let script = Script::new(recording.entries, recording.tools);
        let is_shortened = script.as_ref().is_ok_and(|script| script.is_shortened);
        for note in recording.notes.into_iter().chain(is_shortened.then(|| SHORTENED.into())) {
            self.add_note(note);
        }
        script
    }
}

impl Reader<'_> {
    fn read_source(
        &mut self,
        source: &Source,
        index: u32,
        selection: &Selection,
    ) -> Result<SourceSample, Error> {
        let mut sample = SourceSample {
            index,
            // A cap ranks by a seed of its own. If it took the mix's lowest ranks, its source would crowd the head.
            seed: if source.cap.is_some() { !selection.seed } else { selection.seed },
            capacity: source.cap.or(selection.limit).unwrap_or(usize::MAX),
            lowest: BinaryHeap::new(),
            count: SourceCount { source: source.name.clone(), ..SourceCount::default() },
        };
        for file in &source.files {
            self.read_file(file, &mut sample)?;
        }
        if sample.count.read == sample.count.bad {
            let first = sample.count.problems.first().map_or("it has no records", String::as_str);
            return Err(Error::Refused(format!("{} holds no prompts: {first}", source.name)));
        }
        Ok(sample)
    }

    fn read_file(&mut self, file: &Path, sample: &mut SourceSample) -> Result<(), Error> {
        let mut is_spool_at_fault = false;
        let outcome = file::read(file, self.layouts, &mut |found| {
            match found {
                Found::Row(place, row) => {
                    sample.count.read += 1;
                    match row.and_then(|recording| sample.count.script_of(recording)) {
                        Ok(script) => {
                            self.offer(&script, sample).inspect_err(|_| is_spool_at_fault = true)?
                        }
                        Err(reason) => sample.count.add_bad_row(&place, &reason),
                    }
                }
                Found::Repeated => {
                    sample.count.read += 1;
                    sample.count.duplicates += 1;
                }
                Found::Note(note) => sample.count.add_note(note),
            }
            Ok(())
        });
        outcome.map_err(|error| if is_spool_at_fault { spool_error(error) } else { Error::read(file, error) })
    }

    /// Spools a script if it is new and among its source's lowest so far.
    fn offer(&mut self, script: &Script, sample: &mut SourceSample) -> io::Result<()> {
        let id = script.id()?;
        if !self.seen.insert(id) {
            sample.count.duplicates += 1;
            return Ok(());
        }
        let rank = rank(id, sample.seed);
        if sample.lowest.len() == sample.capacity {
            if sample.lowest.peek().is_none_or(|highest| highest.rank < rank) {
                return Ok(());
            }
            sample.lowest.pop();
        }
        let json = serde_json::to_vec(script)?;
        let length = json.len() as u32;
        let turns = script.cues.len() as u32;
        sample.lowest.push(Pick { rank, id, offset: self.spooled, length, turns, source: sample.index });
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
