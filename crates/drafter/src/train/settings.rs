//! What the user chooses about training, and the defaults for the rest.

use std::{num::NonZeroUsize, path::PathBuf};

use serde::Serialize;

use crate::{Error, Selection, error::Result};

/// From this hidden size on, a model gets the defaults of published recipes.
const LARGE: usize = 2048;
const MAX_STEPS: usize = 16;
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
    /// Decides the first weights and the order of the rows.
    pub seed: u64,
}

impl Settings {
    /// For a model of this `hidden` size and this many generated `tokens`.
    pub(super) fn new(
        options: &Options,
        hidden: usize,
        tokens: usize,
        draft_vocabulary: usize,
    ) -> Result<Self> {
        let batch_tokens = chosen(options.batch_tokens, if hidden < LARGE { 512 } else { 8192 });
        let epochs = ENOUGH_UPDATES.div_ceil(tokens.div_ceil(batch_tokens)).clamp(MIN_EPOCHS, MAX_EPOCHS);
        // Under Adam, a layer's output moves in proportion to its width. A trained drafter needs less change.
        let learning_rate = if options.init.is_some() { 0.25 } else { 1.0 } / hidden.max(256) as f64;
        let settings = Self {
            epochs: chosen(options.epochs, epochs),
            draft_steps: chosen(options.draft_steps, if hidden < LARGE { 3 } else { 4 }),
            draft_vocabulary,
            batch_tokens,
            learning_rate: options.learning_rate.unwrap_or(learning_rate),
            seed: options.seed,
        };
        if settings.draft_steps > MAX_STEPS {
            Err(Error::Refused(format!("--draft-steps is at most {MAX_STEPS}")))
        } else if !(settings.learning_rate > 0.0 && settings.learning_rate.is_finite()) {
            Err(Error::Refused("--learning-rate must be above 0".into()))
        } else {
            Ok(settings)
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
