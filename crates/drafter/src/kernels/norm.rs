//! RMSNorm.

use candle_core::{DType, Result, Tensor};

use super::{
    cpu::{dot, for_rows, row_of, slices},
    gpu::{THREADS, launch},
};

/// The mean of each row's squares, in f32.
pub(crate) fn mean_squares(x: &Tensor) -> Result<Tensor> {
    let (rows, width) = x.dims2()?;
    let out = Tensor::zeros(rows, DType::F32, x.device())?;
    if x.device().is_cuda() {
        return launch!(mean_squares[rows](&out, x, width)).and(Ok(out));
    }
    const ROWS_AT_ONCE: usize = 64;
    slices!(x: f32);
    for_rows(
        &out,
        ROWS_AT_ONCE,
        #[inline(always)]
        |group, out| {
            for (out, x) in out.iter_mut().zip(x[group * ROWS_AT_ONCE * width..].chunks(width)) {
                *out = dot(x, x) / width as f32;
            }
        },
    )?;
    Ok(out)
}

/// A norm's output, with what its backward pass needs.
pub(crate) struct Normed {
    pub(crate) output: Tensor,
    input: Tensor,
    weight: Tensor,
    mean_squares: Tensor,
    epsilon: f32,
}

impl Normed {
    pub(crate) fn new(x: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Self> {
        let (rows, width) = x.dims2()?;
        let out = x.zeros_like()?;
        let squares = mean_squares(x)?;
        if x.device().is_cuda() {
            launch!(rms_norm[rows](&out, x, weight, &squares, width, epsilon))?;
        } else {
            slices!(x: f32, weight: f32, squares: f32);
            for_rows(
                &out,
                width,
                #[inline(always)]
                |row, out| {
                    let scale = (squares[row] + epsilon).sqrt().recip();
                    for ((out, x), weight) in out.iter_mut().zip(row_of(x, row, width)).zip(weight) {
                        *out = x * scale * weight;
                    }
                },
            )?;
        }
        Ok(Self { output: out, input: x.clone(), weight: weight.clone(), mean_squares: squares, epsilon })
    }

    /// The input's gradient, given the output's.
    pub(crate) fn input_gradient(&self, dy: &Tensor) -> Result<Tensor> {
        let Self { input: x, weight, mean_squares: squares, epsilon, .. } = self;
        let (rows, width) = x.dims2()?;
        let dx = x.zeros_like()?;
        if x.device().is_cuda() {
            return launch!(rms_norm_dx[rows](&dx, dy, x, weight, squares, width, *epsilon)).and(Ok(dx));
        }
        slices!(x: f32, dy: f32, weight: f32, squares: f32);
        for_rows(
            &dx,
            width,
            #[inline(always)]
            |row, dx| {
                let x = row_of(x, row, width);
                let scale = (squares[row] + epsilon).sqrt().recip();
                for ((dx, dy), weight) in dx.iter_mut().zip(row_of(dy, row, width)).zip(weight) {
                    *dx = dy * weight * scale;
                }
                let along = dot(dx, x) * scale * scale / width as f32;
                for (dx, x) in dx.iter_mut().zip(x) {
                    *dx -= along * x;
                }
            },
        )?;
        Ok(dx)
    }

    /// The weight's gradient, given the output's.
    pub(crate) fn weight_gradient(&self, dy: &Tensor) -> Result<Tensor> {
        let Self { input: x, mean_squares: squares, epsilon, .. } = self;
        let (rows, width) = x.dims2()?;
        let dw = self.weight.zeros_like()?;
        if x.device().is_cuda() {
            let blocks = width.div_ceil(THREADS);
            return launch!(rms_norm_dw[blocks](&dw, dy, x, squares, rows, width, *epsilon)).and(Ok(dw));
        }
        slices!(x: f32, dy: f32, squares: f32);
        for_rows(
            &dw,
            width,
            #[inline(always)]
            |_, dw| {
                for ((x, dy), squares) in x.chunks(width).zip(dy.chunks(width)).zip(squares) {
                    let scale = (squares + epsilon).sqrt().recip();
                    for ((dw, x), dy) in dw.iter_mut().zip(x).zip(dy) {
                        *dw += dy * x * scale;
                    }
                }
            },
        )?;
        Ok(dw)
    }
}
