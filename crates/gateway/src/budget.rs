//! Bounds the memory that the requests in progress take together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::http::StatusCode;

use crate::failure::Failure;

/// The memory that a turn takes for each byte and each JSON value of its request, with the copies made on the way.
const BYTE_COST: usize = 10;
const VALUE_COST: usize = 1024;

pub(crate) struct Budget {
    capacity: usize,
    used: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, used: AtomicUsize::new(0) })
    }

    pub(crate) fn share(self: &Arc<Self>) -> Share {
        Share { budget: Arc::clone(self), bytes: 0 }
    }
}

/// What one request has taken, which it gives back when dropped.
pub(crate) struct Share {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Share {
    pub(crate) fn add_text(&mut self, bytes: usize) -> Result<(), Failure> {
        self.grow(bytes.saturating_mul(BYTE_COST))
    }

    pub(crate) fn add_values(&mut self, values: usize) -> Result<(), Failure> {
        self.grow(values.saturating_mul(VALUE_COST))
    }

    /// Takes more, or else gives back all. A request must leave as much free as it has, so that large ones cannot
    /// shut out small ones.
    fn grow(&mut self, more: usize) -> Result<(), Failure> {
        let Budget { capacity, used } = &*self.budget;
        let (had, wanted) = (self.bytes, self.bytes.saturating_add(more));
        let fits = |used: usize| used.saturating_add(more).saturating_add(wanted) <= *capacity;
        // In one step, or the last two that compete for the room could both be refused.
        let settle = |used| if fits(used) { used + more } else { used - had };
        let is_granted = fits(used.update(Ordering::Relaxed, Ordering::Relaxed, settle));
        self.bytes = if is_granted { wanted } else { 0 };
        if is_granted {
            Ok(())
        } else if wanted > capacity / 2 {
            let message = "the request would take over half of the gateway's --request-memory; shorten it";
            Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
        } else {
            let message = "the requests in progress fill the gateway's --request-memory; try again shortly";
            Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", message))
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
