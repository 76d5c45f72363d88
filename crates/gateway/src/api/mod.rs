//! The client APIs. Each translates its requests into a turn, and the turn into its replies.

pub(crate) mod chat;

use axum::response::Response;

use crate::failure::Failure;

/// The response to a failure, in the shape of the API that `path` belongs to.
pub(crate) fn refuse(_path: &str, failure: &Failure) -> Response {
    failure.respond(chat::error_json(failure))
}
