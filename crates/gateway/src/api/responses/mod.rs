//! OpenAI's `/v1/responses`, without anything stored.

mod input;
mod logprobs;
mod reply;
mod request;
mod settings;
mod tools;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use truetoken_turn::Record;

use self::reply::{ReplyOptions, ResponsesEncoder};
use super::{Api, Chat, CountsTokens, ParsedRequest, blocks::BlockStream};
use crate::{body::Fields, failure::Failure, stream::StreamEncoder};

/// What a reasoning item's `encrypted_content` begins with if it is ours. The reasoning follows in the clear:
/// the field matters only because some clients send back no item that lacks it.
const OWN_REASONING_PREFIX: &str = "truetoken:";

pub(crate) const NOTHING_IS_STORED: &str =
    "nothing is stored, so set `store` to false and send every item in `input`";

pub(crate) struct Responses;

impl Api for Responses {
    const NAME: &str = "responses";
    type ReplyOptions = ReplyOptions;

    fn read(fields: Fields) -> Result<ParsedRequest<ReplyOptions>, Failure> {
        request::read(fields)
    }

    fn whole_reply(options: ReplyOptions, model: &str, record: Record) -> Response {
        Json(ResponsesEncoder::new(options, model).whole(&record)).into_response()
    }

    fn stream_encoder(options: ReplyOptions, model: &str) -> impl StreamEncoder {
        BlockStream::new(ResponsesEncoder::new(options, model))
    }

    fn error_json(failure: &Failure) -> Value {
        Chat::error_json(failure)
    }
}

impl CountsTokens for Responses {
    fn token_count_json(tokens: usize) -> Value {
        json!({"object": "response.input_tokens", "input_tokens": tokens})
    }
}
