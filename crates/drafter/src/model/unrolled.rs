//! The drafter's forward pass over several steps, and its backward pass.
//!
//! The backward pass is written out, not traced. The model is one layer, and this way buffers are reused, frozen
//! inputs get no gradient, and each matrix's gradient is one product.

use candle_core::{Result, Tensor};

use super::{Batch, Model, attention::Attention, gradients::Gradients};
use crate::{
    checkpoint::{
        Parameter::{self, *},
        PerParameter,
    },
    kernels::{Normed, add_into, swiglu, swiglu_backward},
};

pub(crate) struct Unrolled<'a> {
    model: &'a Model,
    weights: &'a PerParameter<Tensor>,
    attention: Attention<'a>,
    drafting: usize,
    /// The norms that some variants have before `fc`, each over an equal share of the taps.
    tap_norms: Vec<(Parameter, Normed)>,
    fc_input: Tensor,
    steps: Vec<Step>,
}

/// What one step computed.
struct Step {
    embedding: Normed,
    feature: Normed,
    joined: Tensor,
    queries: Tensor,
    attended: Tensor,
    mlp_input: Normed,
    gate_up: Tensor,
    activated: Tensor,
    output: Normed,
    logits: Tensor,
}

/// Part `index` of `count` equal groups of columns.
fn columns(x: &Tensor, index: usize, count: usize) -> Result<Tensor> {
    let width = x.dim(1)? / count;
    x.narrow(1, index * width, width)?.contiguous()
}

impl<'a> Unrolled<'a> {
    pub(crate) fn new(
        model: &'a Model,
        weights: &'a PerParameter<Tensor>,
        batch: &Batch,
        steps: usize,
    ) -> Result<Self> {
        let hidden = model.config.hidden;
        let mut pass = Self {
            model,
            weights,
            attention: Attention::new(model, batch, steps)?,
            drafting: batch.reach.len(),
            tap_norms: Vec::new(),
            fc_input: model.upload(&batch.taps, 3 * hidden, 0)?,
            steps: Vec::new(),
        };
        pass.normalise_taps()?;
        let embeddings = model.upload(&batch.embeddings, hidden, steps)?;
        let mut feature = pass.linear(Fc, &pass.fc_input)?;
        for step in 0..steps {
            feature = pass.step(&feature, &embeddings.narrow(0, step, feature.dim(0)?)?)?;
        }
        Ok(pass)
    }

    /// Each step's `[drafting rows, draft vocabulary]`.
    pub(crate) fn logits(&self) -> impl Iterator<Item = &Tensor> {
        self.steps.iter().map(|step| &step.logits)
    }

    fn drafting_rows(&self, x: &Tensor) -> Result<Tensor> {
        x.narrow(0, 0, self.drafting)
    }

    fn linear(&self, matrix: Parameter, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.weights[&matrix].t()?)
    }

    fn norm(&self, norm: Parameter, x: &Tensor) -> Result<Normed> {
        Normed::new(x, &self.weights[&norm], self.model.config.norm_epsilon)
    }

    fn normalise_taps(&mut self) -> Result<()> {
        let norms: Vec<_> =
            self.weights.keys().filter(|norm| matches!(norm, TapsNorm | TapNorm(_))).collect();
        for (index, &&norm) in norms.iter().enumerate() {
            self.tap_norms.push((norm, self.norm(norm, &columns(&self.fc_input, index, norms.len())?)?));
        }
        if !norms.is_empty() {
            let outputs: Vec<_> = self.tap_norms.iter().map(|(_, normed)| &normed.output).collect();
            self.fc_input = Tensor::cat(&outputs, 1)?;
        }
        Ok(())
    }

    /// Runs the layer and the head, and gives the next step's feature. Only drafting rows go past the keys.
    fn step(&mut self, raw_feature: &Tensor, embedding: &Tensor) -> Result<Tensor> {
        let variant = self.model.config.variant;
        let embedding = self.norm(EmbeddingNorm, embedding)?;
        let feature = self.norm(FeatureNorm, raw_feature)?;
        let joined = Tensor::cat(&[&embedding.output, &feature.output], 1)?;
        let queries = self.linear(Query, &self.drafting_rows(&joined)?)?;
        let attended =
            self.attention.forward(self.steps.len(), &queries, &self.linear(KeyValue, &joined)?)?;
        let stream = self.linear(Output, &attended)?;
        let residual = if variant.norm_before_residual { &feature.output } else { raw_feature };
        add_into(&stream, &self.drafting_rows(residual)?)?;

        let mlp_input = self.norm(MlpNorm, &stream)?;
        let gate_up = self.linear(GateUp, &mlp_input.output)?;
        let activated = swiglu(&gate_up)?;
        let raw_output = self.linear(Down, &activated)?;
        add_into(&raw_output, &stream)?;

        let output = self.norm(FinalNorm, &raw_output)?;
        let logits = self.linear(Head, &output.output)?;
        let next = if variant.norm_output { output.output.clone() } else { raw_output };
        let step = Step {
            embedding,
            feature,
            joined,
            queries,
            attended,
            mlp_input,
            gate_up,
            activated,
            output,
            logits,
        };
        self.steps.push(step);
        Ok(next)
    }

    /// The parameters' gradients, once the loss has replaced the [`Self::logits`] by theirs.
    pub(crate) fn backward(mut self) -> Result<PerParameter<Tensor>> {
        let mut gradients = Gradients::new(self.weights);
        let d_cache = self.attention.cache_gradient()?;
        let mut d_feature = None;
        while let Some(step) = self.steps.pop() {
            d_feature = Some(self.step_backward(step, d_feature, &d_cache, &mut gradients)?);
        }
        let d_feature = d_feature.expect("there is at least one step");
        if self.tap_norms.is_empty() {
            gradients.note_linear(Fc, &self.fc_input, &d_feature);
        } else {
            let d_taps = gradients.through_linear(Fc, &self.fc_input, &d_feature)?;
            for (index, (norm, normed)) in self.tap_norms.iter().enumerate() {
                gradients.note_norm(*norm, normed, &columns(&d_taps, index, self.tap_norms.len())?)?;
            }
        }
        gradients.finish()
    }

    /// [`Self::step`] in reverse: from the gradient of the next step's feature to that of its own.
    fn step_backward(
        &self,
        step: Step,
        d_next: Option<Tensor>,
        d_cache: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let variant = self.model.config.variant;
        let d_output = gradients.through_linear(Head, &step.output.output, &step.logits)?;
        if variant.norm_output
            && let Some(d_next) = &d_next
        {
            add_into(&d_output, d_next)?;
        }
        let d_raw_output = gradients.through_norm(FinalNorm, &step.output, &d_output)?;
        if !variant.norm_output
            && let Some(d_next) = &d_next
        {
            add_into(&d_raw_output, d_next)?;
        }

        swiglu_backward(&step.gate_up, &gradients.through_linear(Down, &step.activated, &d_raw_output)?)?;
        let d_mlp_input = gradients.through_linear(GateUp, &step.mlp_input.output, &step.gate_up)?;
        let d_stream = gradients.through_norm(MlpNorm, &step.mlp_input, &d_mlp_input)?;
        add_into(&d_stream, &d_raw_output)?;

        let d_attended = gradients.through_linear(Output, &step.attended, &d_stream)?;
        let [d_queries, d_keys_values] =
            self.attention.backward(self.steps.len(), &step.queries, &d_attended, d_cache)?;
        let d_joined = gradients.through_linear(KeyValue, &step.joined, &d_keys_values)?;
        let drafting = self.drafting_rows(&step.joined)?;
        add_into(&d_joined, &gradients.through_linear(Query, &drafting, &d_queries)?)?;

        gradients.note_norm(EmbeddingNorm, &step.embedding, &columns(&d_joined, 0, 2)?)?;
        let d_feature = columns(&d_joined, 1, 2)?;
        if variant.norm_before_residual {
            add_into(&d_feature, &d_stream)?;
        }
        let d_raw_feature = gradients.through_norm(FeatureNorm, &step.feature, &d_feature)?;
        if !variant.norm_before_residual {
            add_into(&d_raw_feature, &d_stream)?;
        }
        Ok(d_raw_feature)
    }
}
