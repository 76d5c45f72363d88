//! The `truetoken` binary, run as its users run it.

mod codec;
mod command_line;
mod dataset;
mod hub;
mod log;
mod probe;
mod serve;
