//! Structure that datasets spell inside a string: JSON, a chat template's labels, and tagged calls.

pub(super) mod glaive;
pub(super) mod hermes;
pub(super) mod transcript;

use serde_json::Value;

/// The value that `text` spells in JSON, or in Python as `str` and pandas write it.
pub(super) fn literal(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().or_else(|| serde_json::from_str(&truetoken_codec::as_json(text)?).ok())
}
