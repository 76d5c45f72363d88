//! Sums, and the MLP's activation.

use candle_core::{D, Result, Tensor};

use super::{
    cpu::{exp, for_rows, row_of, slices},
    gpu::launch,
};

/// Adds `term` to as many of the first rows of `sum` as it has.
pub(crate) fn add_into(sum: &Tensor, term: &Tensor) -> Result<()> {
    let sum = &sum.narrow(0, 0, term.dim(0)?)?;
    let width = term.dim(D::Minus1)?;
    if sum.device().is_cuda() {
        return launch!(add_into[term.elem_count() / width](sum, term, width));
    }
    slices!(term: f32);
    for_rows(
        sum,
        width,
        #[inline(always)]
        |row, sum| {
            for (sum, term) in sum.iter_mut().zip(row_of(term, row, width)) {
                *sum += term;
            }
        },
    )
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

/// `silu(gate) * up`, where each row of `gate_up` holds the one and then the other.
pub(crate) fn swiglu(gate_up: &Tensor) -> Result<Tensor> {
    let rows = gate_up.dim(0)?;
    let width = gate_up.dim(1)? / 2;
    let out = Tensor::zeros((rows, width), gate_up.dtype(), gate_up.device())?;
    if out.device().is_cuda() {
        return launch!(swiglu[rows](&out, gate_up, width)).and(Ok(out));
    }
    slices!(gate_up: f32);
    for_rows(
        &out,
        width,
        #[inline(always)]
        |row, out| {
            let (gate, up) = row_of(gate_up, row, 2 * width).split_at(width);
            for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
                *out = gate * sigmoid(gate) * up;
            }
        },
    )?;
    Ok(out)
}

/// Replaces `gate_up` by its gradient, given that of [`swiglu`]'s output.
pub(crate) fn swiglu_backward(gate_up: &Tensor, dy: &Tensor) -> Result<()> {
    let (rows, width) = dy.dims2()?;
    if dy.device().is_cuda() {
        return launch!(swiglu_backward[rows](gate_up, dy, width));
    }
    slices!(dy: f32);
    for_rows(
        gate_up,
        2 * width,
        #[inline(always)]
        |row, gate_up| {
            let (gate, up) = gate_up.split_at_mut(width);
            for ((gate, up), dy) in gate.iter_mut().zip(up).zip(row_of(dy, row, width)) {
                let open = sigmoid(*gate);
                let d_gate = dy * *up * open * (1.0 + *gate * (1.0 - open));
                *up = dy * *gate * open;
                *gate = d_gate;
            }
        },
    )
}
