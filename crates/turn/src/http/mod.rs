//! HTTP to a model server of any kind: its address, its streams of events, and its errors.

mod endpoint;
mod events;
mod failure;
mod feed;
mod replies;

pub use endpoint::Endpoint;
pub(crate) use failure::from_report;
pub(crate) use replies::Replies;
