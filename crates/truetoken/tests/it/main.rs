//! The `truetoken` binary, run as its users run it.

mod codec;
mod hub;
mod serve;
