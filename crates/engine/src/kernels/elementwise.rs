//! The kernels that work along one row: the norm, the softmax and the activation.

use std::f32::consts::LOG2_E;

use pulp::{Arch, Simd, WithSimd};

use super::{Line, Rows};

/// RMSNorm of each row of `x`, which has `width` columns before padding.
pub(crate) fn rms_norm(arch: Arch, x: &Rows, weight: &[Line], width: usize, epsilon: f32, out: &mut Rows) {
    out.reshape(x.count(), x.panels());
    arch.dispatch(RmsNorm { x, weight, width, epsilon, out });
}

struct RmsNorm<'a> {
    x: &'a Rows,
    weight: &'a [Line],
    width: usize,
    epsilon: f32,
    out: &'a mut Rows,
}

impl WithSimd for RmsNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        for row in 0..self.x.count() {
            let mut squares = Line::ZERO;
            for line in self.x.row(row) {
                for (sum, &x) in squares.vectors_mut::<S>().iter_mut().zip(line.vectors::<S>()) {
                    *sum = simd.mul_add_e_f32s(x, x, *sum);
                }
            }
            let mean = squares.reduce(|a, b| a + b) / self.width as f32;
            let scale = simd.splat_f32s((mean + self.epsilon).sqrt().recip());
            for (panel, weight) in self.weight.iter().enumerate() {
                let inputs = self.x.line(row, panel).vectors::<S>().iter().zip(weight.vectors::<S>());
                for (out, (&x, &weight)) in
                    self.out.line_mut(row, panel).vectors_mut::<S>().iter_mut().zip(inputs)
                {
                    *out = simd.mul_f32s(simd.mul_f32s(x, scale), weight);
                }
            }
        }
    }
}

/// A softmax short of its division: replaces each `x` in one row by `exp(scale * (x - max))`, and returns the
/// sum. Minus infinity becomes exactly zero.
pub(crate) fn exp_from_max(arch: Arch, rows: &mut Rows, row: usize, scale: f32) -> f32 {
    arch.dispatch(ExpFromMax { rows, row, scale })
}

struct ExpFromMax<'a> {
    rows: &'a mut Rows,
    row: usize,
    scale: f32,
}

impl WithSimd for ExpFromMax<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        let mut max = simd.splat_f32s(f32::NEG_INFINITY);
        for line in self.rows.row(self.row) {
            for &x in line.vectors::<S>() {
                max = simd.max_f32s(max, x);
            }
        }
        let max = simd.splat_f32s(simd.reduce_max_f32s(max));
        let scale = simd.splat_f32s(self.scale);
        let mut sums = Line::ZERO;
        for line in self.rows.row_mut(self.row) {
            for (sum, x) in sums.vectors_mut::<S>().iter_mut().zip(line.vectors_mut::<S>()) {
                *x = exp(simd, simd.mul_f32s(simd.sub_f32s(*x, max), scale));
                *sum = simd.add_f32s(*sum, *x);
            }
        }
        sums.reduce(|a, b| a + b)
    }
}

#[inline(always)]
pub(super) fn silu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    simd.div_f32s(x, simd.add_f32s(simd.splat_f32s(1.0), exp(simd, simd.neg_f32s(x))))
}

/// `e^x` as `2^n * e^r` with `|r| <= ln(2) / 2`, good to a few units in the last place.
///
/// It is zero below `-LIMIT` and constant above `LIMIT`, which keeps slow subnormals and infinities out of
/// the products that follow.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    const LIMIT: f32 = 60.0;
    /// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// ln(2) in two parts, the first so short that its product with `n` is exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let vanishes = simd.less_than_f32s(x, simd.splat_f32s(-LIMIT));
    let mut r = simd.min_f32s(simd.max_f32s(x, simd.splat_f32s(-LIMIT)), simd.splat_f32s(LIMIT));
    let rounded = simd.mul_add_e_f32s(r, simd.splat_f32s(LOG2_E), simd.splat_f32s(ROUNDER));
    let n = simd.sub_f32s(rounded, simd.splat_f32s(ROUNDER));
    for part in LN_2_PARTS {
        r = simd.mul_add_e_f32s(n, simd.splat_f32s(-part), r);
    }
    let mut series = simd.splat_f32s(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = simd.mul_add_e_f32s(series, r, simd.splat_f32s(coefficient));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    simd.select_f32s(vanishes, simd.splat_f32s(0.0), simd.mul_f32s(series, simd.transmute_f32s_u32s(power)))
}
