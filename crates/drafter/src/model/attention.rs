//! Attention across the steps of the training-time test.
//!
//! Queries go in blocks that each lie in one document. A block gathers only the keys that it can see, so no
//! score is computed across documents, and few above the diagonal or behind the window. The backward pass computes a block's weights
//! again, so memory does not grow with the square of the length.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{Batch, Model, first_visible};
use crate::kernels::{Heads, Mask, gather_heads, masked_softmax, rotate, scatter_heads, softmax_backward};

/// Larger blocks compute more masked scores, and smaller ones launch more kernels.
const CPU_BLOCK: usize = 64;
const GPU_BLOCK: usize = 256;

pub(super) struct Attention<'a> {
    model: &'a Model,
    blocks: Vec<Block>,
    positions: Tensor,
    drafting: usize,
    /// Keys, then values: of all rows at the first step, and of the drafting rows at each later one.
    cache: Tensor,
}

struct Block {
    queries: Tensor,
    /// Those of its queries, counted from its first key.
    positions: Tensor,
    /// The rows of the cache that its last step needs, in [`Mask`]'s order.
    keys: Tensor,
    context: usize,
}

/// One block's operands at one step, head by head.
struct Operands {
    key_rows: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    weights: Tensor,
}

impl<'a> Attention<'a> {
    pub(super) fn new(model: &'a Model, batch: &Batch, steps: usize) -> Result<Self> {
        let rows = batch.positions.len();
        let drafting = batch.reach.len();
        let device = &model.device;
        let positions = Tensor::new(&*batch.positions, device)?;
        let size = if device.is_cuda() { GPU_BLOCK } else { CPU_BLOCK };
        let mut blocks = Vec::new();
        for document in &batch.documents {
            let all = &document.drafting;
            let size = all.len().div_ceil(all.len().div_ceil(size));
            for block in all.clone().step_by(size).map(|start| start..all.end.min(start + size)) {
                let first_key = first_visible(batch.positions[block.start] as usize, model.config.window);
                let context = batch.positions[block.end - 1] as usize + 1 - first_key;
                let queries = block.start as u32..block.end as u32;
                let mut keys = document.rows[first_key..][..context].to_vec();
                for later in 0..steps - 1 {
                    let offset = (rows + later * drafting) as u32;
                    keys.extend(queries.clone().map(|row| offset + row));
                }
                let from_first_key =
                    batch.positions[block].iter().map(|position| position - first_key as u32);
                blocks.push(Block {
                    queries: Tensor::from_iter(queries, device)?,
                    positions: Tensor::from_iter(from_first_key, device)?,
                    keys: Tensor::from_iter(keys, device)?,
                    context,
                });
            }
        }
        let width = 2 * model.config.kv_heads * model.config.head_dim;
        let cache = Tensor::zeros((rows + (steps - 1) * drafting, width), model.dtype(), device)?;
        Ok(Self { model, blocks, positions, drafting, cache })
    }

    /// Rotates `queries` and `keys_values` in place, keeps the latter for later steps, and attends.
    pub(super) fn forward(&self, step: usize, queries: &Tensor, keys_values: &Tensor) -> Result<Tensor> {
        self.rotate(step, queries, keys_values, false)?;
        self.cache.slice_set(keys_values, 0, self.cache_rows(step).start)?;
        let out = queries.zeros_like()?;
        for block in &self.blocks {
            let Operands { weights, values, .. } = self.operands(block, step, queries)?;
            scatter_heads(&out, &block.queries, self.query_heads(), &weights.matmul(&values)?)?;
        }
        Ok(out)
    }

    /// Where [`Self::backward`] sums the cache's gradient.
    pub(super) fn cache_gradient(&self) -> Result<Tensor> {
        self.cache.zeros_like()
    }

    /// The gradients of a step's queries and of its keys and values. The later steps must have gone first, since
    /// they add to the latter.
    pub(super) fn backward(
        &self,
        step: usize,
        queries: &Tensor,
        dy: &Tensor,
        d_cache: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let d_queries = queries.zeros_like()?;
        for block in &self.blocks {
            let Operands { key_rows, queries, keys, values, weights } =
                self.operands(block, step, queries)?;
            let dy = gather_heads(dy, &block.queries, self.query_heads())?.reshape(queries.shape())?;
            scatter_heads(d_cache, &key_rows, self.value_heads(), &weights.t()?.matmul(&dy)?)?;
            let d_scores = dy.matmul(&values.t()?)?;
            softmax_backward(&d_scores, &weights, self.scale())?;
            scatter_heads(d_cache, &key_rows, self.key_heads(), &d_scores.t()?.matmul(&queries)?)?;
            scatter_heads(&d_queries, &block.queries, self.query_heads(), &d_scores.matmul(&keys)?)?;
        }
        let rows = self.cache_rows(step);
        let d_keys_values = d_cache.narrow(0, rows.start, rows.len())?;
        self.rotate(step, &d_queries, &d_keys_values, true)?;
        Ok([d_queries, d_keys_values])
    }

    fn operands(&self, block: &Block, step: usize, queries: &Tensor) -> Result<Operands> {
        let config = &self.model.config;
        let key_rows = block.keys.narrow(0, 0, block.context + step * block.queries.dim(0)?)?;
        // The query heads that share a key head become rows of one matrix.
        let queries = gather_heads(queries, &block.queries, self.query_heads())?;
        let queries = queries.reshape((config.kv_heads, (), config.head_dim))?;
        let keys = gather_heads(&self.cache, &key_rows, self.key_heads())?;
        let values = gather_heads(&self.cache, &key_rows, self.value_heads())?;
        let weights = queries.matmul(&keys.t()?)?;
        let window = config.window.unwrap_or(usize::MAX);
        let mask = Mask { positions: &block.positions, context: block.context, step, window };
        masked_softmax(&weights, &mask, self.scale())?;
        Ok(Operands { key_rows, queries, keys, values, weights })
    }

    /// At step `j`, row `t` is at position `t + j`.
    fn rotate(&self, step: usize, queries: &Tensor, keys_values: &Tensor, back: bool) -> Result<()> {
        let Model { config, rotations, .. } = self.model;
        let table = rotations.narrow(0, step, rotations.dim(0)? - step)?;
        rotate(queries, config.heads, &table, &self.positions, back)?;
        rotate(keys_values, config.kv_heads, &table, &self.positions, back)
    }

    /// A step's rows in the cache.
    fn cache_rows(&self, step: usize) -> Range<usize> {
        let rows = self.positions.elem_count();
        if step == 0 {
            return 0..rows;
        }
        let start = rows + (step - 1) * self.drafting;
        start..start + self.drafting
    }

    /// The queries' columns, grouped by key head.
    fn query_heads(&self) -> Heads {
        let config = &self.model.config;
        Heads { start: 0, count: config.kv_heads, width: config.heads / config.kv_heads * config.head_dim }
    }

    fn key_heads(&self) -> Heads {
        let config = &self.model.config;
        Heads { start: 0, count: config.kv_heads, width: config.head_dim }
    }

    fn value_heads(&self) -> Heads {
        let keys = self.key_heads();
        Heads { start: keys.count * keys.width, ..keys }
    }

    fn scale(&self) -> f32 {
        (self.model.config.head_dim as f32).sqrt().recip()
    }
}
