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
    edit(logits, |logits| {
        edit(&results, |results| {
            spread(
                logits.par_chunks_mut(width).zip(results.par_chunks_mut(2)),
                width,
                #[inline(always)]
                |row, (logits, results)| {
                    if reach[row] as usize <= step {
                        logits.fill(0.0);
                    } else {
                        row_cross_entropy(logits, row_of(teacher, row, width), weight, results);
                    }
                },
            );
            Ok(())
        })
    })?;
    Ok(results)
}

/// One row of [`cross_entropy`].
#[inline(always)]
fn row_cross_entropy(logits: &mut [f32], teacher: &[f32], weight: f32, results: &mut [f32]) {
    let greatest = max(logits);
    let likeliest = logits.iter().position(|&logit| logit == greatest).unwrap_or(0);
    let expected = dot(teacher, logits);
    let loss = softmax_in_place(logits, 1.0) - expected;
    results.copy_from_slice(&[loss, likeliest as f32]);
    for (draft, teacher) in logits.iter_mut().zip(teacher) {
        *draft = weight * (*draft - teacher);
    }
}
