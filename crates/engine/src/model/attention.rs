//! Causal grouped-query attention over each sequence's cache.

use std::ops::Range;

use pulp::Arch;
use rayon::prelude::*;

use super::rotations::Rotations;
use crate::ModelConfig;
use crate::cache::{KvCache, PAGE_TOKENS};
use crate::kernels::{LINE, Line, Product, Rows, Write, exp_from_max, floats_mut};

/// Tokens whose queries go through the cache together. More reuse each page better, but their scores must
/// stay in the CPU's cache.
const TOKENS_PER_TASK: usize = 8;
/// Tasks that a thread takes at once, with one buffer for their scores. With more, threads end far apart.
const TASKS_PER_BATCH: usize = 3;

/// The rows that one sequence has in a pass.
pub(super) struct Span<'a> {
    pub(super) cache: &'a mut KvCache,
    pub(super) positions: Range<usize>,
}

/// The rows of the pass that each span has.
pub(super) fn rows_of(spans: &[Span]) -> Vec<Range<usize>> {
    let mut rows = Vec::with_capacity(spans.len());
    let mut start = 0;
    for span in spans {
        let end = start + span.positions.len();
        rows.push(start..end);
        start = end;
    }
    rows
}

/// One layer's attention in one pass.
pub(super) struct Attention<'a> {
    pub(super) arch: Arch,
    pub(super) config: &'a ModelConfig,
    pub(super) layer: usize,
    pub(super) rotations: &'a Rotations,
    /// Each row holds its query heads, then its key heads, then its value heads.
    pub(super) qkv: &'a Rows,
}

/// A few tokens of one sequence, and the query heads that share one key head.
struct Task<'a> {
    cache: &'a KvCache,
    kv_head: usize,
    rows: Range<usize>,
    first_position: usize,
}

impl Attention<'_> {
    /// Stores the rows' keys and values in their caches.
    pub(super) fn store(&self, spans: &mut [Span]) {
        let rows = rows_of(spans);
        spans.par_iter_mut().zip(rows).for_each(|(span, rows)| self.store_span(span, rows));
    }

    /// Puts each head's result in `out`. The rows' keys and values must have been stored.
    pub(super) fn run(&self, spans: &[Span], out: &mut Rows) {
        let mut tasks = Vec::new();
        for (Span { cache, positions }, rows) in spans.iter().zip(rows_of(spans)) {
            for kv_head in 0..self.config.kv_heads {
                tasks.extend(rows.clone().step_by(TOKENS_PER_TASK).map(|first| Task {
                    cache,
                    kv_head,
                    rows: first..rows.end.min(first + TOKENS_PER_TASK),
                    first_position: positions.start + first - rows.start,
                }));
            }
        }
        let batches = tasks.par_iter().enumerate().with_max_len(TASKS_PER_BATCH);
        let results: Vec<Rows> = batches
            .map_init(Rows::default, |scores, (index, task)| self.attend(task, tasks.get(index + 1), scores))
            .collect();

        out.reshape(self.qkv.count(), self.config.heads * self.head_lines());
        for (task, result) in tasks.iter().zip(&results) {
            for (query, (row, head)) in self.queries(task).enumerate() {
                for (index, line) in result.row(query).enumerate() {
                    *out.line_mut(row, head * self.head_lines() + index) = *line;
                }
            }
        }
    }

    fn store_span(&self, Span { cache, positions }: &mut Span, rows: Range<usize>) {
        let &ModelConfig { heads, kv_heads, .. } = self.config;
        let mut key = vec![Line::ZERO; self.head_lines()];
        let mut value = vec![Line::ZERO; self.head_lines()];
        for kv_head in 0..kv_heads {
            for (row, position) in rows.clone().zip(positions.clone()) {
                self.copy_head(row, heads + kv_head, &mut key);
                self.copy_head(row, heads + kv_heads + kv_head, &mut value);
                self.rotations.rotate(row, floats_mut(&mut key));
                cache.store(self.layer, kv_head, position, &key, &value);
            }
        }
    }

    /// Returns a row for each of the task's [`queries`](Self::queries), and starts to fetch the `next` one's keys.
    fn attend(&self, task: &Task, next: Option<&Task>, scores: &mut Rows) -> Rows {
        let count = task.rows.len() * self.group();
        let mut heads = Rows::default();
        heads.reshape(count, self.head_lines());
        let mut query = vec![Line::ZERO; self.head_lines()];
        for (index, (row, head)) in self.queries(task).enumerate() {
            self.copy_head(row, head, &mut query);
            self.rotations.rotate(row, floats_mut(&mut query));
            heads.set_row(index, &query);
        }

        let positions = task.first_position + task.rows.len();
        let pages = positions.div_ceil(PAGE_TOKENS);

        scores.reshape(count, pages);
        for (page, out) in scores.lines_mut().chunks_mut(count).enumerate() {
            let upcoming = if page + 1 < pages { self.keys(task, page + 1) } else { self.values(task, 0, 0) };
            let x = heads.lines();
            let weights = self.keys(task, page);
            Product { x, x_rows: count, weights, upcoming, out, write: Write::Replace }.run(self.arch);
        }

        let totals: Vec<f32> = (0..count).map(|query| self.masked_softmax(task, query, scores)).collect();

        heads.lines_mut().fill(Line::ZERO);
        for (line, out) in heads.lines_mut().chunks_mut(count).enumerate() {
            for (page, x) in scores.lines().chunks(count).enumerate() {
                let weights =
                    &self.values(task, page, line)[..PAGE_TOKENS.min(positions - page * PAGE_TOKENS)];
                let after = next.map_or(weights, |next| self.keys(next, 0));
                let upcoming = if page + 1 < pages { self.values(task, page + 1, line) } else { after };
                Product { x, x_rows: count, weights, upcoming, out, write: Write::Add }.run(self.arch);
            }
            for (line, total) in out.iter_mut().zip(&totals) {
                let share = total.recip();
                line.0.iter_mut().for_each(|value| *value *= share);
            }
        }
        heads
    }

    /// Turns one query's scores into weights that are not yet divided by their sum, which it returns.
    ///
    /// A position that the query may not see gets exactly zero, so it leaves no trace in any sum.
    fn masked_softmax(&self, task: &Task, query: usize, scores: &mut Rows) -> f32 {
        let visible = task.first_position + query / self.group() + 1;
        for page in visible / PAGE_TOKENS..scores.panels() {
            let first_hidden = visible.saturating_sub(page * PAGE_TOKENS);
            scores.line_mut(query, page).0[first_hidden..].fill(f32::NEG_INFINITY);
        }
        let forgotten = self.config.sliding_window.map_or(0, |window| visible.saturating_sub(window));
        for page in 0..forgotten.div_ceil(PAGE_TOKENS) {
            let hidden = PAGE_TOKENS.min(forgotten - page * PAGE_TOKENS);
            scores.line_mut(query, page).0[..hidden].fill(f32::NEG_INFINITY);
        }
        let scale = (self.config.head_dim as f32).sqrt().recip();
        exp_from_max(self.arch, scores, query, scale)
    }

    fn keys<'c>(&self, task: &Task<'c>, page: usize) -> &'c [Line] {
        task.cache.keys(page, self.layer, task.kv_head)
    }

    fn values<'c>(&self, task: &Task<'c>, page: usize, line: usize) -> &'c [Line] {
        task.cache.values(page, self.layer, task.kv_head, line)
    }

    /// The row and head of each query in a task.
    fn queries(&self, task: &Task) -> impl Iterator<Item = (usize, usize)> {
        let heads = task.kv_head * self.group()..(task.kv_head + 1) * self.group();
        task.rows.clone().flat_map(move |row| heads.clone().map(move |head| (row, head)))
    }

    fn copy_head(&self, row: usize, head: usize, into: &mut [Line]) {
        for (index, line) in into.iter_mut().enumerate() {
            *line = *self.qkv.line(row, head * self.head_lines() + index);
        }
    }

    fn head_lines(&self) -> usize {
        self.config.head_dim.div_ceil(LINE)
    }

    /// Query heads for each key head.
    fn group(&self) -> usize {
        self.config.heads / self.config.kv_heads
    }
}
