//! The model that a connection's turns belong to, which may be known only after the first of them.

use std::sync::{Arc, Condvar, Mutex};

use crate::Model;

/// The model, or why it is not known.
pub(super) type Found = Result<Arc<Model>, String>;

/// Where the model of the turns from [`Capture::expect_model`](super::Capture::expect_model) on is put.
///
/// Turns wait for its first answer. Dropping it without one gives them up.
#[derive(Debug)]
pub struct ModelSlot(pub(super) Arc<ExpectedModel>);

impl ModelSlot {
    /// The turns are `model`'s.
    pub fn fill(self, model: Model) {
        self.0.set(Ok(Arc::new(model)));
    }

    /// The turns go unrecorded for this reason, until [`ModelSlot::fill`] is called.
    pub fn fail(&self, reason: &str) {
        self.0.set(Err(reason.into()));
    }
}

impl Drop for ModelSlot {
    fn drop(&mut self) {
        self.0.stop_waiting();
    }
}

#[derive(Debug, Default)]
pub(super) struct ExpectedModel {
    found: Mutex<Option<Found>>,
    answered: Condvar,
}

impl ExpectedModel {
    fn set(&self, found: Found) {
        *self.found.lock().expect("no holder panics") = Some(found);
        self.answered.notify_all();
    }

    pub(super) fn stop_waiting(&self) {
        let mut found = self.found.lock().expect("no holder panics");
        found.get_or_insert_with(|| Err("the model's files were not found in time".into()));
        self.answered.notify_all();
    }

    pub(super) fn wait(&self) -> Found {
        let found = self.found.lock().expect("no holder panics");
        let found = self.answered.wait_while(found, |found| found.is_none()).expect("no holder panics");
        found.clone().expect("the wait has ended")
    }
}
