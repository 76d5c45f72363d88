//! Tensors as slices, loops over their rows, and arithmetic that the compiler can vectorise.

use std::{cell::Cell, f32::consts::LOG2_E, ops::Range, sync::RwLockReadGuard};

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail};
use pulp::Arch;
use rayon::prelude::*;

/// Fewer numbers than this are not worth waking a thread for.
const GRAIN: usize = 1 << 14;
/// Sums run in this many lanes, whatever the vectors' width.
const LANES: usize = 32;

pub(super) struct View<'a> {
    storage: RwLockReadGuard<'a, Storage>,
    range: Range<usize>,
}

pub(super) fn view(tensor: &Tensor) -> Result<View<'_>> {
    let (storage, layout) = tensor.storage_and_layout();
    Ok(View { storage, range: range(layout)? })
}

impl View<'_> {
    pub(super) fn slice<T: WithDType>(&self) -> Result<&[T]> {
        let Storage::Cpu(storage) = &*self.storage else { bail!("the tensor is not on the CPU") };
        Ok(&storage.as_slice()?[self.range.clone()])
    }
}

/// Shadows each named tensor with a slice of its values.
macro_rules! slices {
    ($($tensor:ident: $type:ty),+) => {$(
        let $tensor = super::cpu::view(&$tensor)?;
        let $tensor = $tensor.slice::<$type>()?;
    )+};
}
pub(super) use slices;

fn range(layout: &Layout) -> Result<Range<usize>> {
    let Some((start, end)) = layout.contiguous_offsets() else { bail!("the tensor is not contiguous") };
    Ok(start..end)
}

/// Lends out a tensor's values for writing. No view of the same storage may be alive.
pub(super) fn edit(tensor: &Tensor, edit: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct Edit<F>(Cell<Option<F>>);

    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Edit<F> {
        fn name(&self) -> &'static str {
            "edit"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            let CpuStorage::F32(values) = storage else { bail!("the tensor is not f32") };
            self.0.take().map_or(Ok(()), |edit| edit(&mut values[range(layout)?]))
        }
    }
    tensor.inplace_op1(&Edit(Cell::new(Some(edit))))
}

/// Runs `work` on each item, across threads and compiled for the CPU's widest vectors. That reaches only what is
/// inlined, so `work` and its helpers are `#[inline(always)]`. An item holds about `size` numbers.
pub(super) fn spread<T: Send>(
    items: impl IndexedParallelIterator<Item = T>,
    size: usize,
    work: impl Fn(usize, T) + Sync,
) {
    let arch = Arch::new();
    items.enumerate().with_min_len(GRAIN.div_ceil(size)).for_each(|(index, item)| {
        arch.dispatch(
            #[inline(always)]
            || work(index, item),
        );
    });
}

/// [`spread`] over the rows of `out`, `width` numbers each.
pub(super) fn for_rows(out: &Tensor, width: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
    edit(out, |values| {
        spread(values.par_chunks_mut(width), width, work);
        Ok(())
    })
}

#[inline(always)]
pub(super) fn row_of<T>(values: &[T], row: usize, width: usize) -> &[T] {
    &values[row * width..][..width]
}

/// Folds `term(a[i], b[i])` with `join`, in lanes.
#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b));
    lanes.into_iter().chain(rest).fold(start, join)
}

#[inline(always)]
pub(super) fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    reduce(a, b, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |a, b| a * b)
}

#[inline(always)]
pub(super) fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| value, |a, b| if a > b { a } else { b })
}

/// Replaces `values` by the softmax of `scale` times them, and returns the log of its denominator.
#[inline(always)]
pub(super) fn softmax_in_place(values: &mut [f32], scale: f32) -> f32 {
    let max = max(values);
    for value in values.iter_mut() {
        *value = exp((*value - max) * scale);
    }
    let sum = reduce(values, values, 0.0, |value, _| value, |a, b| a + b);
    let share = sum.recip();
    for value in values {
        *value *= share;
    }
    max * scale + sum.ln()
}

/// `e^x` without a call or a branch, within 2e-7 of it. It is zero far below zero, since subnormal numbers would
/// slow the products that follow, and it keeps a NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LIMIT: f32 = 50.0;
    /// Adding this rounds to an integer, and leaves that in the low bits as a biased exponent.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
    /// ln 2, as a part with few bits and the remainder.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let bounded = x.clamp(-LIMIT, LIMIT);
    let rounded = bounded * LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = bounded - n * LN_2[0] - n * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    if x < -LIMIT { 0.0 } else { series * f32::from_bits(rounded.to_bits() << 23) }
}
