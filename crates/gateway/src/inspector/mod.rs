//! The turn inspector: keeps recent turns with their text, and shows them on a page of its own.
//!
//! While a turn runs, its bytes and ids are only kept. Decoding, comparing and explaining them waits until someone looks.
//!
//! | Step | Module |
//! |---|---|
//! | Follow a request | [`recording`], into a [`turn`] |
//! | Keep it, within bounds | [`store`], [`paged`] |
//! | Answer the page, behind the inspector's key | [`routes`] |
//! | List turns, and show or save one | [`list`], [`view`], [`saved`] |
//! | Tell an attempt's tokens apart | [`tokens`] |
//! | Say where a prompt left the last turn's, and why | [`prefix`] |

mod list;
mod paged;
mod prefix;
mod recording;
mod routes;
mod saved;
mod store;
mod tokens;
mod turn;
mod view;

use self::store::Store;
pub(crate) use self::{recording::Recording, routes::router};

/// The turn inspector, which serves `/inspect`. It holds prompts and replies.
pub struct Inspector {
    key: String,
    store: Store,
}

impl Inspector {
    /// An inspector that opens to `key` alone, and keeps about `memory` bytes of ended turns.
    pub fn new(key: String, memory: usize) -> Self {
        Self { key, store: Store::new(memory) }
    }
}
