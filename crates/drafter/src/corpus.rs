//! The rows of some runs that a drafter learns from.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use truetoken_codec::Codec;
use truetoken_dataset::{Row, Run, export};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    Error, Taps, Target,
    error::Result,
    states::{Planner, Store},
};

/// How many of a conversation's latest rows a turn may continue. A health check gives one conversation countless rows.
const MAX_UNMERGED: usize = 1024;

/// Which of the runs' tokens are used. Start from the default, as it will gain fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Which rows are taken, and whether turns are merged, as in an export.
    pub filters: export::Options,
    /// Rows are cut to this many tokens. By default none is cut.
    pub max_length: Option<usize>,
    /// Only the first rows are taken: as many as have states that fit in this many bytes.
    pub max_disk: Option<u64>,
    /// By default, those that vLLM and SGLang take by default.
    pub taps: Option<Taps>,
    /// Only this many rows are taken.
    pub(crate) max_rows: Option<usize>,
}

/// The rows of some runs, the model that wrote them, and the places of their hidden states.
#[derive(Debug)]
pub struct Corpus {
    pub(crate) target: Target,
    pub(crate) taps: Taps,
    pub(crate) documents: Vec<Document>,
    /// One for each run.
    pub(crate) stores: Vec<Store>,
    /// Markers and end tokens, which every draft vocabulary must have.
    pub(crate) markers: Vec<u32>,
}

/// One row, with the generated tokens of the earlier turns that it begins with.
#[derive(Debug)]
pub(crate) struct Document {
    pub(crate) id: String,
    /// Which of the runs it is from.
    pub(crate) run: usize,
    /// Its place among the rows of all the runs.
    pub(crate) row: usize,
    /// How many rows it stands for.
    pub(crate) turns: usize,
    /// A hash of its conversation's id.
    pub(crate) conversation: u64,
    pub(crate) ids: Vec<u32>,
    pub(crate) generated: Vec<bool>,
}

/// The positions `t` at which a server would start to draft: the model chose token `t + 1`, which the drafter
/// reads, and token `t + 2`, which it guesses.
pub(crate) fn draft_positions(generated: &[bool]) -> impl Iterator<Item = usize> {
    generated.windows(3).enumerate().filter(|(_, bits)| bits[1] && bits[2]).map(|(t, _)| t)
}

impl Document {
    /// How many of its tokens training needs the states of. The last is only ever guessed.
    pub(crate) fn needed_states(&self) -> usize {
        self.ids.len() - 1
    }

    fn continues(&self, earlier: &Self) -> bool {
        // From the end, where two turns of one conversation differ if they do.
        earlier.ids.len() < self.ids.len()
            && self.ids[..earlier.ids.len()].iter().rev().eq(earlier.ids.iter().rev())
    }

    fn absorb(&mut self, earlier: &Self) {
        self.turns += earlier.turns;
        for (ours, theirs) in self.generated.iter_mut().zip(&earlier.generated) {
            *ours |= theirs;
        }
    }
}

impl Corpus {
    /// Reads the ids and masks of the runs in `folders`. `codec` is the target's.
    pub fn open(folders: &[PathBuf], target: Target, codec: &Codec, selection: &Selection) -> Result<Self> {
        let taps = target.taps(selection.taps)?;
        let mut runs: Vec<Run> = Vec::new();
        let mut stores = Vec::new();
        for folder in folders {
            let run = Run::open(folder)?;
            run.manifest().check_tokenizer(codec)?;
            if let Some(first) = runs.first() {
                warn_of_other_model(first, &run);
            }
            // States give the ids away, so they are as private as the run.
            let manifest =
                fs::metadata(folder.join("manifest.json")).map_err(|error| Error::read(folder, error))?;
            stores.push(Store::new(folder, &target, taps, manifest.permissions().mode()));
            runs.push(run);
        }
        let documents = Selector::new(&target, &stores, selection)?.select(&runs)?;

        let tokenizer = codec.tokenizer()?;
        let markers = (0..target.vocabulary as u32)
            .filter(|id| tokenizer.is_marker(*id) || codec.end_ids().contains(id))
            .collect();
        Ok(Self { target, taps, documents, stores, markers })
    }

    /// How many rows were selected. Turns that were merged count as one.
    pub fn rows(&self) -> usize {
        self.documents.len()
    }

    /// Each run's folder of hidden states.
    pub fn states_folders(&self) -> impl Iterator<Item = &Path> {
        self.stores.iter().map(|store| &*store.folder)
    }

    /// The most tokens in a row.
    pub(crate) fn longest(&self) -> usize {
        self.documents.iter().map(|document| document.ids.len()).max().unwrap_or(0)
    }
}

fn warn_of_other_model(first: &Run, other: &Run) {
    if !other.manifest().has_model_of(first.manifest()) {
        let models = [first, other].map(|run| &run.manifest().model);
        tracing::warn!("{:?} and {:?} come from different models, {models:?}", first.path(), other.path());
    }
}

/// A corpus while its rows are read.
struct Selector<'a> {
    target: &'a Target,
    stores: &'a [Store],
    selection: &'a Selection,
    /// Counts the states' disk, if that is limited.
    planner: Option<Planner>,
    bytes: u64,
    /// Those that were merged into a later one are `None`.
    documents: Vec<Option<Document>>,
    /// The documents that a later turn may still continue, by a hash of their run, conversation and origin.
    unmerged: HashMap<u64, Vec<usize>>,
    /// A hash of each row's id and tokens.
    seen: HashSet<u64>,
    left_out: BTreeMap<&'static str, usize>,
    cut: usize,
}

impl<'a> Selector<'a> {
    fn new(target: &'a Target, stores: &'a [Store], selection: &'a Selection) -> Result<Self> {
        Ok(Self {
            target,
            stores,
            selection,
            planner: selection.max_disk.map(|_| Planner::new(stores)).transpose()?,
            bytes: 0,
            documents: Vec::new(),
            unmerged: HashMap::new(),
            seen: HashSet::new(),
            left_out: BTreeMap::new(),
            cut: 0,
        })
    }

    fn select(mut self, runs: &[Run]) -> Result<Vec<Document>> {
        let rows = runs.iter().enumerate().flat_map(|(index, run)| run.rows().map(move |row| (index, row)));
        for (place, (run, row)) in rows.enumerate() {
            let row = row?;
            let document = self.document(&row, run, place)?;
            if let Some(reason) = self.reason_to_drop(&row, &document) {
                *self.left_out.entry(reason).or_default() += 1;
                continue;
            }
            if !self.has_room_for(&document)? {
                tracing::warn!("--max-disk leaves out all but the first {place} rows");
                break;
            }
            self.cut += usize::from(document.ids.len() < row.input_ids.len());
            self.keep(document, &row);
        }
        self.report()?;
        Ok(self.documents.into_iter().flatten().collect())
    }

    fn document(&self, row: &Row, run: usize, place: usize) -> Result<Document> {
        let length = row.input_ids.len().min(self.selection.max_length.unwrap_or(usize::MAX));
        let ids = &row.input_ids[..length];
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.target.vocabulary)
            && self.selection.filters.reason_to_drop(row).is_none()
        {
            return Err(Error::Refused(format!(
                "row {:?} has the token id {id}, which {} lacks; give the model that wrote the run",
                row.id, self.target.name
            )));
        }
        Ok(Document {
            id: row.id.clone(),
            run,
            row: place,
            turns: 1,
            conversation: xxh3_64(row.conversation.as_bytes()),
            ids: ids.into(),
            generated: row.loss_mask[..length].iter().map(|&bit| bit == 1).collect(),
        })
    }

    fn reason_to_drop(&mut self, row: &Row, document: &Document) -> Option<&'static str> {
        if let Some(reason) = self.selection.filters.reason_to_drop(row) {
            return Some(reason);
        }
        if draft_positions(&document.generated).next().is_none() {
            let is_cut = document.ids.len() < row.input_ids.len();
            return Some(if is_cut { "answered after --max-length" } else { "answered with one token" });
        }
        let bytes: Vec<u8> = row.input_ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        let is_new = self.seen.insert(xxh3_64_with_seed(&bytes, xxh3_64(row.id.as_bytes())));
        (!is_new).then_some("repeated")
    }

    fn has_room_for(&mut self, document: &Document) -> Result<bool> {
        if let Some(max_rows) = self.selection.max_rows {
            return Ok(self.documents.len() < max_rows);
        }
        let (Some(planner), Some(max_disk)) = (&mut self.planner, self.selection.max_disk) else {
            return Ok(true);
        };
        self.bytes += self.stores[document.run].bytes_for(planner.add(document));
        if self.bytes > max_disk && self.documents.is_empty() {
            return Err(Error::Refused(format!(
                "the first row needs {} bytes; raise --max-disk",
                self.bytes
            )));
        }
        Ok(self.bytes <= max_disk)
    }

    /// Adds a document, in place of the longest earlier turn that it continues.
    fn keep(&mut self, mut document: Document, row: &Row) {
        if !self.selection.filters.keep_turns_apart {
            let key = [document.run as u64, document.conversation, row.origin as u64].map(u64::to_le_bytes);
            let relatives = self.unmerged.entry(xxh3_64(key.as_flattened())).or_default();
            let earlier =
                relatives.iter().filter_map(|&index| Some((index, self.documents[index].as_ref()?)));
            let continued = earlier.filter(|(_, earlier)| document.continues(earlier));
            if let Some((index, earlier)) = continued.max_by_key(|(_, earlier)| earlier.ids.len()) {
                document.absorb(earlier);
                self.documents[index] = None;
                relatives.retain(|&other| other != index);
            }
            if relatives.len() == MAX_UNMERGED {
                relatives.remove(0);
            }
            relatives.push(self.documents.len());
        }
        self.documents.push(Some(document));
    }

    /// Says what was left out or cut, and fails if that is everything.
    fn report(&self) -> Result<()> {
        let reasons: Vec<_> =
            self.left_out.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        let reasons = reasons.join(", ");
        if self.documents.is_empty() && reasons.is_empty() {
            return Err(Error::Refused("there are no rows yet; generate or capture some".into()));
        }
        if self.documents.is_empty() {
            return Err(Error::Refused(format!("there is nothing to learn from; rows left out: {reasons}")));
        }
        if !reasons.is_empty() {
            tracing::warn!("rows left out: {reasons}");
        }
        if let Some(max_length) = self.selection.max_length.filter(|_| self.cut > 0) {
            tracing::warn!("rows cut at --max-length {max_length}: {}", self.cut);
        }
        Ok(())
    }
}
