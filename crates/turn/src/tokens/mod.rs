//! Token mode: we send prompt ids and read the sampled ids, so no parser but ours touches the turn.
//!
//! A turn is one [`output`] that grows. Each attempt at it takes one job or several, since sampling pauses wherever
//! [`steering`] has markup to put in or a constraint to apply.

mod backend;
mod logprobs;
mod output;
mod prompt;
mod resume;
mod room;
mod steering;
mod to_answer;
mod turn;

pub use backend::{Backend, Constraint, Job, JobEnd, Sampled};
pub use logprobs::Logprob;
pub(crate) use prompt::{PlaceInSession, TurnPrompt};
pub(crate) use resume::Resumer;
pub(crate) use turn::TokenTurn;
