//! OpenAI's `/v1/chat/completions`.

mod reply;
mod request;
mod tools;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::Value;
use truetoken_turn::Record;

use self::reply::{ChatEncoder, StreamUsage};
use super::{Api, ParsedRequest};
use crate::{body::Fields, failure::Failure, stream::StreamEncoder};

pub(crate) struct Chat;

impl Api for Chat {
    const NAME: &str = "chat";
    type ReplyOptions = StreamUsage;

    fn read(fields: Fields) -> Result<ParsedRequest<StreamUsage>, Failure> {
        request::read(fields)
    }

    fn whole_reply(usage: StreamUsage, model: &str, record: Record) -> Response {
        Json(ChatEncoder::new(model, usage).whole(record)).into_response()
    }

    fn stream_encoder(usage: StreamUsage, model: &str) -> impl StreamEncoder {
        ChatEncoder::new(model, usage)
    }

    fn error_json(failure: &Failure) -> Value {
        reply::error_json(failure)
    }
}
