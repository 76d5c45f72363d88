//! `truetoken._native`, the extension module behind the Python package in `python/`.
//!
//! This crate owns the crossing between the two languages. Structured input comes as JSON text and results go as
//! tuples; the package gives them names and types. It must not render, encode or parse anything itself.

#![cfg(feature = "extension")]

mod codec;
mod errors;
mod parser;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{codec::Codec, parser::Parser};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| truetoken::run(words))
    }
}

/// Runs `work` on an input of `size` bytes or ids, and lets other threads run meanwhile if that is worth it.
fn sized<T: Send>(py: pyo3::Python<'_>, size: usize, work: impl FnOnce() -> T + Send) -> T {
    // Getting the GIL back from a busy thread takes 5 ms, which is far longer than the work on less than this.
    const WORTH_RELEASING: usize = 4096;
    if size < WORTH_RELEASING { work() } else { py.detach(work) }
}
