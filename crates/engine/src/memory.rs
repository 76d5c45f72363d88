//! Memory straight from the operating system, for the weights and the KV cache.

use std::alloc::{Layout, handle_alloc_error};

use memmap2::MmapMut;

/// Zeroed, page-aligned memory that costs nothing until it is touched and goes back when it is dropped.
pub(crate) fn zeroed_pages(bytes: usize) -> MmapMut {
    let pages = MmapMut::map_anon(bytes)
        .unwrap_or_else(|_| handle_alloc_error(Layout::array::<u8>(bytes).unwrap_or(Layout::new::<u8>())));
    // Every pass streams through all of it, so huge pages save many TLB misses. They are only a hint.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    pages
}
