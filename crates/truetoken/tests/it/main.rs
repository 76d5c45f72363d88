//! The `truetoken` binary, run as its users run it.

mod codec;
mod dataset;
mod hub;
mod probe;
mod serve;
