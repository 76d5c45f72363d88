//! The rows of a run that a drafter learns from.

use std::{collections::HashMap, fs, os::unix::fs::PermissionsExt, path::Path};

use truetoken_codec::Codec;
use truetoken_dataset::Run;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, Taps, Target,
    error::Result,
    states::{Prefix, Store},
};

/// A shorter prefix saves too little to be worth a second file's reading.
const MIN_SHARED_TOKENS: usize = 32;
/// How many of a conversation's latest rows are searched for a shared prefix.
const PREFIX_CANDIDATES: usize = 8;

/// Which of a run's tokens are used. Start from the default, as it will gain fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Selection {
    /// Rows are cut to this many tokens.
    pub max_length: usize,
    /// Only the run's first rows are taken: as many as have states that fit in this many bytes.
    pub max_disk: Option<u64>,
    /// By default, those that vLLM and SGLang take by default.
    pub taps: Option<Taps>,
}

impl Default for Selection {
    fn default() -> Self {
        Self { max_length: 8192, max_disk: None, taps: None }
    }
}

/// A run's rows, the model that wrote them, and the place of their hidden states.
#[derive(Debug)]
pub struct Corpus {
    pub(crate) target: Target,
    pub(crate) documents: Vec<Document>,
    pub(crate) store: Store,
    /// Markers and end tokens, which every draft vocabulary must have.
    pub(crate) markers: Vec<u32>,
}

/// One row, cut to length.
#[derive(Debug)]
pub(crate) struct Document {
    /// The row's place in the run, which names its file of states.
    pub(crate) row: usize,
    /// A hash of its conversation's id.
    pub(crate) conversation: u64,
    pub(crate) ids: Vec<u32>,
    pub(crate) generated: Vec<bool>,
    /// The start that it has in common with an earlier row.
    pub(crate) shared: Option<Prefix>,
}

impl Document {
    /// The positions `t` at which a server would start to draft: the model chose token `t + 1`, which the
    /// drafter reads, and token `t + 2`, which it guesses.
    pub(crate) fn draft_positions(&self) -> impl Iterator<Item = usize> {
        self.generated.windows(3).enumerate().filter(|(_, bits)| bits[1] && bits[2]).map(|(t, _)| t)
    }

    /// Its start, up to where it has `count` draft positions.
    pub(crate) fn start_with(&self, count: usize) -> Self {
        let end = self.draft_positions().take(count).last().map_or(0, |t| t + 3);
        Self { ids: self.ids[..end].into(), generated: self.generated[..end].into(), shared: None, ..*self }
    }

    /// Where the tokens start whose states it stores itself.
    pub(crate) fn own_start(&self) -> usize {
        self.shared.map_or(0, |prefix| prefix.tokens)
    }
}

impl Corpus {
    /// Reads the ids and masks of the run in `folder`. `codec` is the target's.
    pub fn open(folder: &Path, target: Target, codec: &Codec, selection: &Selection) -> Result<Self> {
        let run = Run::open(folder)?;
        run.manifest().check_tokenizer(codec)?;
        // States give the ids away, so they are as private as the run.
        let manifest =
            fs::metadata(folder.join("manifest.json")).map_err(|error| Error::read(folder, error))?;
        let store = Store::new(folder, &target, target.taps(selection.taps)?, manifest.permissions().mode());
        let documents = select(&run, &target, &store, selection)?;

        let tokenizer = codec.tokenizer()?;
        let markers = (0..target.vocabulary as u32)
            .filter(|id| tokenizer.is_marker(*id) || codec.end_ids().contains(id))
            .collect();
        Ok(Self { target, documents, store, markers })
    }

    /// How many rows were selected.
    pub fn rows(&self) -> usize {
        self.documents.len()
    }

    /// The folder of the hidden states.
    pub fn states_folder(&self) -> &Path {
        &self.store.folder
    }
}

fn select(run: &Run, target: &Target, store: &Store, selection: &Selection) -> Result<Vec<Document>> {
    let mut documents: Vec<Document> = Vec::new();
    let mut conversations: HashMap<u64, Vec<usize>> = HashMap::new();
    let mut bytes = 0;
    let mut short = 0;
    let mut defective = 0;
    for (row, stored) in run.rows().enumerate() {
        let stored = stored?;
        // As in an export. One runaway can have more tokens than a hundred sound rows.
        if !stored.defects.is_empty() {
            defective += 1;
            continue;
        }
        let length = stored.input_ids.len().min(selection.max_length);
        let mut document = Document {
            row,
            conversation: xxh3_64(stored.conversation.as_bytes()),
            ids: stored.input_ids[..length].into(),
            generated: stored.loss_mask[..length].iter().map(|&bit| bit == 1).collect(),
            shared: None,
        };
        if let Some(id) = document.ids.iter().find(|&&id| id as usize >= target.vocabulary) {
            let row = stored.id;
            let model = &target.name;
            return Err(Error::Refused(format!(
                "row {row:?} has the token id {id}, which {model} lacks; give the model that wrote the run"
            )));
        }
        if document.draft_positions().next().is_none() {
            short += 1;
            continue;
        }

        let relatives = conversations.entry(document.conversation).or_default();
        let candidates = relatives.iter().rev().take(PREFIX_CANDIDATES).map(|&index| &documents[index]);
        document.shared = longest_prefix(&document.ids, candidates);
        bytes += store.file_bytes(length - document.own_start());
        if selection.max_disk.is_some_and(|limit| bytes > limit) {
            if documents.is_empty() {
                return Err(Error::Refused(format!("the first row needs {bytes} bytes; raise --max-disk")));
            }
            tracing::warn!("--max-disk leaves out all but the run's first {row} rows");
            break;
        }
        relatives.push(documents.len());
        documents.push(document);
    }

    let mut left_out = Vec::new();
    if defective > 0 {
        left_out.push(format!("{defective} with defects"));
    }
    if short > 0 {
        let limit = selection.max_length;
        left_out.push(format!("{short} with fewer than two generated tokens within --max-length {limit}"));
    }
    let left_out = left_out.join(", and ");
    if documents.is_empty() && left_out.is_empty() {
        return Err(Error::read(run.path(), "it has no rows yet"));
    }
    if documents.is_empty() {
        return Err(Error::Refused(format!("there is nothing to learn from; rows left out: {left_out}")));
    }
    if !left_out.is_empty() {
        tracing::warn!("rows left out: {left_out}");
    }
    Ok(documents)
}

fn longest_prefix<'a>(ids: &[u32], candidates: impl Iterator<Item = &'a Document>) -> Option<Prefix> {
    // The last token is never shared, so that no file is empty.
    let shareable = &ids[..ids.len() - 1];
    let prefixes = candidates.map(|other| Prefix {
        row: other.row,
        tokens: shareable.iter().zip(&other.ids).take_while(|(ours, theirs)| ours == theirs).count(),
    });
    prefixes.filter(|prefix| prefix.tokens >= MIN_SHARED_TOKENS).max_by_key(|prefix| prefix.tokens)
}
