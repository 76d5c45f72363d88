//! What the readers of typed columns share.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
};

use serde_json::{Value, json};

use crate::prompts::layout::Layouts;

/// The one key of the object that stands for bytes that are not text.
const BINARY_KEY: &str = "binary bytes";

/// Runs a reader whose library panics when a damaged file contradicts its schema.
pub(super) fn catch_damage(kind: &str, read: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    panic::catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| {
        Err(io::Error::other(format!("its {kind} data is damaged; fetch or write it again")))
    })
}

/// Refuses a file at once if none of its rows can have a prompt.
pub(super) fn check_for_prompt(columns: &[&str], layouts: &Layouts) -> io::Result<()> {
    // A `context` may be a list of messages.
    if columns.iter().any(|name| layouts.may_hold_prompt(name) || *name == "context") {
        return Ok(());
    }
    Err(io::Error::other(layouts.no_prompt_among(columns.iter())))
}

/// Older writers store text as plain bytes. Of any others, such as an image's, only their presence matters.
pub(super) fn bytes(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| json!({BINARY_KEY: bytes.len()}), Value::from)
}

/// Whether a record's value stands for bytes that are not text.
pub(in crate::prompts) fn is_binary(value: &Value) -> bool {
    value.get(BINARY_KEY).is_some()
}

/// A column has one type, so each tool's schema is padded with nulls for the properties of all the others.
pub(super) fn object(fields: impl Iterator<Item = (String, Value)>) -> Value {
    fields.filter(|(_, value)| !value.is_null()).collect()
}

/// A map's key as an object's.
pub(super) fn key(key: Value) -> String {
    match key {
        Value::String(text) => text,
        other => other.to_string(),
    }
}
