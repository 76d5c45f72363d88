//! Single training steps on a stored batch, for the comparisons with `reference/eagle3.py`.
//!
//! It serves this crate's tests and benchmark, and may change in any release.

use std::{collections::BTreeMap, path::Path};

use candle_core::DType;
use half::bf16;

use crate::{
    Device, Error, Loss, Target,
    checkpoint::Checkpoint,
    error::Result,
    model::{Batch, Excerpt, Model},
    tensors::TensorFile,
    train::{Optimiser, open_device},
};

const STEPS: usize = 3;

/// A drafter, its optimiser and one batch.
pub struct Workbench {
    model: Model,
    optimiser: Optimiser,
    batch: Batch,
}

impl Workbench {
    /// Opens a case that the reference wrote.
    pub fn open(case: &Path, device: Device) -> Result<Self, Error> {
        let target = Target::open("target", &case.join("target"))?;
        let drafter = Checkpoint::open(&case.join("drafter"), Some(&target))?;
        let file = TensorFile::open(&case.join("batch.safetensors"), "write the case again")?;
        let mut excerpts = Vec::new();
        for row in 0..file.names().len() / 3 {
            let ids =
                file.require(&format!("ids.{row}"))?.integers()?.into_iter().map(|id| id as u32).collect();
            let generated =
                file.require(&format!("mask.{row}"))?.integers()?.into_iter().map(|bit| bit == 1).collect();
            let states = file.require(&format!("states.{row}"))?.floats()?;
            excerpts.push(Excerpt {
                ids,
                generated,
                states: states.into_iter().map(bf16::from_f32).collect(),
            });
        }
        let batch = Batch::pack(&excerpts, &target)?;
        let longest = excerpts.iter().map(|excerpt| excerpt.ids.len()).max().unwrap_or(0);
        let model = Model::new(
            drafter.config.clone(),
            drafter.vocabulary.clone(),
            &target,
            STEPS,
            longest,
            &open_device(device)?,
        )?;
        Ok(Self { optimiser: Optimiser::new(&model, drafter.values()?)?, model, batch })
    }

    /// The same with another loss than the cross-entropy.
    pub fn with_loss(mut self, loss: Loss) -> Self {
        self.model.loss = loss;
        self
    }

    /// The loss's gradients, by the tensors' names in a checkpoint.
    pub fn gradients(&self) -> Result<BTreeMap<&'static str, Vec<f32>>, Error> {
        let weights = self.optimiser.weights()?;
        let mut named = BTreeMap::new();
        for (parameter, gradient) in self.model.score(&weights, &self.batch)?.1.backward()? {
            let parts = gradient.to_dtype(DType::F32)?.reshape((parameter.names().len(), ()))?.to_vec2()?;
            named.extend(parameter.names().iter().copied().zip(parts));
        }
        Ok(named)
    }

    /// Makes one update, and gives the loss before it.
    pub fn step(&mut self, learning_rate: f64) -> Result<f64, Error> {
        rayon::scope(|_| {
            let outcome = self.optimiser.learn(&self.model, &self.batch, learning_rate)?;
            self.model.device.synchronize()?;
            Ok(outcome.loss)
        })
    }
}
