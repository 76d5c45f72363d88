//! A model server over HTTP: where it is, which one it is, and how to read its replies and errors.

mod endpoint;
mod events;
mod failure;
mod feed;
mod replies;
mod server;

pub use endpoint::Endpoint;
pub(crate) use failure::from_report;
pub(crate) use replies::Replies;
pub use server::{Dialect, ServedModel, Server};
