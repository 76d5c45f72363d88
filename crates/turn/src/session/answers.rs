//! How an answer's reasoning is found again. An answer has no id, so it is known by all that led up to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use truetoken_codec::{Message, Part};

/// The hash of a history, less what clients change or drop on the way.
#[derive(Clone)]
pub(crate) struct HistoryHash(pub(super) DefaultHasher);

impl HistoryHash {
    pub(super) fn add(&mut self, message: &Message) {
        let hasher = &mut self.0;
        (message.role as u8).hash(hasher);
        for part in &message.content {
            match part {
                Part::Text(text, _) => text.trim().hash(hasher),
                Part::Media(media) => media.hash(hasher),
            }
        }
        for call in &message.tool_calls {
            call.name.hash(hasher);
            call.arguments.hash(hasher);
        }
    }

    pub(super) fn finish(&self) -> u64 {
        self.0.finish()
    }
}
