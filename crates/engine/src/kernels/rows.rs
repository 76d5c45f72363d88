//! The layout of activations.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use pulp::Simd;

/// The numbers in a [`Line`]. Every width in the engine is padded with zeros to a multiple of it.
pub(crate) const LINE: usize = 64;

/// A whole number of vectors at every SIMD level.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub(crate) [f32; LINE]);

impl Line {
    pub(crate) const ZERO: Self = Self([0.0; LINE]);

    #[inline(always)]
    pub(super) fn vectors<S: Simd>(&self) -> &[S::f32s] {
        S::as_simd_f32s(&self.0).0
    }

    #[inline(always)]
    pub(super) fn vectors_mut<S: Simd>(&mut self) -> &mut [S::f32s] {
        S::as_mut_simd_f32s(&mut self.0).0
    }

    /// Combines the numbers pairwise, in an order that is the same at every vector width.
    #[inline(always)]
    pub(crate) fn reduce(mut self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        for half in [32, 16, 8, 4, 2, 1] {
            for i in 0..half {
                self.0[i] = combine(self.0[i], self.0[i + half]);
            }
        }
        self.0[0]
    }
}

pub(crate) fn floats(lines: &[Line]) -> &[f32] {
    bytemuck::cast_slice(lines)
}

pub(crate) fn floats_mut(lines: &mut [Line]) -> &mut [f32] {
    bytemuck::cast_slice_mut(lines)
}

/// A matrix with a row for each token, stored in panels: the first line of every row, then the second line
/// of every row, and so on. A thread that computes 64 columns of a product thus owns one slice of it.
#[derive(Default)]
pub(crate) struct Rows {
    /// Never shrinks, so that a buffer is allocated and zeroed only once.
    storage: Vec<Line>,
    count: usize,
    panels: usize,
}

impl Rows {
    /// Makes this `count` rows of `panels` lines each, with unspecified contents.
    pub(crate) fn reshape(&mut self, count: usize, panels: usize) {
        self.storage.resize(self.storage.len().max(count * panels), Line::ZERO);
        self.count = count;
        self.panels = panels;
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn panels(&self) -> usize {
        self.panels
    }

    pub(crate) fn lines(&self) -> &[Line] {
        &self.storage[..self.count * self.panels]
    }

    pub(crate) fn lines_mut(&mut self) -> &mut [Line] {
        &mut self.storage[..self.count * self.panels]
    }

    pub(crate) fn line(&self, row: usize, panel: usize) -> &Line {
        &self.storage[panel * self.count + row]
    }

    pub(crate) fn line_mut(&mut self, row: usize, panel: usize) -> &mut Line {
        &mut self.storage[panel * self.count + row]
    }

    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = &Line> {
        self.lines()[row..].iter().step_by(self.count)
    }

    pub(crate) fn row_mut(&mut self, row: usize) -> impl Iterator<Item = &mut Line> {
        let count = self.count;
        self.lines_mut()[row..].iter_mut().step_by(count)
    }

    pub(crate) fn set_row<'a>(&mut self, row: usize, lines: impl IntoIterator<Item = &'a Line>) {
        self.row_mut(row).zip(lines).for_each(|(to, from)| *to = *from);
    }

    /// A copy of these panels of every row.
    pub(crate) fn part(&self, panels: Range<usize>) -> Self {
        let storage = self.lines()[panels.start * self.count..panels.end * self.count].to_vec();
        Self { storage, count: self.count, panels: panels.len() }
    }

    /// Each row followed by the same row of `right`.
    pub(crate) fn beside(mut self, right: &Self) -> Self {
        assert_eq!(self.count, right.count);
        self.storage.truncate(self.count * self.panels);
        self.storage.extend_from_slice(right.lines());
        self.panels += right.panels;
        self
    }

    /// Fills `numbers` from the start of a row.
    pub(crate) fn copy_to(&self, row: usize, numbers: &mut [f32]) {
        for (part, line) in numbers.chunks_mut(LINE).zip(self.row(row)) {
            part.copy_from_slice(&line.0[..part.len()]);
        }
    }
}
