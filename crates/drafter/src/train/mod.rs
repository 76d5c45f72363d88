//! Trains a drafter on a run.

mod curve;
mod device;
mod optimiser;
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
pub use settings::{Device, Options, Settings};
use truetoken_codec::Codec;
pub use validation::Validation;
use xxhash_rust::xxh3::Xxh3;

use self::{
    saved::{Identity, Saved},
    session::Session,
};
use crate::{
    Corpus, Error, Target,
    checkpoint::{self, Checkpoint, Config, Parameter},
    corpus::Document,
    error::Result,
    files,
    model::Model,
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
        run: &Path,
        target: Target,
        codec: &Codec,
        out: &Path,
        options: &Options,
    ) -> Result<Self, Error> {
        let device = device::open(options.device)?;
        let init = options.init.as_ref().map(|folder| Checkpoint::open(folder, Some(&target))).transpose()?;
        let mut selection = options.selection.clone();
        if let Some(init) = &init {
            if selection.taps.is_some() || options.draft_vocabulary.is_some() {
                return Err(Error::Refused("--init brings its own taps and draft vocabulary".into()));
            }
            selection.taps = init.config.taps;
        }
        let corpus = Corpus::open(run, target, codec, &selection)?;
        let target = &corpus.target;
        let schedule::Split { training, validation } = schedule::split(&corpus.documents)?;

        let (config, vocabulary) = match &init {
            Some(init) => (init.config.clone(), init.vocabulary.clone()),
            None => {
                let ids =
                    vocabulary::choose(&corpus, &training, options.draft_vocabulary.map(NonZeroUsize::get))?;
                (Config::fresh(target, corpus.store.taps, ids.len())?, ids)
            }
        };
        let training_tokens = training.iter().map(|document| document.draft_positions().count()).sum();
        let settings = Settings::new(options, target.hidden, training_tokens, vocabulary.len())?;
        let steps = (0..settings.epochs)
            .map(|epoch| schedule::epoch(&training, settings.batch_tokens, settings.seed, epoch).len())
            .sum();
        let sizes =
            Parameter::all(&config).into_iter().map(|one| one.shape(&config).iter().product::<usize>());
        let mut plan = Plan {
            parameters: sizes.sum(),
            training_rows: training.len(),
            training_tokens,
            validation_rows: validation.len(),
            steps,
            resumed_steps: 0,
            settings,
        };
        let longest = corpus.documents.iter().map(|document| document.ids.len()).max().unwrap_or(0);
        let model = Model::new(config, vocabulary, target, plan.settings.draft_steps, longest, &device)?;

        let identity = identify(&corpus, init.as_ref(), &plan.settings)?;
        if !Saved::is_in(out) {
            checkpoint::check_vacant(out)?;
        }
        let _lock = files::lock(out)?;
        let saved = Saved::open(out, &identity)?;
        match &saved {
            Some(saved) => plan.resumed_steps = saved.step(),
            None => files::check_room(out, BYTES_PER_WEIGHT * plan.parameters as u64, "give another --out")?,
        }
        Ok(Self { corpus, model, init, plan, identity, saved, out: out.into(), _lock })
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
        // On one of rayon's own threads, the many small operations start without waking another.
        rayon::scope(|_| Session::open(&self)?.run(observe))
    }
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
    identity.insert("taps".into(), json!(corpus.store.taps));
    identity.insert("starting_drafter".into(), json!(init.map(Checkpoint::digest).transpose()?));
    if let Value::Object(settings) = json!(settings) {
        identity.extend(settings);
    }
    Ok(identity)
}
