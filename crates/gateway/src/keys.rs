//! The keys that clients may present, which can change while the gateway runs.

use std::sync::{Arc, PoisonError, RwLock};

use subtle::ConstantTimeEq;

/// One key, and who holds it.
#[derive(Clone)]
pub struct Key {
    /// What the metrics and the log call it.
    pub name: Option<Arc<str>>,
    /// What a client sends.
    pub secret: String,
}

/// A set of keys. Clones share it.
#[derive(Clone, Default)]
pub struct Keys(Arc<RwLock<Vec<Key>>>);

impl Keys {
    /// Makes these the only keys. Turns in progress go on.
    pub fn replace(&self, keys: Vec<Key>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = keys;
    }

    /// Whether a client may present `secret`.
    pub fn contains(&self, secret: &[u8]) -> bool {
        self.find(secret).is_some()
    }

    pub(crate) fn find(&self, presented: &[u8]) -> Option<Key> {
        let keys = self.0.read().unwrap_or_else(PoisonError::into_inner);
        keys.iter().find(|key| presented.ct_eq(key.secret.as_bytes()).into()).cloned()
    }
}
