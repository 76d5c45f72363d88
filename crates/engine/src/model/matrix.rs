//! Weight matrices, packed once into the form that the product kernel streams through.

use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapMut;
use pulp::Arch;
use rayon::prelude::*;

use crate::kernels::{Bf16Line, LINE, Line, Product, Rows, TILE_ROWS, Write};
use crate::memory::zeroed_pages;
use crate::tensors::Values;

/// A matrix as a checkpoint holds it, with the padding and order that it is to have.
pub(super) struct Unpacked<'a> {
    /// Each output's weights, or `None` for padding.
    outputs: Vec<Option<Values<'a>>>,
    inputs: Padding,
}

/// A dimension made of `count` groups, such as heads, each of which is padded to whole lines.
#[derive(Clone, Copy)]
pub(super) struct Padding {
    pub(super) count: usize,
    pub(super) size: usize,
}

impl Padding {
    pub(super) fn whole(size: usize) -> Self {
        Self { count: 1, size }
    }

    pub(super) fn len(self) -> usize {
        self.count * self.size
    }

    pub(super) fn padded_size(self) -> usize {
        self.size.next_multiple_of(LINE)
    }
}

impl<'a> Unpacked<'a> {
    pub(super) fn new(tensor: Values<'a>, outputs: Padding, inputs: Padding) -> Self {
        let mut rows = Vec::new();
        for group in 0..outputs.count {
            for index in 0..outputs.size {
                rows.push(Some(tensor.row(group * outputs.size + index, inputs.len())));
            }
            rows.resize((group + 1) * outputs.padded_size(), None);
        }
        Self { outputs: rows, inputs }
    }

    /// The outputs of `self`, then those of `other`.
    pub(super) fn chain(mut self, other: Self) -> Self {
        self.outputs.extend(other.outputs);
        self
    }

    /// A panel of `self` and a panel of `other` in turn, as [`Matrix::swiglu`] needs them.
    pub(super) fn interleave(self, other: Self) -> Self {
        let pairs = self.outputs.chunks(LINE).zip(other.outputs.chunks(LINE));
        Self { outputs: pairs.flat_map(|(a, b)| [a, b]).flatten().copied().collect(), ..self }
    }

    fn padded_inputs(&self) -> usize {
        self.inputs.count * self.inputs.padded_size()
    }

    fn bytes(&self) -> usize {
        self.outputs.len() / LINE * self.padded_inputs() * size_of::<Bf16Line>()
    }

    fn pack_into(&self, lines: &mut [Bf16Line]) {
        let panels = lines.par_chunks_mut(self.padded_inputs()).zip(self.outputs.par_chunks(LINE));
        panels.for_each(|(panel, outputs)| {
            for (group, lines) in panel.chunks_mut(self.inputs.padded_size()).enumerate() {
                for (column, weights) in outputs.iter().enumerate() {
                    let Some(weights) = weights else { continue };
                    weights.row(group, self.inputs.size).for_each(|i, weight| lines[i].fill(column, weight));
                }
            }
        });
    }
}

/// bf16 weights in panels of 64 outputs. A panel has one line for each input.
pub(super) struct Matrix {
    memory: Arc<MmapMut>,
    bytes: Range<usize>,
    inputs: usize,
}

impl Matrix {
    /// Packs matrices into one allocation, which huge pages cover better than several small ones.
    pub(super) fn pack<const N: usize>(sources: [Unpacked; N]) -> [Self; N] {
        let mut memory = zeroed_pages(sources.iter().map(Unpacked::bytes).sum());
        let mut end = 0;
        let places = sources.map(|source| {
            let bytes = end..end + source.bytes();
            end = bytes.end;
            source.pack_into(bytemuck::cast_slice_mut(&mut memory[bytes.clone()]));
            (bytes, source.padded_inputs())
        });
        let memory = Arc::new(memory);
        places.map(|(bytes, inputs)| Self { memory: Arc::clone(&memory), bytes, inputs })
    }

    pub(super) fn pack_one(source: Unpacked) -> Self {
        let [matrix] = Self::pack([source]);
        matrix
    }

    /// `out = x W`
    pub(super) fn multiply(&self, arch: Arch, x: &Rows, out: &mut Rows) {
        out.reshape(x.count(), self.panels());
        self.run(arch, x, out, &[Write::Replace]);
    }

    /// `out += x W`
    pub(super) fn multiply_add(&self, arch: Arch, x: &Rows, out: &mut Rows) {
        self.run(arch, x, out, &[Write::Add]);
    }

    /// `out = silu(x Gate) * (x Up)`, for a matrix that interleaves the two.
    pub(super) fn swiglu(&self, arch: Arch, x: &Rows, out: &mut Rows) {
        out.reshape(x.count(), self.panels() / 2);
        self.run(arch, x, out, &[Write::Replace, Write::Gate]);
    }

    /// Makes a row of each token's weights as an output, which is how embeddings are looked up.
    pub(super) fn look_up(&self, tokens: &[u32], out: &mut Rows) {
        out.reshape(tokens.len(), self.inputs / LINE);
        for (row, output) in tokens.iter().map(|&token| token as usize).enumerate() {
            for (value, weights) in
                out.row_mut(row).flat_map(|line| &mut line.0).zip(self.panel(output / LINE))
            {
                *value = weights.get(output % LINE);
            }
        }
    }

    /// Makes each panel of `out` from as many consecutive panels of weights as there are `writes`.
    fn run(&self, arch: Arch, x: &Rows, out: &mut Rows, writes: &[Write]) {
        assert_eq!(x.panels() * LINE, self.inputs);
        assert_eq!((out.count(), out.panels() * writes.len()), (x.count(), self.panels()));
        let rows = x.count();

        // Panels are too few to come out even among threads, so a share may start inside one. That reads its
        // weights twice, which pays only when there are rows enough to be bound by arithmetic.
        let grain = if rows > TILE_ROWS { 1 } else { rows };
        let share = out.lines().len().div_ceil(rayon::current_num_threads()).next_multiple_of(grain);
        out.lines_mut().par_chunks_mut(share).enumerate().for_each(|(index, out)| {
            let start = index * share;
            let aligned = (index * share).next_multiple_of(rows);
            let (partial, rest) = out.split_at_mut(out.len().min(aligned - start));
            self.compute(arch, x, writes, start, partial);
            // A thread that is done can still take single panels from one that the system has paused.
            let panels = rest.par_chunks_mut(rows).with_max_len(1).enumerate();
            panels.for_each(|(index, out)| self.compute(arch, x, writes, aligned + index * rows, out));
        });
    }

    /// Fills `out`, which lies within one panel of the whole output and starts at its line `start`.
    fn compute(&self, arch: Arch, x: &Rows, writes: &[Write], start: usize, out: &mut [Line]) {
        let rows = x.count();
        for (panel, &write) in (start / rows * writes.len()..).zip(writes) {
            let weights = self.panel(panel);
            let upcoming = self.panel((panel + 1).min(self.panels() - 1));
            Product { x: &x.lines()[start % rows..], x_rows: rows, weights, upcoming, out, write }.run(arch);
        }
    }

    fn panels(&self) -> usize {
        self.bytes.len() / size_of::<Bf16Line>() / self.inputs
    }

    fn panel(&self, index: usize) -> &[Bf16Line] {
        &bytemuck::cast_slice(&self.memory[self.bytes.clone()])[index * self.inputs..][..self.inputs]
    }
}
