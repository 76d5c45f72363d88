//! The loss over the draft vocabulary.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::{
    cpu::{dot, edit, for_rows, max, row_of, slices, softmax_in_place, spread},
    gpu::launch,
};

/// Replaces each row by its softmax.
pub(crate) fn softmax(logits: &Tensor) -> Result<()> {
    let (rows, width) = logits.dims2()?;
    if logits.device().is_cuda() {
        return launch!(softmax[rows](logits, width));
    }
    for_rows(
        logits,
        width,
        #[inline(always)]
        |_, logits| _ = softmax_in_place(logits, 1.0),
    )
}

/// The cross-entropy of each row of `logits` against the distribution in `teacher`, and in the same pass its
/// gradient times `weight`, which replaces the logits. Rows whose `reach` is at most `step` count for nothing.
///
/// Gives `[rows, 2]` in f32: the loss, and the index of the greatest logit.
pub(crate) fn cross_entropy(
    logits: &Tensor,
    teacher: &Tensor,
    reach: &Tensor,
    step: usize,
    weight: f32,
) -> Result<Tensor> {
    let (rows, width) = logits.dims2()?;
    let results = Tensor::zeros((rows, 2), DType::F32, logits.device())?;
    if logits.device().is_cuda() {
        return launch!(cross_entropy[rows](logits, &results, teacher, reach, width, step, weight))
            .and(Ok(results));
    }
    slices!(teacher: f32, reach: u32);
    let compute = |logits: &mut [f32], results: &mut [f32]| {
        spread(
            logits.par_chunks_mut(width).zip(results.par_chunks_mut(2)),
            width,
            #[inline(always)]
            |row, (logits, results)| {
                if reach[row] as usize <= step {
                    return logits.fill(0.0);
                }
                let teacher = row_of(teacher, row, width);
                let greatest = max(logits);
                results[1] = logits.iter().position(|&logit| logit == greatest).unwrap_or(0) as f32;
                let expected = dot(teacher, logits);
                results[0] = softmax_in_place(logits, 1.0) - expected;
                for (draft, teacher) in logits.iter_mut().zip(teacher) {
                    *draft = weight * (*draft - teacher);
                }
            },
        );
        Ok(())
    };
    edit(logits, |logits| edit(&results, |results| compute(logits, results)))?;
    Ok(results)
}
