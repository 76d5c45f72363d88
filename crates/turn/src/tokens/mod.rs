//! Token mode: we send prompt ids and read the sampled ids, so no parser but ours touches the turn.

mod backend;
mod llama_cpp;
mod remote;
mod sglang;
mod turn;
mod vllm;

pub use backend::{Backend, Constraint, Job, Sampled};
pub(crate) use remote::connect;
pub(crate) use turn::TokenTurn;
