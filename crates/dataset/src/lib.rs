//! Training rows whose ids are the ones that a model wrote.
//!
//! This crate owns the [`prompts`] that go in, the run folder ([`Run`]) that holds the [`Row`]s, and the jobs
//! that fill it, [`inspect`] it and [`export`] it. It knows nothing of terminals, the model hub, any server's
//! wire format, or how a drafter learns.

#![expect(dead_code, reason = "generation is the remaining user")]

mod error;
pub mod export;
mod folder;
pub mod inspect;
mod output;
pub mod prompts;
mod row;

pub use error::Error;
pub use folder::{Manifest, Run};
pub use row::{CountDifference, Defect, Origin, Row, Usage};
