//! The client APIs. Each translates its requests into a turn, and the turn into its replies.

pub(crate) mod blocks;
pub(crate) mod chat;
mod messages;
mod options;
pub(crate) mod responses;

use axum::response::Response;

pub(crate) use self::{messages::Messages, responses::Responses};
use crate::failure::Failure;

/// The response to a failure, in the shape of the API that `path` belongs to.
pub(crate) fn refuse(path: &str, failure: &Failure) -> Response {
    failure.respond(if is_messages(path) { messages::error_json(failure) } else { chat::error_json(failure) })
}

/// Anywhere in the path, so that a client with a wrong base URL can read what is wrong.
pub(crate) fn is_messages(path: &str) -> bool {
    path.split('/').any(|segment| segment == "messages")
}
