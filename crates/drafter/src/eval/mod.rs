//! Measures a drafter where it will work: in decoding, on the embedded engine or on a server.

mod answer;
mod charts;
mod embedded;
mod html;
mod lookup;
mod report;
mod segments;
mod upstream;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use truetoken_codec::{Codec, Conversation, Quoting, Start};
use truetoken_dataset::prompts::Mix;
use truetoken_engine::DrafterConfig;

pub use self::{
    report::{Acceptance, Figures, Report, SegmentFigures, Speed},
    segments::Segment,
};
use crate::{Curve, Error, Point, error::Result};

/// How the prompts are answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most tokens in one answer.
    pub max_tokens: usize,
    /// 0 takes the likeliest token. No other sampling setting applies.
    pub temperature: f64,
    /// Decides each answer's seed.
    pub seed: u64,
    /// Whether the model reasons first; by default, as its template has it.
    pub thinking: Option<bool>,
    /// The length of a chain of drafts. A server uses the length that it was launched with.
    pub draft_tokens: usize,
    /// How many prompts of each source the embedded engine also answers without the drafter, to time both.
    pub timed: usize,
    /// The embedded engine's threads; by default, one for each CPU.
    pub threads: Option<NonZeroUsize>,
    /// The most requests that a server has in flight.
    pub concurrency: NonZeroUsize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_tokens: 256,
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

/// A drafter, and the prompts to try it on.
#[derive(Debug)]
pub struct Evaluation {
    folder: PathBuf,
    /// The ids that it can propose, in rising order.
    vocabulary: Vec<u32>,
    curve: Vec<Point>,
    model: String,
    codec: Arc<Codec>,
    settings: Settings,
    /// Each source's name and questions.
    sources: Vec<(String, Vec<Question>)>,
}

/// The opening of a conversation, which the model answers once.
#[derive(Debug)]
struct Question {
    conversation: Conversation,
    ids: Vec<u32>,
    start: Start,
    seed: u32,
}

impl Evaluation {
    /// Reads the drafter in `folder`, and renders the prompts for the `model` that `codec` belongs to.
    pub fn new(
        folder: &Path,
        model: &str,
        codec: Arc<Codec>,
        prompts: &Mix,
        settings: Settings,
    ) -> Result<Self> {
        let config = DrafterConfig::read(folder)?;
        let theirs = config.vocab_size;
        let ours = codec.tokenizer()?.len();
        if theirs < ours {
            return Err(Error::Refused(format!(
                "the drafter in {} is for another model: it expects {theirs} token ids, and {model} has {ours}",
                folder.display()
            )));
        }
        let mut vocabulary = config.vocabulary()?;
        vocabulary.sort_unstable();

        let chosen = prompts.counts().iter().filter(|count| count.selected > 0);
        let mut sources: Vec<_> = chosen.map(|count| (count.source.clone(), Vec::new())).collect();
        for (index, prompt) in (0u64..).zip(prompts.prompts()) {
            let prompt = prompt?;
            let mut conversation = prompt.opening();
            conversation.thinking = settings.thinking;
            let rendered = codec.render(&conversation, Quoting::Guarded)?;
            let start = Start::after(&rendered.text, codec.family());
            // Some servers' seeds have 31 bits.
            let seed =
                (xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), settings.seed) >> 33) as u32;
            if let Some((_, questions)) = sources.iter_mut().find(|(name, _)| name == prompt.source()) {
                questions.push(Question { conversation, ids: rendered.ids, start, seed });
            }
        }
        let curve = Curve::read(folder)?;
        Ok(Self { folder: folder.into(), vocabulary, curve, model: model.into(), codec, settings, sources })
    }

    /// How many prompts there are.
    pub fn prompts(&self) -> usize {
        self.sources.iter().map(|(_, questions)| questions.len()).sum()
    }

    /// The questions that leave room for a whole answer in a context of this length.
    fn fitting<'a>(
        &self,
        questions: &'a [Question],
        context: usize,
    ) -> impl Iterator<Item = &'a Question> + use<'a> {
        // A larger limit than this is not meant to be reached.
        let room = self.settings.max_tokens.min(context / 2);
        questions.iter().filter(move |question| question.ids.len() + room < context)
    }
}
