//! An EAGLE-3 drafter's guesses, from a run's stored states.

use std::path::{Path, PathBuf};

use candle_core::{Device, Tensor};
use truetoken_codec::Codec;
use truetoken_engine::DrafterConfig;

use crate::{
    Corpus, Selection, Target,
    checkpoint::{Checkpoint, PerParameter},
    corpus::{Document, draft_positions},
    error::Result,
    model::{Batch, Excerpt, Model},
    states::Inventory,
};

/// The longest chain that is tried. Drafters are trained for three to seven steps.
pub(super) const STEPS: usize = 8;
/// Bounds the logits that are held at once, and so how many of a row's positions are computed together.
const MAX_LOGITS: usize = 1 << 27;

/// A drafter, and the stored states of the run that it is tried on.
pub struct StoredDrafter {
    pub(super) folder: PathBuf,
    corpus: Corpus,
    states: Inventory,
    model: Model,
    weights: PerParameter<Tensor>,
}

/// For each number of a row's tokens, how many of the drafts that follow them are right.
#[derive(Default)]
pub(super) struct RightGuesses(Vec<u8>);

impl RightGuesses {
    pub(super) fn after(&self, known: usize) -> usize {
        self.0.get(known).map_or(0, |&right| right.into())
    }

    pub(super) fn tokens_covered(&self) -> usize {
        self.0.len()
    }
}

impl StoredDrafter {
    /// Loads the drafter in `folder` for the rows of `run`, which `target` wrote.
    pub fn open(folder: &Path, run: &Path, target: Target, codec: &Codec) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder, Some(&target))?;
        let taps = Some(DrafterConfig::read(folder)?.taps(target.layers)?);
        let mut selection = Selection { taps, ..Selection::default() };
        selection.filters.keep_turns_apart = true;
        let corpus = Corpus::open(&[run.into()], target, codec, &selection)?;
        let states = corpus.stores[0].inventory()?;
        let longest = corpus.longest();
        let config = checkpoint.config.clone();
        let model =
            Model::new(config, checkpoint.vocabulary.clone(), &corpus.target, STEPS, longest, &Device::Cpu)?;
        let weights = model.weights(&checkpoint.values()?)?;
        Ok(Self { folder: folder.into(), corpus, states, model, weights })
    }

    /// For the run's row at this place. They cover the tokens that have states, or none if its answer has none.
    pub(super) fn guesses(&self, row: usize) -> Result<RightGuesses> {
        let documents = &self.corpus.documents;
        let Ok(index) = documents.binary_search_by_key(&row, |document| document.row) else {
            return Ok(RightGuesses::default());
        };
        let document = &documents[index];
        // The last token is only guessed, and needs no states.
        let covered = document.ids.len().min(self.states.stored_tokens(document) + 1);
        let positions: Vec<usize> = draft_positions(&document.generated[..covered]).collect();
        if positions.is_empty() {
            return Ok(RightGuesses::default());
        }
        let mut right = vec![0; covered];
        for positions in positions.chunks((MAX_LOGITS / STEPS / self.model.vocabulary.len()).max(1)) {
            for (position, count) in positions.iter().zip(self.count_right(document, covered, positions)?) {
                // The drafter has then read the token after the position too.
                right[position + 2] = count;
            }
        }
        Ok(RightGuesses(right))
    }

    /// How many drafts are right from each of some consecutive draft `positions`.
    fn count_right(&self, document: &Document, covered: usize, positions: &[usize]) -> Result<Vec<u8>> {
        let end = covered.min(positions[positions.len() - 1] + 2 + STEPS);
        let excerpt = Excerpt::read(&self.states, document, positions[0]..end - 2, self.model.config.window)?;
        let batch = Batch::pack(&[excerpt], &self.corpus.target)?;
        let (outcome, _) = self.model.score(&self.weights, &batch)?;

        let mut counts = Vec::new();
        for row in 0..positions.len() {
            let labels = &batch.labels[row..][..batch.reach[row] as usize];
            let steps = outcome.guesses.iter().zip(labels);
            counts.push(steps.take_while(|(guesses, label)| guesses[row] == **label).count() as u8);
        }
        Ok(counts)
    }
}
