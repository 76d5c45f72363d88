//! What the user chooses about training, and the defaults for the rest.

use std::{num::NonZeroUsize, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Corpus, Error, Selection, checkpoint::Config, error::Result};

/// From this hidden size on, a model gets the defaults of published recipes.
const LARGE: usize = 2048;
const MAX_STEPS: usize = 16;
/// A window must hold a whole chain of drafts, and some of its context.
const MIN_WINDOW: usize = 2 * MAX_STEPS;
/// Without a window, time grows with the square of a row's length, and memory with its length. So a fresh drafter
/// gets speculators' default one if any row is longer than this.
const LONG_ROW: usize = 8192;
const DEFAULT_WINDOW: usize = 2048;
/// A small run is repeated until it gives about this many updates, within the two limits below.
const ENOUGH_UPDATES: usize = 1200;
const MIN_EPOCHS: usize = 3;
const MAX_EPOCHS: usize = 20;
/// The share of the updates over which the learning rate rises, and that over which it falls to zero.
const WARM_UP: f64 = 0.03;
const DECAY: f64 = 0.5;

/// Where a drafter is trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// On all cores, in f32.
    #[default]
    Cpu,
    /// On the first visible NVIDIA GPU, in bf16 with f32 master weights. It needs the `cuda` feature.
    Cuda,
}

/// Where a fresh drafter has norms beside those of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Norms {
    /// Nowhere.
    #[serde(rename = "eagle3")]
    Eagle3,
    /// On each tap (`fc_norm`), and on what one step hands to the next (`norm_output`).
    #[serde(rename = "eagle3.1")]
    Eagle31,
}

/// What training lowers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Loss {
    /// The cross-entropy with the model's distribution, whose gradient is that of the KL divergence.
    CrossEntropy,
    /// The hybrid LK loss, which turns from that to the rate of rejection as the drafter improves. Only on the CPU.
    Lk,
}

/// How to train. What is left unset suits the model and the run. Start from the default, as it will gain fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The tokens to learn from.
    pub selection: Selection,
    /// A drafter to start from. It brings its own shape, vocabulary and taps.
    pub init: Option<PathBuf>,
    /// Where to compute.
    pub device: Device,
    /// Passes over the rows.
    pub epochs: Option<NonZeroUsize>,
    /// How many tokens ahead the drafter is trained to draft.
    pub draft_steps: Option<NonZeroUsize>,
    /// How many tokens a fresh drafter can propose.
    pub draft_vocabulary: Option<NonZeroUsize>,
    /// About how many generated tokens go into one update.
    pub batch_tokens: Option<NonZeroUsize>,
    /// The peak learning rate.
    pub learning_rate: Option<f64>,
    /// The norms of a fresh drafter.
    pub norms: Option<Norms>,
    /// How many of the latest tokens the drafter attends to, or 0 for all.
    pub window: Option<usize>,
    /// What training lowers.
    pub loss: Option<Loss>,
    /// The share of the turns, between 0 and 1, that are held out.
    pub validation: Option<f64>,
    /// Decides the first weights and the order of the rows.
    pub seed: u64,
}

/// The options, with the defaults filled in. A run resumes only with the same ones.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// Passes over the rows.
    pub epochs: usize,
    /// How many tokens ahead the drafter is trained to draft.
    pub draft_steps: usize,
    /// How many tokens it can propose.
    pub draft_vocabulary: usize,
    /// About how many generated tokens go into one update.
    pub batch_tokens: usize,
    /// The peak learning rate.
    pub learning_rate: f64,
    /// The drafter's norms, unless it has those of the one that it started from.
    pub norms: Option<Norms>,
    /// How many of the latest tokens it attends to, or 0 for all, unless that is as in the one that it started from.
    pub window: Option<usize>,
    /// What training lowers.
    pub loss: Loss,
    /// The share of the turns that are held out, if it was chosen.
    pub validation: Option<f64>,
    /// Decides the first weights and the order of the rows.
    pub seed: u64,
}

impl Options {
    /// Refuses what no corpus could make right.
    pub(super) fn check(&self) -> Result<()> {
        let has_shape =
            self.selection.taps.is_some() || self.draft_vocabulary.is_some() || self.norms.is_some();
        let problem = if self.init.is_some() && has_shape {
            "--init brings its own taps, draft vocabulary and norms".into()
        } else if self.draft_steps.is_some_and(|steps| steps.get() > MAX_STEPS) {
            format!("--draft-steps is at most {MAX_STEPS}")
        } else if self.learning_rate.is_some_and(|rate| !(rate > 0.0 && rate.is_finite())) {
            "--learning-rate must be above 0".into()
        } else if self.window.is_some_and(|window| window > 0 && window < MIN_WINDOW) {
            format!("--window is at least {MIN_WINDOW}, or 0 for the whole context")
        } else if self.validation.is_some_and(|share| !(share > 0.0 && share < 1.0)) {
            "--validation must be above 0 and below 1".into()
        } else if self.device == Device::Cuda && self.loss == Some(Loss::Lk) {
            "--loss lk runs only on the CPU; give --loss cross-entropy, or train with speculators".into()
        } else {
            return Ok(());
        };
        Err(Error::Refused(problem))
    }
}

impl Settings {
    /// For a corpus with this many generated `tokens` to learn from.
    pub(super) fn new(options: &Options, corpus: &Corpus, tokens: usize, draft_vocabulary: usize) -> Self {
        let hidden = corpus.target.hidden;
        let is_fresh = options.init.is_none();
        let window = if corpus.longest() > LONG_ROW { DEFAULT_WINDOW } else { 0 };
        let batch_tokens = chosen(options.batch_tokens, if hidden < LARGE { 512 } else { 8192 });
        let epochs = ENOUGH_UPDATES.div_ceil(tokens.div_ceil(batch_tokens)).clamp(MIN_EPOCHS, MAX_EPOCHS);
        // Under Adam, a layer's output moves in proportion to its width. A trained drafter needs less change.
        let learning_rate = if is_fresh { 1.0 } else { 0.25 } / hidden.max(256) as f64;
        Self {
            epochs: chosen(options.epochs, epochs),
            draft_steps: chosen(options.draft_steps, if hidden < LARGE { 3 } else { 4 }),
            draft_vocabulary,
            batch_tokens,
            learning_rate: options.learning_rate.unwrap_or(learning_rate),
            norms: options.norms.or(is_fresh.then_some(Norms::Eagle3)),
            window: options.window.or(is_fresh.then_some(window)),
            loss: options.loss.unwrap_or(Loss::CrossEntropy),
            validation: options.validation,
            seed: options.seed,
        }
    }

    /// Gives a drafter the norms and the window.
    pub(super) fn shape(&self, config: &mut Config) {
        if self.norms == Some(Norms::Eagle31) {
            config.variant.fc_norm = true;
            config.variant.norm_output = true;
        }
        if let Some(window) = self.window {
            config.window = (window > 0).then_some(window);
        }
    }

    /// The rate of update `step`, from 1, of `steps`: it rises, holds and falls, in straight lines.
    pub(super) fn learning_rate_at(&self, step: usize, steps: usize) -> f64 {
        let rise = step as f64 / (WARM_UP * steps as f64);
        let fall = (steps + 1 - step) as f64 / (DECAY * steps as f64);
        self.learning_rate * rise.min(fall).min(1.0)
    }
}

fn chosen(option: Option<NonZeroUsize>, default: usize) -> usize {
    option.map_or(default, NonZeroUsize::get)
}
