//! The KV cache: pages that sequences share until one of them writes, drawn from a bounded pool.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapMut;

use crate::ModelConfig;
use crate::kernels::{LINE, Line, floats};
use crate::memory::zeroed_pages;

/// Tokens in a page, so that a query's scores for a page fill one line.
pub(crate) const PAGE_TOKENS: usize = LINE;

/// The size of a model's pages, and how many more may exist.
pub(crate) struct PagePool {
    layers: Vec<Layout>,
    page_bytes: usize,
    capacity: usize,
    used: AtomicUsize,
}

/// Where a layer's heads start in a page, and the lines in each.
struct Layout {
    start: usize,
    head_lines: usize,
}

impl PagePool {
    /// A pool whose pages hold the layers of these networks, one network after the other.
    pub(crate) fn new<'a>(networks: impl Iterator<Item = &'a ModelConfig>, max_bytes: usize) -> Arc<Self> {
        let mut layers = Vec::new();
        let mut lines = 0;
        for config in networks.flat_map(|config| repeat_n(config, config.layers)) {
            let head_lines = config.head_dim.div_ceil(LINE);
            layers.push(Layout { start: lines, head_lines });
            lines += config.kv_heads * 2 * head_lines * PAGE_TOKENS;
        }
        let page_bytes = lines * size_of::<Line>();
        Arc::new(Self { layers, page_bytes, capacity: max_bytes / page_bytes, used: 0.into() })
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub(crate) fn capacity_in_tokens(&self) -> usize {
        self.capacity * PAGE_TOKENS
    }

    pub(crate) fn free_pages(&self) -> usize {
        self.capacity - self.used.load(Ordering::Relaxed)
    }

    fn allocate(self: &Arc<Self>) -> Page {
        self.used.fetch_add(1, Ordering::Relaxed);
        Page { memory: zeroed_pages(self.page_bytes), pool: Arc::clone(self) }
    }

    /// Where a head's keys are in a page: a line for each dimension, across the page's tokens.
    fn keys(&self, layer: usize, kv_head: usize) -> Range<usize> {
        let length = self.layers[layer].head_lines * LINE;
        let start = self.layers[layer].start + kv_head * 2 * length;
        start..start + length
    }

    /// Where one line of a head's values is in a page, for each of the page's tokens.
    fn values(&self, layer: usize, kv_head: usize, line: usize) -> Range<usize> {
        let start = self.keys(layer, kv_head).end + line * PAGE_TOKENS;
        start..start + PAGE_TOKENS
    }
}

/// Every layer's keys and values for [`PAGE_TOKENS`] tokens, laid out as weights for the product kernel.
struct Page {
    memory: MmapMut,
    pool: Arc<PagePool>,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.pool.used.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The keys and values of one sequence.
pub(crate) struct KvCache {
    pool: Arc<PagePool>,
    pages: Vec<Arc<Page>>,
    tokens: Vec<u32>,
}

impl KvCache {
    pub(crate) fn new(pool: &Arc<PagePool>) -> Self {
        Self { pool: Arc::clone(pool), pages: Vec::new(), tokens: Vec::new() }
    }

    /// The tokens that have been read.
    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    /// A cache of the first `length` tokens, which shares their pages with this one.
    pub(crate) fn fork(&self, length: usize) -> Self {
        let mut fork =
            Self { pool: Arc::clone(&self.pool), pages: self.pages.clone(), tokens: self.tokens.clone() };
        fork.truncate(length);
        fork
    }

    /// Forgets all but the first `length` tokens, and any room reserved. Nothing is copied or cleared.
    pub(crate) fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.pages.truncate(self.len().div_ceil(PAGE_TOKENS));
    }

    /// How many free pages it takes to grow to `length` tokens.
    pub(crate) fn pages_needed(&self, length: usize) -> usize {
        length.div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
            + usize::from(self.shared_tail().is_some())
    }

    /// Makes room to grow to `length` tokens. The pool must have the [`pages_needed`](Self::pages_needed).
    pub(crate) fn reserve(&mut self, length: usize) {
        assert!(self.pages_needed(length) <= self.pool.free_pages());
        if let Some(tail) = self.shared_tail() {
            let mut copy = self.pool.allocate();
            copy.memory.copy_from_slice(&self.pages[tail].memory);
            self.pages[tail] = Arc::new(copy);
        }
        while self.pages.len() * PAGE_TOKENS < length {
            self.pages.push(Arc::new(self.pool.allocate()));
        }
    }

    /// The page that the next token goes into, if another cache holds it too.
    fn shared_tail(&self) -> Option<usize> {
        let tail = self.len() / PAGE_TOKENS;
        self.pages.get(tail).is_some_and(|page| Arc::strong_count(page) > 1).then_some(tail)
    }

    /// Writes one head's key and value at a reserved position.
    pub(crate) fn store(
        &mut self,
        layer: usize,
        kv_head: usize,
        position: usize,
        key: &[Line],
        value: &[Line],
    ) {
        let page =
            Arc::get_mut(&mut self.pages[position / PAGE_TOKENS]).expect("reserved pages are not shared");
        let lines: &mut [Line] = bytemuck::cast_slice_mut(&mut page.memory);
        let slot = position % PAGE_TOKENS;
        for (line, &number) in lines[self.pool.keys(layer, kv_head)].iter_mut().zip(floats(key)) {
            line.0[slot] = number;
        }
        for (index, line) in value.iter().enumerate() {
            lines[self.pool.values(layer, kv_head, index)][slot] = *line;
        }
    }

    /// Records that every layer has stored these tokens.
    pub(crate) fn commit(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
    }

    pub(crate) fn keys(&self, page: usize, layer: usize, kv_head: usize) -> &[Line] {
        &bytemuck::cast_slice(&self.pages[page].memory)[self.pool.keys(layer, kv_head)]
    }

    pub(crate) fn values(&self, page: usize, layer: usize, kv_head: usize, line: usize) -> &[Line] {
        &bytemuck::cast_slice(&self.pages[page].memory)[self.pool.values(layer, kv_head, line)]
    }
}
