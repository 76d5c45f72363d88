//! The one matrix product. It serves the weights, the attention scores and the attention values.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use pulp::{Arch, Simd, WithSimd};

use super::elementwise::silu;
use super::{LINE, Line};

const HALF: usize = LINE / 2;
/// Six rows of sums fill three quarters of the registers, which leaves room for the operands.
pub(crate) const TILE_ROWS: usize = 6;

/// Registers left to the compiler, beyond sums and operands. With fewer it spills six rows under AVX-512.
const SPARE_REGISTERS: usize = 5;

type Sums = [Line; TILE_ROWS];

/// One input's weights for 64 outputs.
pub(crate) trait Weights: Pod {
    /// How many lines ahead to fetch, when a block is read in this many `stripes`.
    fn lead(stripes: usize) -> usize;

    /// The vector at `index` in each half of the line.
    fn load<S: Simd>(&self, simd: S, index: usize) -> [S::f32s; 2];
}

impl Weights for Line {
    /// Pages of the KV cache lie apart, so only a whole block can be fetched in one run.
    fn lead(_: usize) -> usize {
        LINE
    }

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
    /// 2 KiB hides memory's latency. The first of several stripes needs its whole block almost at once.
    fn lead(stripes: usize) -> usize {
        if stripes > 1 { LINE + 16 } else { 16 }
    }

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
    /// The lines of a [`Rows`](super::Rows), from that of the first row to compute.
    pub(crate) x: &'a [Line],
    /// How many rows each panel of `x` has, which may be more than `out` takes.
    pub(crate) x_rows: usize,
    pub(crate) weights: &'a [W],
    /// The weights of the product that is likely to come next, to be fetched while this one computes.
    pub(crate) upcoming: &'a [W],
    pub(crate) out: &'a mut [Line],
    pub(crate) write: Write,
}

/// Whether a stripe of this many rows and pairs of vectors fits in a line, and in the registers.
#[inline(always)]
fn stripe_fits<S: Simd>(rows: usize, pairs: usize) -> bool {
    let registers = 2 * pairs * rows + rows.min(2 * pairs) + SPARE_REGISTERS;
    pairs * S::F32_LANES <= HALF && registers <= S::REGISTER_COUNT
}

impl<W: Weights> Product<'_, W> {
    pub(crate) fn run(self, arch: Arch) {
        arch.dispatch(self);
    }

    /// The sums of `R` rows from `first` on, in stripes of columns as wide as the registers allow.
    #[inline(always)]
    fn tile<S: Simd, const R: usize>(&self, simd: S, first: usize, fetch: Fetch, sums: &mut Sums) {
        if stripe_fits::<S>(R, 4) {
            self.stripes::<S, R, 4>(simd, first, fetch, sums);
        } else if stripe_fits::<S>(R, 2) {
            self.stripes::<S, R, 2>(simd, first, fetch, sums);
        } else {
            self.stripes::<S, R, 1>(simd, first, fetch, sums);
        }
    }

    /// A stripe holds `R` rows of `P` pairs of vectors in registers. All stripes go through one block of
    /// 64 inputs before any starts the next, so memory is read once and in order, as it is for one row.
    #[inline(always)]
    fn stripes<S: Simd, const R: usize, const P: usize>(
        &self,
        simd: S,
        first: usize,
        fetch: Fetch,
        sums: &mut Sums,
    ) {
        let half = HALF / S::F32_LANES;
        let stripes = (half / P).max(1);
        for (block, weights) in self.weights.chunks(LINE).enumerate() {
            let x = &self.x[block * self.x_rows + first..][..R];
            let (mut ahead, step) = self.to_fetch(fetch, block, stripes);
            for stripe in 0..stripes {
                // Otherwise the compiler keeps every stripe's sums in registers, and spills in the inner loop.
                let sums = black_box(&mut *sums);
                // The stripe's first vector in each half of a line.
                let low = stripe * P;
                let high = half + low;
                let mut held = [[[simd.splat_f32s(0.0); 2]; P]; R];
                if block > 0 {
                    for row in 0..R {
                        for pair in 0..P {
                            let sums = sums[row].vectors::<S>();
                            held[row][pair] = [sums[low + pair], sums[high + pair]];
                        }
                    }
                }
                for i in 0..weights.len().min(LINE) {
                    prefetch(ahead, size_of::<W>() / stripes);
                    ahead = ahead.wrapping_add(step);
                    for pair in 0..P {
                        let weights = weights[i].load(simd, stripe * P + pair);
                        for row in 0..R {
                            let x = simd.splat_f32s(x[row].0[i]);
                            let held = &mut held[row][pair];
                            held[0] = simd.mul_add_e_f32s(x, weights[0], held[0]);
                            held[1] = simd.mul_add_e_f32s(x, weights[1], held[1]);
                        }
                    }
                }
                for row in 0..R {
                    for pair in 0..P {
                        let sums = sums[row].vectors_mut::<S>();
                        [sums[low + pair], sums[high + pair]] = held[row][pair];
                    }
                }
            }
        }
    }

    /// Where to fetch from while `block` is computed, and how many bytes further for each input of each
    /// of its `stripes`.
    #[inline(always)]
    fn to_fetch(&self, fetch: Fetch, block: usize, stripes: usize) -> (*const i8, usize) {
        let full_step = size_of::<W>() / stripes;
        match fetch {
            Fetch::Ahead => {
                let line = block * LINE + W::lead(stripes);
                let start = match line.checked_sub(self.weights.len().next_multiple_of(LINE)) {
                    Some(past_end) => self.upcoming.as_ptr().wrapping_add(past_end),
                    None => self.weights.as_ptr().wrapping_add(line),
                };
                (start.cast(), full_step)
            }
            Fetch::Upcoming { share, of } => {
                let start = (share * self.weights.len() + block * LINE) * size_of::<W>() / of;
                (self.upcoming.as_ptr().cast::<i8>().wrapping_add(start), full_step.div_ceil(of))
            }
        }
    }
}

impl<W: Weights> WithSimd for Product<'_, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let rows = self.out.len();
        let tiles = rows.div_ceil(TILE_ROWS);
        let mut sums = [Line::ZERO; TILE_ROWS];
        for tile in 0..tiles {
            let fetch = match tile {
                0 => Fetch::Ahead,
                _ => Fetch::Upcoming { share: tile - 1, of: tiles - 1 },
            };
            let first = rows * tile / tiles;
            let end = rows * (tile + 1) / tiles;
            match end - first {
                1 => self.tile::<S, 1>(simd, first, fetch, &mut sums),
                2 => self.tile::<S, 2>(simd, first, fetch, &mut sums),
                3 => self.tile::<S, 3>(simd, first, fetch, &mut sums),
                4 => self.tile::<S, 4>(simd, first, fetch, &mut sums),
                5 => self.tile::<S, 5>(simd, first, fetch, &mut sums),
                _ => self.tile::<S, TILE_ROWS>(simd, first, fetch, &mut sums),
            }
            for (out, sums) in self.out[first..end].iter_mut().zip(&sums) {
                for (out, &sum) in out.vectors_mut::<S>().iter_mut().zip(sums.vectors::<S>()) {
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

/// Which weights a tile of rows asks memory for while it computes.
#[derive(Clone, Copy)]
enum Fetch {
    /// The first tile may find its weights still in memory, so it keeps just ahead of itself.
    Ahead,
    /// The others find theirs in the CPU's cache, and share the fetching of the next product's.
    Upcoming { share: usize, of: usize },
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch(start: *const i8, bytes: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    const CACHE_LINE: usize = 64;

    for line in 0..bytes.div_ceil(CACHE_LINE) {
        #[expect(unsafe_code, reason = "pulp has no portable prefetch")]
        // SAFETY: every x86-64 CPU has SSE, and a prefetch is a hint that cannot fault at any address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line * CACHE_LINE));
        }
    }
}

/// Other CPUs are left to notice the stream by themselves.
#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: *const i8, _: usize) {}
