//! The parts of attention that lie between its matrix products.

use candle_core::{D, Result, Tensor};

use super::{
    cpu::{dot, edit, for_rows, row_of, slices, softmax_in_place},
    gpu::launch,
};

/// Turns the first `heads` of each row of `x` by the angles at `positions[row]` in `table`, or back by them.
pub(crate) fn rotate(x: &Tensor, heads: usize, table: &Tensor, positions: &Tensor, back: bool) -> Result<()> {
    let (rows, width) = x.dims2()?;
    let head_dim = table.dim(1)?;
    let sign = if back { -1.0f32 } else { 1.0 };
    if x.device().is_cuda() {
        return launch!(rotate[rows](x, table, positions, width, heads, head_dim, sign));
    }
    slices!(table: f32, positions: u32);
    for_rows(
        x,
        width,
        #[inline(always)]
        |row, x| {
            let (cosines, sines) = row_of(table, positions[row] as usize, head_dim).split_at(head_dim / 2);
            for head in x.chunks_mut(head_dim).take(heads) {
                let (low, high) = head.split_at_mut(head_dim / 2);
                for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
                    let turned_low = *low * cos - *high * sin * sign;
                    *high = *high * cos + *low * sin * sign;
                    *low = turned_low;
                }
            }
        },
    )
}

/// `count` neighbouring groups of `width` columns, from column `start` on.
#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub(crate) start: usize,
    pub(crate) count: usize,
    pub(crate) width: usize,
}

/// Some `rows` of a matrix, as `[heads.count, rows, heads.width]`.
pub(crate) fn gather_heads(matrix: &Tensor, rows: &Tensor, heads: Heads) -> Result<Tensor> {
    let Heads { start, count, width } = heads;
    let length = rows.dim(0)?;
    let stride = matrix.dim(1)?;
    let out = Tensor::zeros((count, length, width), matrix.dtype(), matrix.device())?;
    if out.device().is_cuda() {
        return launch!(gather_heads[length](&out, matrix, rows, stride, start, count, width)).and(Ok(out));
    }
    slices!(matrix: f32, rows: u32);
    for_rows(&out, length * width, |head, out| {
        for (out, &row) in out.chunks_mut(width).zip(rows) {
            out.copy_from_slice(&matrix[row as usize * stride + start + head * width..][..width]);
        }
    })?;
    Ok(out)
}

/// Adds `values` to the places that [`gather_heads`] would take them from. No row may be named twice.
pub(crate) fn scatter_heads(matrix: &Tensor, rows: &Tensor, heads: Heads, values: &Tensor) -> Result<()> {
    let Heads { start, count, width } = heads;
    let length = rows.dim(0)?;
    let stride = matrix.dim(1)?;
    if matrix.device().is_cuda() {
        return launch!(scatter_heads[length](matrix, values, rows, stride, start, count, width));
    }
    slices!(values: f32, rows: u32);
    edit(matrix, |matrix| {
        for (index, &row) in rows.iter().enumerate() {
            for (head, sums) in
                matrix[row as usize * stride + start..].chunks_mut(width).take(count).enumerate()
            {
                let values = row_of(values, head * length + index, width);
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(())
    })
}

/// Which keys a block of queries sees at one step of the training-time test.
///
/// The keys are the first step's at positions `0..context`, then the block's own from each later step so far. A
/// query sees the former up to its position, and of the latter only those in its own row.
pub(crate) struct Mask<'a> {
    pub(crate) positions: &'a Tensor,
    pub(crate) context: usize,
    pub(crate) step: usize,
    /// How many positions a query sees at most.
    pub(crate) window: usize,
}

/// Replaces `scores`, `[key heads, queries × query heads for each, keys]`, by the softmax of `scale` times them.
pub(crate) fn masked_softmax(scores: &Tensor, mask: &Mask, scale: f32) -> Result<()> {
    let &Mask { positions, context, step, window } = mask;
    let (heads, rows, width) = scores.dims3()?;
    let queries = positions.dim(0)?;
    let group = rows / queries;
    if scores.device().is_cuda() {
        return launch!(masked_softmax[heads * rows](
            scores, positions, queries, group, context, step, window, scale
        ));
    }
    slices!(positions: u32);
    for_rows(
        scores,
        width,
        #[inline(always)]
        |row, scores| {
            let query = row % rows / group;
            let end = positions[query] as usize + 1;
            let start = (end + step).saturating_sub(window).min(end);
            // The query's own keys move up to its context, so that one softmax covers both, and then back.
            let first_own = context + query;
            for earlier in 0..step {
                scores[end + earlier] = scores[first_own + earlier * queries];
            }
            softmax_in_place(&mut scores[start..end + step], scale);
            scores[..start].fill(0.0);
            scores[end + step..].fill(0.0);
            for earlier in (0..step).rev() {
                scores.swap(end + earlier, first_own + earlier * queries);
            }
        },
    )
}

/// Turns the gradient of [`masked_softmax`]'s `weights` into that of its scores, in place.
pub(crate) fn softmax_backward(gradient: &Tensor, weights: &Tensor, scale: f32) -> Result<()> {
    let width = weights.dim(D::Minus1)?;
    if weights.device().is_cuda() {
        return launch!(softmax_backward[weights.elem_count() / width](gradient, weights, width, scale));
    }
    slices!(weights: f32);
    for_rows(
        gradient,
        width,
        #[inline(always)]
        |row, gradient| {
            let weights = row_of(weights, row, width);
            let mean = dot(gradient, weights);
            for (gradient, weight) in gradient.iter_mut().zip(weights) {
                *gradient = scale * weight * (*gradient - mean);
            }
        },
    )
}
