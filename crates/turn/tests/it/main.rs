//! The driver through its public interface, on a backend that follows a script.

mod budget;
mod formats;
mod images;
mod logprobs;
mod prefill;
mod recovery;
mod scripted;
