//! Anthropic's `/v1/messages`.

mod content;
mod reply;
mod request;

use serde_json::{Value, json};

pub(super) use self::reply::error_json;
use super::blocks::{Api, Asked, BlockWording};
use crate::{body::Fields, failure::Failure};

pub(crate) struct Messages;

impl Api for Messages {
    const NAME: &str = "messages";
    type Form = ();

    fn read(fields: Fields) -> Result<Asked<()>, Failure> {
        request::read(fields)
    }

    fn reply((): (), model: &str) -> impl BlockWording {
        reply::Reply::new(model)
    }

    fn counted(tokens: usize) -> Value {
        json!({"input_tokens": tokens})
    }
}
