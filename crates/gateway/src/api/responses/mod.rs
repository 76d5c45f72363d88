//! OpenAI's `/v1/responses`, without anything stored.

mod input;
mod reply;
mod request;
mod tools;

use axum::{
    http::{StatusCode, Uri},
    response::Response,
};
use serde_json::{Value, json};

use self::reply::{Form, Reply};
use super::blocks::{Api, Asked, BlockWording};
use crate::{body::Fields, failure::Failure};

/// What a reasoning item's `encrypted_content` begins with if it is ours. The reasoning follows in the clear:
/// the field matters only because some clients send back no item that lacks it.
const OWN_REASONING: &str = "truetoken:";

const SEND_EVERYTHING: &str = "nothing is stored, so set `store` to false and send every item in `input`";

pub(crate) struct Responses;

impl Api for Responses {
    const NAME: &str = "responses";
    type Form = Form;

    fn read(fields: Fields) -> Result<Asked<Form>, Failure> {
        request::read(fields)
    }

    fn reply(form: Form, model: &str) -> impl BlockWording {
        Reply::new(form, model)
    }

    fn counted(tokens: usize) -> Value {
        json!({"object": "response.input_tokens", "input_tokens": tokens})
    }
}

/// Answers the routes of stored responses, which the upstream knows nothing of either.
pub(crate) async fn not_stored(uri: Uri) -> Response {
    let message = format!("there is no route {}; {SEND_EVERYTHING}", uri.path());
    super::refuse(uri.path(), &Failure::new(StatusCode::NOT_FOUND, "unknown_route", message))
}
