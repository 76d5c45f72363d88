//! Trains a drafter on some runs.

mod curve;
mod device;
mod optimiser;
mod piece;
mod saved;
mod schedule;
mod session;
mod settings;
mod start;
mod validation;
mod vocabulary;

use std::{
    fs::File,
    num::NonZeroUsize,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

pub use curve::{Curve, Point};
pub(crate) use device::open as open_device;
pub(crate) use optimiser::Optimiser;
use serde::Serialize;
use serde_json::{Value, json};
pub use settings::{Device, Loss, Norms, Options, Settings};
use truetoken_codec::Codec;
pub use validation::Validation;
use xxhash_rust::xxh3::Xxh3;

use self::{
    saved::{Identity, RowHandling, Saved},
    schedule::Split,
    session::{Loader, Session},
};
use crate::{
    Corpus, Error, Target,
    checkpoint::{self, Checkpoint, Config, Parameter},
    corpus::Document,
    error::Result,
    files,
    model::Model,
    states::Store,
};

/// Disk for each weight: its f32 value and two moments, and its bf16 export, all twice while they are replaced.
const BYTES_PER_WEIGHT: u64 = 2 * (3 * 4 + 2);

/// A training run that is ready to start or resume, once its corpus has its states.
pub struct Training {
    corpus: Corpus,
    model: Model,
    init: Option<Checkpoint>,
    plan: Plan,
    identity: Identity,
    rows: RowHandling,
    saved: Option<Saved>,
    out: PathBuf,
    _lock: File,
}

/// What a training run will do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The options, with the defaults filled in.
    pub settings: Settings,
    /// How many weights are trained.
    pub parameters: usize,
    /// The rows that are learnt from.
    pub training_rows: usize,
    /// The generated tokens in them that the drafter is asked to guess.
    pub training_tokens: usize,
    /// The rows that are held out.
    pub validation_rows: usize,
    /// How many updates there are in all.
    pub steps: usize,
    /// How many of them were made before.
    pub resumed_steps: usize,
}

/// How a call to [`Training::run`] ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// How many updates the checkpoint has had. It is finished if that is [`Plan::steps`].
    pub step: usize,
    /// The results of the drafter that training started from, if there was one.
    pub before: Option<Validation>,
    /// The latest results.
    pub after: Option<Validation>,
}

impl Training {
    /// Checks all that it can before any state is extracted, and locks `out`. `codec` is the target's.
    pub fn prepare(
        runs: &[PathBuf],
        target: Target,
        codec: &Codec,
        out: &Path,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut options = options.clone();
        let saved_rows = Saved::complete(out, &mut options)?;
        options.check()?;
        let device = device::open(options.device)?;
        let init = options.init.as_ref().map(|folder| Checkpoint::open(folder, Some(&target))).transpose()?;
        if let Some(init) = &init {
            options.selection.taps = init.config.taps;
        }
        let corpus = Corpus::open(runs, target, codec, &options.selection)?;
        let rows = RowHandling {
            max_length: options.selection.max_length,
            max_count_difference: options.selection.filters.max_count_difference,
            keep_turns_apart: options.selection.filters.keep_turns_apart,
            keep_whole: saved_rows.is_some_and(|rows| rows.keep_whole),
            taken: corpus.documents.iter().map(|document| document.turns).sum(),
        };

        let split = Split::new(&corpus.documents, options.validation)?;
        let (mut config, vocabulary) = match &init {
            Some(init) => (init.config.clone(), init.vocabulary.clone()),
            None => {
                let size = options.draft_vocabulary.map(NonZeroUsize::get);
                let ids = vocabulary::choose(&corpus, &split.training, size)?;
                (Config::fresh(&corpus.target, corpus.taps, ids.len())?, ids)
            }
        };
        let training_tokens = split.training.iter().map(|row| row.draft_positions().count()).sum();
        let settings = Settings::new(&options, &corpus, training_tokens, vocabulary.len());
        settings.shape(&mut config);
        let mut plan = Plan {
            parameters: Parameter::count(&config),
            training_rows: split.training.len(),
            training_tokens,
            validation_rows: split.validation.len(),
            steps: count_steps(&pieces(split, &rows, &settings, &config), &settings),
            resumed_steps: 0,
            settings,
        };
        let draft_steps = plan.settings.draft_steps;
        let mut model =
            Model::new(config, vocabulary, &corpus.target, draft_steps, corpus.longest(), &device)?;
        model.loss = plan.settings.loss;

        let identity = identify(&corpus, init.as_ref(), &plan.settings)?;
        if !Saved::is_in(out) {
            checkpoint::check_vacant(out)?;
        }
        let _lock = files::lock(out)?;
        let saved = Saved::open(out, &identity)?;
        let bytes = BYTES_PER_WEIGHT * plan.parameters as u64;
        match &saved {
            Some(saved) => plan.resumed_steps = saved.step(),
            None => files::check_room(&[(out, bytes)], "give another --out")?,
        }
        Ok(Self { corpus, model, init, plan, identity, rows, saved, out: out.into(), _lock })
    }

    /// The rows, whose missing states must be extracted before [`Self::run`].
    pub fn corpus(&self) -> &Corpus {
        &self.corpus
    }

    /// What it will do.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Trains, and blocks until the end or until `observe`, which hears of every update, breaks. Either way it
    /// saves, and the same run prepared again ends with the same bytes as if it had never stopped.
    pub fn run(self, observe: impl FnMut(&Point) -> ControlFlow<()> + Send) -> Result<Report, Error> {
        let states: Vec<_> = self.corpus.stores.iter().map(Store::inventory).collect::<Result<_>>()?;
        let loader = Loader { job: &self, states: &states };
        // On one of rayon's own threads, the many small operations start without waking another.
        rayon::scope(|_| Session::open(loader)?.run(observe))
    }
}

/// The rows as they go into batches.
fn pieces<'a>(split: Split<'a>, rows: &RowHandling, settings: &Settings, config: &Config) -> Split<'a> {
    if rows.keep_whole { split } else { split.cut(settings.batch_tokens, config.window) }
}

fn count_steps(pieces: &Split, settings: &Settings) -> usize {
    let epochs = 0..settings.epochs;
    epochs
        .map(|epoch| schedule::epoch(&pieces.training, settings.batch_tokens, settings.seed, epoch).len())
        .sum()
}

fn identify(corpus: &Corpus, init: Option<&Checkpoint>, settings: &Settings) -> Result<Identity> {
    let mut rows = Xxh3::new();
    for Document { ids, generated, conversation, .. } in &corpus.documents {
        let tokens =
            ids.iter().zip(generated).flat_map(|(&id, &chosen)| (id << 1 | u32::from(chosen)).to_le_bytes());
        rows.update(&tokens.chain(conversation.to_le_bytes()).collect::<Vec<_>>());
    }
    let mut identity = Identity::new();
    identity.insert("model".into(), json!(corpus.target.fingerprint));
    identity.insert("rows".into(), json!(format!("{} with hash {:016x}", corpus.rows(), rows.digest())));
    identity.insert("taps".into(), json!(corpus.taps));
    identity.insert("starting_drafter".into(), json!(init.map(Checkpoint::digest).transpose()?));
    if let Value::Object(settings) = json!(settings) {
        identity.extend(settings);
    }
    Ok(identity)
}
