//! The dataset crate through its public interface.

mod export;
mod mixing;
mod readers;
mod support;
