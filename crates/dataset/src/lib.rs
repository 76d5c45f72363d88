//! Training rows whose ids are the ones that a model wrote.
//!
//! This crate owns the [`prompts`] that go in, the run folder ([`Run`]) that holds the [`Row`]s, and the jobs
//! that [`generate`] or [`Capture`] rows, [`inspect`] them and [`export`] them. It knows nothing of terminals,
//! the model hub, or how a drafter learns.

mod capture;
mod counts;
mod error;
pub mod export;
mod failure;
mod folder;
pub mod generate;
pub mod inspect;
mod output;
pub mod prompts;
mod recording;
mod row;

pub use capture::{Capture, LiveTurn, ModelSlot};
pub use error::Error;
pub use failure::Failure;
pub use folder::{Manifest, Run};
pub use recording::Model;
pub use row::{CountDifference, Defect, Origin, Row, Usage};
