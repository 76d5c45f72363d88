//! Collects the parameters' gradients during a backward pass.

use candle_core::{Result, Tensor};

use crate::{
    checkpoint::{Parameter, PerParameter},
    kernels::{Normed, add_into},
};

pub(super) struct Gradients<'a> {
    weights: &'a PerParameter<Tensor>,
    /// Each matrix's inputs and its outputs' gradients. One product at the end sums over all steps, which costs
    /// less than a product and a sum of the matrix's size for each.
    uses: PerParameter<(Vec<Tensor>, Vec<Tensor>)>,
    sums: PerParameter<Tensor>,
}

impl<'a> Gradients<'a> {
    pub(super) fn new(weights: &'a PerParameter<Tensor>) -> Self {
        Self { weights, uses: PerParameter::new(), sums: PerParameter::new() }
    }

    /// Notes that `matrix` turned `x` into something with gradient `dy`. Neither may change afterwards.
    pub(super) fn note_linear(&mut self, matrix: Parameter, x: &Tensor, dy: &Tensor) {
        let (inputs, outputs) = self.uses.entry(matrix).or_default();
        inputs.push(x.clone());
        outputs.push(dy.clone());
    }

    /// [`Self::note_linear`], and the gradient of `x`.
    pub(super) fn through_linear(&mut self, matrix: Parameter, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        self.note_linear(matrix, x, dy);
        dy.matmul(&self.weights[&matrix])
    }

    pub(super) fn note_norm(&mut self, norm: Parameter, normed: &Normed, dy: &Tensor) -> Result<()> {
        let sum = normed.weight_gradient(dy)?;
        if let Some(earlier) = self.sums.insert(norm, sum.clone()) {
            add_into(&sum, &earlier)?;
        }
        Ok(())
    }

    /// [`Self::note_norm`], and the gradient of the norm's input.
    pub(super) fn through_norm(&mut self, norm: Parameter, normed: &Normed, dy: &Tensor) -> Result<Tensor> {
        self.note_norm(norm, normed, dy)?;
        normed.input_gradient(dy)
    }

    pub(super) fn finish(mut self) -> Result<PerParameter<Tensor>> {
        for (matrix, (inputs, outputs)) in self.uses {
            self.sums.insert(matrix, Tensor::cat(&outputs, 0)?.t()?.matmul(&Tensor::cat(&inputs, 0)?)?);
        }
        Ok(self.sums)
    }
}
