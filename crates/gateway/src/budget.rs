//! Bounds the memory that the requests in progress take together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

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

    pub(crate) fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: Arc::clone(self), bytes: 0 }
    }
}

/// What one request has taken, which it gives back when dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Reservation {
    pub(crate) fn add_text(&mut self, bytes: usize) -> Result<(), Failure> {
        self.grow(bytes.saturating_mul(BYTE_COST))
    }

    pub(crate) fn add_values(&mut self, values: usize) -> Result<(), Failure> {
        self.grow(values.saturating_mul(VALUE_COST))
    }

    /// Takes more, or else gives back all. A request must leave as much free as it has, so that large ones cannot
    /// shut out small ones.
    fn grow(&mut self, more: usize) -> Result<(), Failure> {
        let capacity = self.budget.capacity;
        let held = self.bytes;
        let wanted = held.saturating_add(more);
        let room_needed = more.saturating_add(wanted);
        let mut is_granted = false;
        // In one step, or the last two that compete for the room could both be refused.
        self.budget.used.update(Ordering::Relaxed, Ordering::Relaxed, |used| {
            is_granted = used.saturating_add(room_needed) <= capacity;
            if is_granted { used + more } else { used - held }
        });
        if is_granted {
            self.bytes = wanted;
            return Ok(());
        }
        self.bytes = 0;
        if wanted > capacity / 2 {
            let message = "the request would take over half of the gateway's --request-memory; shorten it";
            return Err(Failure::too_large(message));
        }
        Err(Failure::overloaded(
            "the requests in progress fill the gateway's --request-memory; try again shortly",
        ))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
