//! The optimiser's step.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::{
    cpu::{edit, slices, spread},
    gpu::launch,
};

const BETAS: [f32; 2] = [0.9, 0.95];
const EPSILON: f32 = 1e-8;
const CHUNK: usize = 4096;

/// The settings of one step.
#[derive(Clone, Copy)]
pub(crate) struct Update {
    /// From 1.
    pub(crate) step: usize,
    pub(crate) learning_rate: f32,
    pub(crate) weight_decay: f32,
    /// Multiplies the gradient, to clip it.
    pub(crate) gradient_scale: f32,
}

/// Updates `state`, which stacks three f32 tensors: the weights and their two moments.
pub(crate) fn adamw(state: &Tensor, gradient: &Tensor, update: Update) -> Result<()> {
    let [beta1, beta2] = BETAS;
    let clip = update.gradient_scale;
    let bias1 = 1.0 - beta1.powf(update.step as f32);
    let bias2 = 1.0 - beta2.powf(update.step as f32);
    let rate = update.learning_rate / bias1;
    let kept = 1.0 - update.learning_rate * update.weight_decay;
    let length = gradient.elem_count();
    let unbias = bias2.sqrt().recip();
    if state.device().is_cuda() {
        let blocks = length.div_ceil(CHUNK);
        return launch!(adamw[blocks](
            state, gradient, length, clip, beta1, beta2, unbias, EPSILON, rate, kept
        ));
    }
    slices!(gradient: f32);
    edit(state, |state| {
        let (weights, moments) = state.split_at_mut(length);
        let (means, squares) = moments.split_at_mut(length);
        let weights = weights.par_chunks_mut(CHUNK);
        let means = means.par_chunks_mut(CHUNK);
        let squares = squares.par_chunks_mut(CHUNK);
        spread(
            (weights, means, squares, gradient.par_chunks(CHUNK)).into_par_iter(),
            CHUNK,
            #[inline(always)]
            move |_, (weights, means, squares, gradient)| {
                for (((weight, mean), square), gradient) in
                    weights.iter_mut().zip(means).zip(squares).zip(gradient)
                {
                    let gradient = gradient * clip;
                    *mean = beta1 * *mean + (1.0 - beta1) * gradient;
                    *square = beta2 * *square + (1.0 - beta2) * gradient * gradient;
                    *weight = kept * *weight - rate * *mean / (square.sqrt() * unbias + EPSILON);
                }
            },
        );
        Ok(())
    })
}
