//! The one matrix product. It serves the weights, the attention scores and the attention values.

use bytemuck::{Pod, Zeroable};
use half::bf16;
use pulp::{Arch, Simd, WithSimd};

use super::elementwise::silu;
use super::{LINE, Line};

const HALF: usize = LINE / 2;
const CACHE_LINE: usize = 64;
/// Six rows of sums fill three quarters of the registers, which leaves room for the operands.
const TILE_ROWS: usize = 6;
/// How far ahead to fetch weights that are used only once, in bytes.
const STREAM_AHEAD: usize = 2048;

/// One input's weights for 64 outputs.
pub(crate) trait Weights: Pod {
    /// The vector at `index` in each half of the line.
    fn load<S: Simd>(&self, simd: S, index: usize) -> [S::f32s; 2];
}

impl Weights for Line {
    #[inline(always)]
    fn load<S: Simd>(&self, _: S, index: usize) -> [S::f32s; 2] {
        let vectors = self.vectors::<S>();
        [vectors[index], vectors[index + HALF / S::F32_LANES]]
    }
}

/// A line of bf16. Word `i` holds number `i` in its low half and number `i + 32` in its high half, so that
/// one shift and one mask widen them to f32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Bf16Line([u32; HALF]);

impl Bf16Line {
    pub(crate) fn get(&self, index: usize) -> f32 {
        f32::from_bits(self.0[index % HALF] >> (index / HALF * 16) << 16)
    }

    /// Stores the nearest bf16 in a place that is still zero.
    pub(crate) fn fill(&mut self, index: usize, value: f32) {
        self.0[index % HALF] |= u32::from(bf16::from_f32(value).to_bits()) << (index / HALF * 16);
    }
}

impl Weights for Bf16Line {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, index: usize) -> [S::f32s; 2] {
        let words = S::as_simd_u32s(&self.0).0[index];
        let low = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
        let high = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
        [simd.transmute_f32s_u32s(low), simd.transmute_f32s_u32s(high)]
    }
}

/// What becomes of each finished sum.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Write {
    /// `out = sum`
    Replace,
    /// `out += sum`
    Add,
    /// `out = silu(out) * sum`
    Gate,
}

/// One panel of a product: `out[row][column]` gets the sum over `i` of `x[row][i] * weights[i][column]`.
///
/// Each sum is a single chain of multiply-adds in the order of `i`, however the rows are grouped.
pub(crate) struct Product<'a, W> {
    /// As many rows as `out` has, in the layout of [`Rows`](super::Rows).
    pub(crate) x: &'a [Line],
    pub(crate) weights: &'a [W],
    /// The weights of the product that is likely to come next, to be fetched while this one computes.
    pub(crate) upcoming: &'a [W],
    pub(crate) out: &'a mut [Line],
    pub(crate) write: Write,
}

impl<W: Weights> Product<'_, W> {
    pub(crate) fn run(self, arch: Arch) {
        assert!(self.x.len() >= self.weights.len().div_ceil(LINE) * self.out.len());
        arch.dispatch(self);
    }

    /// Computes `R` rows from `first` on, in stripes of columns as wide as the registers allow.
    #[inline(always)]
    fn tile<S: Simd, const R: usize>(&mut self, simd: S, first: usize, ahead: Prefetch) {
        let fits = |pairs| pairs * S::F32_LANES <= HALF && 2 * pairs * R <= S::REGISTER_COUNT * 3 / 4;
        if fits(4) {
            self.stripes::<S, R, 4>(simd, first, ahead);
        } else if fits(2) {
            self.stripes::<S, R, 2>(simd, first, ahead);
        } else {
            self.stripes::<S, R, 1>(simd, first, ahead);
        }
    }

    /// Each stripe keeps its sums, `R` rows of `P` pairs of vectors, in registers from start to end.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "loops with constant bounds are sure to be unrolled")]
    fn stripes<S: Simd, const R: usize, const P: usize>(
        &mut self,
        simd: S,
        first: usize,
        mut ahead: Prefetch,
    ) {
        let (rows, half) = (self.out.len(), HALF / S::F32_LANES);
        ahead.step /= (half / P).max(1);
        for stripe in 0..half / P {
            let mut sums = [[[simd.splat_f32s(0.0); 2]; P]; R];
            for (panel, weights) in self.weights.chunks(LINE).enumerate() {
                let x = &self.x[panel * rows + first..][..R];
                for (weights, i) in weights.iter().zip(0..LINE) {
                    ahead.advance::<W>();
                    for pair in 0..P {
                        let weights = weights.load(simd, stripe * P + pair);
                        for row in 0..R {
                            let (x, sums) = (simd.splat_f32s(x[row].0[i]), &mut sums[row][pair]);
                            sums[0] = simd.mul_add_e_f32s(x, weights[0], sums[0]);
                            sums[1] = simd.mul_add_e_f32s(x, weights[1], sums[1]);
                        }
                    }
                }
            }
            // A copy, since indexing `sums` itself in a loop that is not unrolled would keep it in memory.
            let finished = sums;
            for (out, sums) in self.out[first..].iter_mut().zip(&finished) {
                for pair in 0..P {
                    for side in 0..2 {
                        let out = &mut out.vectors_mut::<S>()[side * half + stripe * P + pair];
                        let sum = sums[pair][side];
                        *out = match self.write {
                            Write::Replace => sum,
                            Write::Add => simd.add_f32s(*out, sum),
                            Write::Gate => simd.mul_f32s(silu(simd, *out), sum),
                        };
                    }
                }
            }
        }
    }
}

impl<W: Weights> WithSimd for Product<'_, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let rows = self.out.len();
        let tiles = rows.div_ceil(TILE_ROWS);
        for tile in 0..tiles {
            // One tile is bound by memory, and streams. Several are bound by arithmetic, so each has time to
            // fetch its share of the next product's weights.
            let ahead = if tiles == 1 {
                Prefetch {
                    at: self.weights.as_ptr().cast::<i8>().wrapping_add(STREAM_AHEAD),
                    step: size_of::<W>(),
                }
            } else {
                let share = &self.upcoming[self.upcoming.len() * tile / tiles..];
                Prefetch { at: share.as_ptr().cast(), step: size_of::<W>().div_ceil(tiles) }
            };
            let first = rows * tile / tiles;
            match rows * (tile + 1) / tiles - first {
                1 => self.tile::<S, 1>(simd, first, ahead),
                2 => self.tile::<S, 2>(simd, first, ahead),
                3 => self.tile::<S, 3>(simd, first, ahead),
                4 => self.tile::<S, 4>(simd, first, ahead),
                5 => self.tile::<S, 5>(simd, first, ahead),
                _ => self.tile::<S, TILE_ROWS>(simd, first, ahead),
            }
        }
    }
}

/// A cursor that asks for memory before it is needed.
#[derive(Clone, Copy)]
struct Prefetch {
    at: *const i8,
    step: usize,
}

impl Prefetch {
    #[inline(always)]
    fn advance<W>(&mut self) {
        #[cfg(target_arch = "x86_64")]
        for line in 0..size_of::<W>() / CACHE_LINE {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            #[expect(unsafe_code, reason = "pulp has no portable prefetch")]
            // SAFETY: every x86-64 CPU has SSE, and a prefetch is a hint that cannot fault at any address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T1>(self.at.wrapping_add(line * CACHE_LINE));
            }
        }
        self.at = self.at.wrapping_add(self.step);
    }
}
