//! EAGLE-3 drafters, from rows to a checkpoint that vLLM and SGLang load.
//!
//! This crate owns a run's hidden states, the trainer, the checkpoint's formats and evaluation. It knows
//! nothing of terminals, the model hub or any client's API, and decoding with a drafter is the engine's job.

#![expect(dead_code, reason = "the jobs are the remaining users")]

mod error;

pub use error::Error;
