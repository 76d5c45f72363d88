//! The losses over the draft vocabulary.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::{
    cpu::{dot, edit, for_rows, max, row_of, slices, softmax_in_place, spread, sum_of},
    gpu::launch,
};

/// How soon the LK loss turns from KL divergence to total variation, as the acceptance rate rises. This is η in
/// Samarin et al., "LK Losses" (arXiv 2602.23881), at the value that speculators 0.9 has for `lk_hybrid`.
const LK_ETA: f32 = 3.0;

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
    if logits.device().is_cuda() {
        let (rows, width) = logits.dims2()?;
        let results = Tensor::zeros((rows, 2), DType::F32, logits.device())?;
        return launch!(cross_entropy[rows](logits, &results, teacher, reach, width, step, weight))
            .and(Ok(results));
    }
    score_rows(
        logits,
        teacher,
        reach,
        step,
        #[inline(always)]
        |_, draft, teacher, cross_entropy| {
            for (draft, teacher) in draft.iter_mut().zip(teacher) {
                *draft = weight * (*draft - teacher);
            }
            cross_entropy
        },
    )
}

/// The entropy of each row's distribution.
pub(crate) fn entropies(distributions: &Tensor) -> Result<Vec<f32>> {
    let width = distributions.dim(1)?;
    slices!(distributions: f32);
    Ok(distributions.par_chunks(width).map(entropy).collect())
}

fn entropy(distribution: &[f32]) -> f32 {
    let possible = distribution.iter().filter(|&&share| share > 0.0);
    possible.map(|share| -share * share.ln()).sum()
}

/// Like [`cross_entropy`], for the hybrid LK loss, and only on the CPU. `entropies` are the teacher's.
///
/// With α the rate at which the draft's samples are accepted, `Σ min(draft, teacher)`, it is λ times the KL
/// divergence plus 1 − λ times the total variation, 1 − α. No gradient flows through λ, which is `exp(−ηα)`.
pub(crate) fn lk_loss(
    logits: &Tensor,
    teacher: &Tensor,
    entropies: &[f32],
    reach: &Tensor,
    step: usize,
    weight: f32,
) -> Result<Tensor> {
    score_rows(
        logits,
        teacher,
        reach,
        step,
        #[inline(always)]
        |row, draft, teacher, cross_entropy| {
            let acceptance =
                sum_of(draft, teacher, |draft, teacher| if draft < teacher { draft } else { teacher });
            // Only the tokens that the draft underrates can raise α.
            let underrated =
                sum_of(draft, teacher, |draft, teacher| if draft < teacher { draft } else { 0.0 });
            let blend = (-LK_ETA * acceptance).exp();
            for (draft, &teacher) in draft.iter_mut().zip(teacher) {
                let d_divergence = *draft - teacher;
                let d_variation = *draft * (underrated - f32::from(*draft < teacher));
                *draft = weight * (blend * d_divergence + (1.0 - blend) * d_variation);
            }
            blend * (cross_entropy - entropies[row]) + (1.0 - blend) * (1.0 - acceptance)
        },
    )
}

/// What the losses share on the CPU. `loss` gets a row's index, its distribution, the teacher's, and their
/// cross-entropy. It replaces the row's distribution by the gradient, and gives the loss.
fn score_rows(
    logits: &Tensor,
    teacher: &Tensor,
    reach: &Tensor,
    step: usize,
    loss: impl Fn(usize, &mut [f32], &[f32], f32) -> f32 + Sync,
) -> Result<Tensor> {
    let (rows, width) = logits.dims2()?;
    let results = Tensor::zeros((rows, 2), DType::F32, logits.device())?;
    slices!(teacher: f32, reach: u32);
    edit(logits, |logits| {
        edit(&results, |results| {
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
                    let likeliest = logits.iter().position(|&logit| logit == greatest).unwrap_or(0);
                    let expected = dot(teacher, logits);
                    let cross_entropy = softmax_in_place(logits, 1.0) - expected;
                    results.copy_from_slice(&[loss(row, logits, teacher, cross_entropy), likeliest as f32]);
                },
            );
            Ok(())
        })
    })?;
    Ok(results)
}
