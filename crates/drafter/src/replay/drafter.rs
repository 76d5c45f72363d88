//! An EAGLE-3 drafter's guesses, from a run's stored states.

use std::path::{Path, PathBuf};

use candle_core::{Device, Tensor};
use half::bf16;
use truetoken_codec::Codec;
use truetoken_engine::DrafterConfig;

use crate::{
    Corpus, Selection, Target,
    checkpoint::{Checkpoint, PerParameter},
    corpus::Document,
    error::Result,
    model::{Batch, Model},
};

/// The longest chain that is tried. Drafters are trained for three to seven steps.
pub(super) const STEPS: usize = 8;
/// Bounds the logits that are held at once, and so how many of a row's positions are computed together.
const MAX_LOGITS: usize = 1 << 27;

/// A drafter, and the stored states of the run that it is tried on.
pub struct StoredDrafter {
    pub(super) folder: PathBuf,
    corpus: Corpus,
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
    /// Loads the drafter in `folder` for the first `max_length` tokens of each row of `run`, which `target` wrote.
    pub fn open(folder: &Path, run: &Path, target: Target, codec: &Codec, max_length: usize) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder, Some(&target))?;
        let taps = Some(DrafterConfig::read(folder)?.taps(target.layers)?);
        let corpus =
            Corpus::open(run, target, codec, &Selection { max_length, taps, ..Selection::default() })?;
        let longest = corpus.documents.iter().map(|document| document.ids.len()).max().unwrap_or(0);
        let config = checkpoint.config.clone();
        let model =
            Model::new(config, checkpoint.vocabulary.clone(), &corpus.target, STEPS, longest, &Device::Cpu)?;
        let weights = model.weights(&checkpoint.values()?)?;
        Ok(Self { folder: folder.into(), corpus, model, weights })
    }

    /// For the run's row at this place. They cover no token if it has no states.
    pub(super) fn guesses(&self, row: usize) -> Result<RightGuesses> {
        let Corpus { documents, store, .. } = &self.corpus;
        let Ok(index) = documents.binary_search_by_key(&row, |document| document.row) else {
            return Ok(RightGuesses::default());
        };
        let document = &documents[index];
        if !store.has(document)? {
            return Ok(RightGuesses::default());
        }
        let states = store.read(document)?;
        let mut right = vec![0; document.ids.len()];
        let positions: Vec<usize> = document.draft_positions().collect();
        for positions in positions.chunks((MAX_LOGITS / STEPS / self.model.vocabulary.len()).max(1)) {
            for (position, count) in positions.iter().zip(self.count_right(document, &states, positions)?) {
                // The drafter has then read the token after the position too.
                right[position + 2] = count;
            }
        }
        Ok(RightGuesses(right))
    }

    /// How many drafts are right from each of some consecutive draft `positions`.
    fn count_right(&self, document: &Document, states: &[bf16], positions: &[usize]) -> Result<Vec<u8>> {
        let end = document.ids.len().min(positions[positions.len() - 1] + 2 + STEPS);
        let mut generated = document.generated[..end].to_vec();
        generated[..=positions[0]].fill(false);
        let part = Document { ids: document.ids[..end].into(), generated, shared: None, ..*document };
        let states = states[..end * self.corpus.store.width()].to_vec();
        let batch = Batch::pack(&[(&part, states)], &self.corpus.target)?;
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
