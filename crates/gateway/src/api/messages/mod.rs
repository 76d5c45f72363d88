//! Anthropic's `/v1/messages`.

mod content;
mod reply;
mod request;

use axum::response::Response;
use serde_json::{Value, json};
use truetoken_turn::Record;

use self::reply::MessagesEncoder;
use super::{Api, CountsTokens, ParsedRequest, blocks::BlockStream};
use crate::{body::Fields, failure::Failure, stream::StreamEncoder};

pub(crate) struct Messages;

impl Api for Messages {
    const NAME: &str = "messages";
    type ReplyOptions = ();

    fn read(fields: Fields) -> Result<ParsedRequest<()>, Failure> {
        request::read(fields)
    }

    fn whole_reply((): (), model: &str, record: Record) -> Response {
        MessagesEncoder::new(model).whole(&record)
    }

    fn stream_encoder((): (), model: &str) -> impl StreamEncoder {
        BlockStream::new(MessagesEncoder::new(model))
    }

    fn error_json(failure: &Failure) -> Value {
        reply::error_json(failure)
    }
}

impl CountsTokens for Messages {
    fn token_count_json(tokens: usize) -> Value {
        json!({"input_tokens": tokens})
    }
}
