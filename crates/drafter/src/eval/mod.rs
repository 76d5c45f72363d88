//! Measures speculation where it will work: in decoding, on the embedded engine or on a server.

mod answer;
mod charts;
mod dialogue;
mod embedded;
mod html;
mod lookup;
pub(crate) mod page;
pub(crate) mod repetition;
mod report;
pub(crate) mod segments;
mod upstream;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use truetoken_codec::Codec;
use truetoken_engine::DrafterConfig;

use self::dialogue::Source;
pub use self::{
    report::{Acceptance, Figures, Report, SegmentFigures, Speed},
    segments::Segment,
};
use crate::{Curve, Error, Point, error::Result};

/// How the prompts are answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most tokens in one answer. By default the model ends it, or a run's own limit, a loop or 16,384 tokens.
    pub max_tokens: Option<usize>,
    /// The most turns of one conversation; by default, all.
    pub turns: Option<NonZeroUsize>,
    /// 0 takes the likeliest token. No other sampling setting applies.
    pub temperature: f64,
    /// Decides each answer's seed.
    pub seed: u64,
    /// Whether the model reasons first; by default, as its template has it.
    pub thinking: Option<bool>,
    /// The length of the drafter's chain. A server uses the length that it was launched with.
    pub draft_tokens: usize,
    /// How many of each source's answers the embedded engine times, as it serves and without drafts.
    pub timed: usize,
    /// The embedded engine's threads; by default, one for each CPU.
    pub threads: Option<NonZeroUsize>,
    /// The most requests that a server has in flight.
    pub concurrency: NonZeroUsize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_tokens: None,
            turns: None,
            temperature: 0.0,
            seed: 0,
            thinking: None,
            draft_tokens: truetoken_engine::Options::default().draft_tokens,
            timed: 10,
            threads: None,
            concurrency: NonZeroUsize::new(8).expect("it is not zero"),
        }
    }
}

/// The conversations to measure speculation on, and any drafter.
#[derive(Debug)]
pub struct Evaluation {
    drafter: Option<Drafter>,
    model: String,
    codec: Arc<Codec>,
    settings: Settings,
    sources: Vec<Source>,
}

#[derive(Debug)]
struct Drafter {
    folder: PathBuf,
    /// The ids that it can propose, in rising order. Unknown for a kind that only a server can load.
    vocabulary: Option<Vec<u32>>,
    curve: Vec<Point>,
}

impl Evaluation {
    /// For the `model` that `codec` belongs to. It has no conversations yet, and no drafter.
    pub fn new(model: &str, codec: Arc<Codec>, settings: Settings) -> Self {
        Self { drafter: None, model: model.into(), codec, settings, sources: Vec::new() }
    }

    /// Names the drafter that is measured. One that truetoken cannot run will do for a server.
    pub fn set_drafter(&mut self, folder: &Path) -> Result<()> {
        let mut vocabulary = None;
        if let Ok(config) = DrafterConfig::read(folder) {
            self.check_vocabulary_size(config.vocab_size, folder)?;
            vocabulary = config.vocabulary().ok();
        }
        if let Some(vocabulary) = &mut vocabulary {
            vocabulary.sort_unstable();
        }
        self.drafter = Some(Drafter { folder: folder.into(), vocabulary, curve: Curve::read(folder)? });
        Ok(())
    }

    fn check_vocabulary_size(&self, theirs: usize, folder: &Path) -> Result<()> {
        let ours = self.codec.tokenizer()?.len();
        if theirs >= ours {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the drafter in {} is for another model: it expects {theirs} token ids, and {} has {ours}",
            folder.display(),
            self.model
        )))
    }
}
