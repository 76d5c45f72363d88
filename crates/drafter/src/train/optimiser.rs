//! AdamW over f32 master weights, with the gradient clipped by its overall norm.

use candle_core::{DType, Tensor};

use crate::{
    Error,
    checkpoint::{Parameter, PerParameter},
    error::Result,
    kernels::{Update, adamw, mean_squares},
    model::{Batch, Model, Outcome},
    tensors::{Entry, TensorFile},
};

const MAX_GRADIENT_NORM: f64 = 0.5;
const WEIGHT_DECAY: f32 = 0.1;

pub(crate) struct Optimiser {
    /// For each parameter, its weights and their two moments, stacked.
    states: PerParameter<Tensor>,
    /// The type that the passes compute in.
    dtype: DType,
    /// How many updates were made.
    pub(super) step: usize,
}

impl Optimiser {
    pub(crate) fn new(model: &Model, values: PerParameter<Vec<f32>>) -> Result<Self> {
        let states = values.into_iter().map(|(parameter, mut state)| {
            state.resize(3 * state.len(), 0.0);
            Ok((parameter, Tensor::from_vec(state, stacked_shape(model, parameter), &model.device)?))
        });
        Ok(Self { states: states.collect::<Result<_>>()?, dtype: model.dtype(), step: 0 })
    }

    /// Takes up again from the [`Self::entries`] in `file`.
    pub(super) fn restore(model: &Model, file: &TensorFile, step: usize) -> Result<Self> {
        let states = Parameter::all(&model.config).into_iter().map(|parameter| {
            let shape = stacked_shape(model, parameter);
            let state = file.require(parameter.names()[0])?.shaped(&shape)?.floats()?;
            Ok((parameter, Tensor::from_vec(state, shape, &model.device)?))
        });
        Ok(Self { states: states.collect::<Result<_>>()?, dtype: model.dtype(), step })
    }

    pub(super) fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for (parameter, state) in &self.states {
            entries.push(Entry::f32(parameter.names()[0], state.dims(), &state.flatten_all()?.to_vec1()?));
        }
        Ok(entries)
    }

    /// The weights for a pass. On the CPU these are the master weights themselves, not a copy.
    pub(crate) fn weights(&self) -> Result<PerParameter<Tensor>> {
        self.states
            .iter()
            .map(|(&parameter, state)| Ok((parameter, state.get(0)?.to_dtype(self.dtype)?)))
            .collect()
    }

    pub(super) fn values(&self) -> Result<PerParameter<Vec<f32>>> {
        self.states
            .iter()
            .map(|(&parameter, state)| Ok((parameter, state.get(0)?.flatten_all()?.to_vec1()?)))
            .collect()
    }

    /// Makes one update from `batch`, or changes nothing if the loss or its gradient is not finite.
    pub(crate) fn learn(&mut self, model: &Model, batch: &Batch, learning_rate: f64) -> Result<Outcome> {
        let weights = self.weights()?;
        let (outcome, pass) = model.score(&weights, batch)?;
        let gradients = &pass.backward()?;
        let norm = overall_norm(gradients)?;
        let step = self.step + 1;
        if !(norm.is_finite() && outcome.loss.is_finite()) {
            return Err(Error::Diverged { step });
        }
        for (parameter, gradient) in gradients {
            let update = Update {
                step,
                learning_rate: learning_rate as f32,
                // Decay would pull a norm's weights to zero, not to one.
                weight_decay: if gradient.rank() == 1 { 0.0 } else { WEIGHT_DECAY },
                gradient_scale: (MAX_GRADIENT_NORM / norm).min(1.0) as f32,
            };
            adamw(&self.states[parameter], gradient, update)?;
        }
        self.step = step;
        Ok(outcome)
    }
}

fn stacked_shape(model: &Model, parameter: Parameter) -> Vec<usize> {
    [vec![3], parameter.shape(&model.config)].concat()
}

fn overall_norm(gradients: &PerParameter<Tensor>) -> Result<f64> {
    let mut squares = 0.0;
    for gradient in gradients.values() {
        let width = gradient.dim(gradient.rank() - 1)?;
        let means = mean_squares(&gradient.reshape(((), width))?)?.to_vec1::<f32>()?;
        squares += width as f64 * means.into_iter().map(f64::from).sum::<f64>();
    }
    Ok(squares.sqrt())
}
