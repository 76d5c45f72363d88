//! Long sequences in pages, which a session's turns share.
//!
//! An agent sends its whole history with every turn. Kept apart, its turns would take memory in proportion to the
//! square of their number.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

const PAGE_BYTES: usize = 16 << 10;
/// What a page costs beside its items.
const PAGE_OVERHEAD: usize = 96;

/// Counts the bytes in use. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct Meter(Arc<AtomicUsize>);

/// Bytes that count until it is dropped.
pub(super) struct Charge {
    meter: Meter,
    bytes: usize,
}

impl Meter {
    pub(super) fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn charge(&self, bytes: usize) -> Charge {
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Charge { meter: self.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A sequence. Clones share its pages.
#[derive(Clone, Default)]
pub(super) struct Paged<T>(Vec<Arc<Page<T>>>);

struct Page<T> {
    items: Vec<T>,
    _charge: Option<Charge>,
}

/// One page that no meter counts, for a turn in progress.
impl<T> From<Vec<T>> for Paged<T> {
    fn from(items: Vec<T>) -> Self {
        Self(vec![Arc::new(Page { items, _charge: None })])
    }
}

impl<T: Copy + PartialEq> Paged<T> {
    /// The same sequence, on the pages of `earlier` ones wherever those have the same items in the same place.
    pub(super) fn sharing(&self, earlier: &[&Self], meter: &Meter) -> Self {
        let parts = self.0.iter().flat_map(|page| page.items.chunks(PAGE_BYTES / size_of::<T>()));
        let mut pages = Vec::new();
        for (place, items) in parts.enumerate() {
            let mut candidates = earlier.iter().filter_map(|other| other.0.get(place));
            let page = candidates.find(|page| page.items == items).cloned();
            pages.push(page.unwrap_or_else(|| Page::counted(items, meter)));
        }
        Self(pages)
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|page| page.items.len()).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What it takes beside its pages.
    pub(super) fn own_bytes(&self) -> usize {
        self.0.capacity() * size_of::<Arc<Page<T>>>()
    }

    pub(super) fn to_vec(&self) -> Vec<T> {
        let parts: Vec<_> = self.0.iter().map(|page| page.items.as_slice()).collect();
        parts.concat()
    }
}

impl<T: Copy> Page<T> {
    fn counted(items: &[T], meter: &Meter) -> Arc<Self> {
        let charge = meter.charge(size_of_val(items) + PAGE_OVERHEAD);
        Arc::new(Self { items: items.to_vec(), _charge: Some(charge) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_page_counts_once_and_until_its_last_holder_goes() {
        let meter = Meter::default();
        let page = PAGE_BYTES + PAGE_OVERHEAD;
        let mut items = vec![1_u8; 3 * PAGE_BYTES];
        let first = Paged::from(items.clone()).sharing(&[], &meter);
        items[PAGE_BYTES] = 2;
        let second = Paged::from(items.clone()).sharing(&[&first], &meter);
        assert_eq!(meter.bytes(), 4 * page);

        drop(first);
        assert_eq!(meter.bytes(), 3 * page);
        assert_eq!(second.to_vec(), items);
        drop(second);
        assert_eq!(meter.bytes(), 0);
    }
}
