//! The drafter as the trainer computes it: a batch in, and losses, guesses and gradients out.

mod attention;
mod batch;
mod gradients;
mod unrolled;

use std::path::Path;

pub(crate) use batch::{Batch, Excerpt, first_visible};
use candle_core::{DType, Device, Tensor};
use half::bf16;
use unrolled::Unrolled;

use crate::{
    Error, Loss, Target,
    checkpoint::{Checkpoint, Config, PerParameter},
    error::Result,
    kernels::{Normed, cross_entropy, entropies, lk_loss, softmax},
    states::SLOTS,
};

/// Each step's loss counts this much of the one before, since it matters only if that one is accepted.
const STEP_DECAY: f32 = 0.8;

/// All that stays fixed while a drafter trains.
pub(crate) struct Model {
    pub(crate) config: Config,
    pub(crate) device: Device,
    /// The target's id for each draft token.
    pub(crate) vocabulary: Vec<u32>,
    pub(crate) loss: Loss,
    steps: usize,
    rotations: Tensor,
    teacher_norm: Tensor,
    teacher_epsilon: f32,
    /// The draft vocabulary's rows of the target's head.
    teacher_head: Tensor,
}

/// How the drafter did on a batch.
pub(crate) struct Outcome {
    /// The steps' weighted losses, summed, for each drafting row on average.
    pub(crate) loss: f64,
    /// `[step][drafting row]`: the target's id for the drafter's best guess. Past a row's reach it means nothing.
    pub(crate) guesses: Vec<Vec<u32>>,
}

/// Spelled out, since `half`'s own conversion has a branch that keeps loops from being vectorised.
#[inline(always)]
pub(crate) fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

impl Model {
    /// A drafter that is unrolled for `steps`, over documents of at most `longest` tokens.
    pub(crate) fn new(
        config: Config,
        vocabulary: Vec<u32>,
        target: &Target,
        steps: usize,
        longest: usize,
        device: &Device,
    ) -> Result<Self> {
        let positions = longest + steps;
        let rotations = config.rope.table(0..positions, config.head_dim);
        Ok(Self {
            rotations: Tensor::from_vec(rotations, (positions, config.head_dim), device)?,
            teacher_norm: Tensor::new(&*target.norm, device)?.to_dtype(dtype_on(device))?,
            teacher_epsilon: target.norm_epsilon,
            teacher_head: upload(&target.head_rows(&vocabulary)?, config.hidden, 0, device)?,
            device: device.clone(),
            config,
            vocabulary,
            loss: Loss::CrossEntropy,
            steps,
        })
    }

    pub(crate) fn on_cpu(&self, target: &Target) -> Result<Self> {
        let longest = self.rotations.dim(0)?;
        Self::new(self.config.clone(), self.vocabulary.clone(), target, self.steps, longest, &Device::Cpu)
    }

    pub(crate) fn dtype(&self) -> DType {
        dtype_on(&self.device)
    }

    fn upload(&self, values: &[bf16], width: usize, zero_rows: usize) -> candle_core::Result<Tensor> {
        upload(values, width, zero_rows, &self.device)
    }

    /// Weights in the form that the passes take.
    pub(crate) fn weights(&self, values: &PerParameter<Vec<f32>>) -> Result<PerParameter<Tensor>> {
        let tensors = values.iter().map(|(&parameter, values)| {
            let tensor = Tensor::from_slice(values, parameter.shape(&self.config), &self.device)?;
            Ok((parameter, tensor.to_dtype(self.dtype())?))
        });
        tensors.collect()
    }

    /// The forward pass and the loss. The pass is then ready to go backward.
    pub(crate) fn score<'a>(
        &'a self,
        weights: &'a PerParameter<Tensor>,
        batch: &Batch,
    ) -> Result<(Outcome, Unrolled<'a>)> {
        let pass = Unrolled::new(self, weights, batch, self.steps)?;
        let teacher = self.teacher(batch)?;
        let reach = Tensor::new(&*batch.reach, &self.device)?;
        let rows = batch.reach.len();
        let entropies = (self.loss == Loss::Lk).then(|| entropies(&teacher)).transpose()?;
        let mut outcome = Outcome { loss: 0.0, guesses: Vec::new() };
        for (step, logits) in pass.logits().enumerate() {
            let weight = STEP_DECAY.powi(step as i32) / rows as f32;
            let teacher = teacher.narrow(0, step, rows)?;
            let results = match &entropies {
                Some(entropies) => lk_loss(logits, &teacher, &entropies[step..], &reach, step, weight)?,
                None => cross_entropy(logits, &teacher, &reach, step, weight)?,
            };
            let results = results.flatten_all()?.to_vec1::<f32>()?;
            let results = results.as_chunks().0.iter();
            outcome.loss += results.clone().map(|&[loss, _]| f64::from(weight * loss)).sum::<f64>();
            outcome.guesses.push(results.map(|&[_, best]| self.vocabulary[best as usize]).collect());
        }
        Ok((outcome, pass))
    }

    /// The target's distributions over the draft vocabulary, with spare rows for the later steps to run into.
    fn teacher(&self, batch: &Batch) -> Result<Tensor> {
        let finals = self.upload(&batch.finals, self.config.hidden, self.steps)?;
        let normed = Normed::new(&finals, &self.teacher_norm, self.teacher_epsilon)?;
        let teacher = normed.output.matmul(&self.teacher_head.t()?)?;
        softmax(&teacher)?;
        Ok(teacher)
    }

    /// The share of a batch's tokens that its own final states rank first.
    pub(crate) fn teacher_accuracy(&self, batch: &Batch) -> Result<f64> {
        let best = self.teacher(batch)?.argmax(1)?.to_vec1::<u32>()?;
        let hits =
            best.iter().zip(&batch.labels).filter(|&(&best, &label)| self.vocabulary[best as usize] == label);
        Ok(hits.count() as f64 / batch.labels.len() as f64)
    }
}

fn dtype_on(device: &Device) -> DType {
    if device.is_cuda() { DType::BF16 } else { DType::F32 }
}

fn upload(values: &[bf16], width: usize, zero_rows: usize, device: &Device) -> candle_core::Result<Tensor> {
    let rows = values.len() / width + zero_rows;
    if device.is_cuda() {
        return Tensor::from_slice(values, ((), width), device)?.pad_with_zeros(0, 0, zero_rows);
    }
    let mut wide = Vec::with_capacity(rows * width);
    wide.extend(values.iter().copied().map(widen));
    wide.resize(rows * width, 0.0);
    Tensor::from_vec(wide, (rows, width), device)
}

/// The logits that the trainer computes with the drafter in `folder`, for checking another implementation.
///
/// `states` is `[ids, 4, hidden]` as extraction stores it, and is rounded to bf16 likewise. The result is
/// `[step][t][draft token]`: at step `j`, row `t` has read the ids up to `t + 1 + j` and guesses the next of them.
pub fn unroll(
    folder: &Path,
    target: &Target,
    ids: &[u32],
    states: &[f32],
    steps: usize,
) -> Result<Vec<Vec<Vec<f32>>>, Error> {
    let fits = states.len() == ids.len() * SLOTS * target.hidden
        && ids.iter().all(|&id| (id as usize) < target.vocabulary);
    if !fits || steps == 0 || ids.len().saturating_sub(steps) < 2 {
        return Err(Error::Refused(
            "give two more of the model's ids than steps, and four states for each".into(),
        ));
    }
    let checkpoint = Checkpoint::open(folder, Some(target))?;
    let model = Model::new(
        checkpoint.config.clone(),
        checkpoint.vocabulary.clone(),
        target,
        steps,
        ids.len(),
        &Device::Cpu,
    )?;
    let states = states.iter().copied().map(bf16::from_f32).collect();
    let batch =
        Batch::pack(&[Excerpt { ids: ids.into(), generated: vec![true; ids.len()], states }], target)?;
    let weights = model.weights(&checkpoint.values()?)?;
    let pass = Unrolled::new(&model, &weights, &batch, steps)?;
    let mut logits_by_step = Vec::new();
    for (step, logits) in pass.logits().enumerate() {
        let rows_within_reach = ids.len() - 2 - step;
        logits_by_step.push(logits.narrow(0, 0, rows_within_reach)?.to_vec2()?);
    }
    Ok(logits_by_step)
}
