//! The client APIs. Each translates its requests into a turn, and the turn into its replies.

mod blocks;
mod chat;
mod hosted;
mod messages;
mod options;
mod responses;

use axum::response::Response;
use serde_json::Value;
use truetoken_turn::{Record, Request};

pub(crate) use self::{
    chat::Chat,
    messages::Messages,
    responses::{NOTHING_IS_STORED, Responses},
};
use crate::{body::Fields, failure::Failure, stream::StreamEncoder};

/// A client API: all that `handler.rs` needs to know of one.
pub(crate) trait Api: 'static {
    /// Its label in logs and metrics.
    const NAME: &str;
    /// What a request says about the shape of its reply.
    type ReplyOptions: Send;

    fn read(fields: Fields) -> Result<ParsedRequest<Self::ReplyOptions>, Failure>;

    fn whole_reply(options: Self::ReplyOptions, model: &str, record: Record) -> Response;

    fn stream_encoder(options: Self::ReplyOptions, model: &str) -> impl StreamEncoder;

    fn error_json(failure: &Failure) -> Value;
}

/// An API with a route that gives the length of a prompt.
pub(crate) trait CountsTokens: Api {
    fn token_count_json(tokens: usize) -> Value;
}

/// What an API reads from a request's body.
pub(crate) struct ParsedRequest<ReplyOptions> {
    pub(crate) request: Request,
    /// The fields that hand token ids to the upstream.
    pub(crate) token_ids: Vec<TokenIdField>,
    /// Whom the client says that it asks for.
    pub(crate) user: Option<String>,
    pub(crate) reply_options: ReplyOptions,
}

/// A field of token ids, which can be checked only once the model is known.
pub(crate) struct TokenIdField {
    pub(crate) name: &'static str,
    pub(crate) ids: Value,
}

/// The response to a failure, in the shape of the API that `path` belongs to.
pub(crate) fn refuse(path: &str, failure: &Failure) -> Response {
    let body = if is_messages(path) { Messages::error_json(failure) } else { Chat::error_json(failure) };
    failure.respond(body)
}

/// Anywhere in the path, so that a client with a wrong base URL can read what is wrong.
pub(crate) fn is_messages(path: &str) -> bool {
    path.split('/').any(|segment| segment == "messages")
}
