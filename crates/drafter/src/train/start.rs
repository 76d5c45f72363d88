//! The weights that training starts from, and the scales that it reads the taps at.

use rand_pcg::{
    Pcg64Mcg,
    rand_core::{Rng, SeedableRng},
};

use crate::{
    Target,
    checkpoint::{Config, Parameter, PerParameter},
    error::Result,
    model::{Batch, Model, widen},
};

/// Enlarges the tied queries and keys, until a row's score for itself stands out among hundreds.
const SELF_ATTENTION_GAIN: f32 = 2.0;

/// A fresh drafter. Its head and final norm are the target's, so that it starts by knowing which tokens are alike.
pub(super) fn fresh(model: &Model, target: &Target, seed: u64) -> Result<PerParameter<Vec<f32>>> {
    let config = &model.config;
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let mut values = PerParameter::new();
    for parameter in Parameter::all(config) {
        let initial = match (parameter, &parameter.shape(config)[..]) {
            (Parameter::Head, _) => target.head_rows(&model.vocabulary)?.into_iter().map(widen).collect(),
            (Parameter::FinalNorm, _) => target.norm.clone(),
            (_, &[outputs, inputs]) => {
                (0..outputs * inputs).map(|_| uniform(&mut random) / (inputs as f32).sqrt()).collect()
            }
            (_, shape) => vec![1.0; shape[0]],
        };
        values.insert(parameter, initial);
    }
    attend_to_self(config, &mut values);
    Ok(values)
}

/// From -1 to 1.
fn uniform(random: &mut Pcg64Mcg) -> f32 {
    random.next_u32().cast_signed() as f32 / i32::MAX as f32
}

/// Makes the queries of half the heads equal to their keys, so that a row attends mostly to itself there.
///
/// The token that a row reads is not on its residual path, and reaches its output only in that way. From random
/// queries, finding that out takes a good part of a short run.
fn attend_to_self(config: &Config, values: &mut PerParameter<Vec<f32>>) {
    let head = config.head_dim * 2 * config.hidden;
    let group = config.heads / config.kv_heads;
    let keys =
        &mut values.get_mut(&Parameter::KeyValue).expect("it has keys")[..config.kv_heads.div_ceil(2) * head];
    keys.iter_mut().for_each(|weight| *weight *= SELF_ATTENTION_GAIN);
    let keys = keys.to_vec();
    let queries = values.get_mut(&Parameter::Query).expect("it has queries");
    for (queries, key) in queries.chunks_mut(group * head).zip(keys.chunks(head)) {
        queries.chunks_mut(head).for_each(|query| query.copy_from_slice(key));
    }
}

/// For each column of the taps, the power of two that brings it nearest to unit size.
///
/// Taps differ in size by orders of magnitude, between layers and between channels, so without this a few columns
/// would drown the rest and decide the learning rate. A checkpoint has the scales folded into `fc`, exactly.
pub(super) struct TapScales(pub(super) Vec<f32>);

impl TapScales {
    pub(super) fn measure(config: &Config, batches: impl Iterator<Item = Result<Batch>>) -> Result<Self> {
        let width = 3 * config.hidden;
        // A norm before `fc` does this job, and could not be folded.
        if config.variant.norm_before_fc || config.variant.fc_norm {
            return Ok(Self(vec![1.0; width]));
        }
        Ok(Self(mean_squares(config, batches)?.into_iter().map(scale_to_unit_size).collect()))
    }

    /// Turns weights for scaled taps into weights for raw ones.
    pub(super) fn fold(&self, values: &mut PerParameter<Vec<f32>>) {
        self.apply(values, |weight, scale| weight * scale);
    }

    pub(super) fn unfold(&self, values: &mut PerParameter<Vec<f32>>) {
        self.apply(values, |weight, scale| weight / scale);
    }

    fn apply(&self, values: &mut PerParameter<Vec<f32>>, change: fn(f32, f32) -> f32) {
        let fc = values.get_mut(&Parameter::Fc).expect("every drafter has fc");
        fc.iter_mut()
            .zip(self.0.iter().cycle())
            .for_each(|(weight, &scale)| *weight = change(*weight, scale));
    }
}

/// Starts the taps' norms with weights that do the job of [`TapScales`]. A norm evens out the layers, but leaves a
/// few channels far larger than the rest.
pub(super) fn level_tap_norms(
    config: &Config,
    batches: impl Iterator<Item = Result<Batch>>,
    values: &mut PerParameter<Vec<f32>>,
) -> Result<()> {
    for (tap, channels) in mean_squares(config, batches)?.chunks(config.hidden).enumerate() {
        let whole = channels.iter().sum::<f64>() / config.hidden as f64;
        let weights = channels.iter().map(|channel| scale_to_unit_size(channel / whole));
        values.insert(Parameter::TapNorm(tap), weights.collect());
    }
    Ok(())
}

/// Of each column of the drafting rows' taps.
fn mean_squares(config: &Config, batches: impl Iterator<Item = Result<Batch>>) -> Result<Vec<f64>> {
    let mut sums = vec![0.0; 3 * config.hidden];
    let mut rows = 0.0;
    for batch in batches {
        for row in batch?.drafting_taps().chunks(sums.len()) {
            sums.iter_mut().zip(row).for_each(|(sum, &tap)| *sum += f64::from(widen(tap)).powi(2));
            rows += 1.0;
        }
    }
    Ok(sums.into_iter().map(|sum| sum / rows).collect())
}

fn scale_to_unit_size(mean_square: f64) -> f32 {
    if mean_square > 0.0 {
        let exponent = (-0.5 * mean_square.log2()).round().clamp(-20.0, 12.0);
        2f32.powi(exponent as i32)
    } else {
        1.0
    }
}
