//! Reads the conversation in a request that was logged, as it would be read if it came now.

use serde_json::{Map, Value};
use truetoken_codec::Conversation;
use truetoken_turn::fold_blocks;

use crate::{
    api::{Api, Messages, Responses},
    body::{Fields, mend_and_count_values},
};

/// An API whose requests list a conversation as typed blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordedApi {
    /// Anthropic's `/v1/messages`.
    Messages,
    /// OpenAI's `/v1/responses`.
    Responses,
}

impl RecordedApi {
    /// The field that holds a request's history.
    pub fn conversation_field(self) -> &'static str {
        self.fields()[0]
    }

    /// The fields that decide a request's messages and tools.
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Messages => &["messages", "system", "tools"],
            Self::Responses => &["input", "instructions", "tools", "previous_response_id"],
        }
    }
}

/// The messages and tools of `request`, or the words with which the gateway would refuse it.
pub fn read_recorded(api: RecordedApi, request: Map<String, Value>) -> Result<Conversation, String> {
    let fields = Fields::new(request);
    let request = match api {
        RecordedApi::Messages => Messages::read(fields).map(|parsed| parsed.request),
        RecordedApi::Responses => Responses::read(fields).map(|parsed| parsed.request),
    };
    let mut conversation = request.map_err(|failure| failure.message())?.conversation;
    fold_blocks(&mut conversation.messages);
    Ok(conversation)
}

/// `json` with U+FFFD for each half of a surrogate pair that stands alone, as in a request's body.
pub fn mend_surrogates(json: &str) -> Vec<u8> {
    let mut json = json.as_bytes().to_vec();
    mend_and_count_values(&mut json);
    json
}
