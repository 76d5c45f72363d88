//! A turn as a file for a bug report, which `probe --requests` replays.

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use truetoken_turn::{Output, TracedAttempt};

use super::{turn::Turn, view::message_json};
use crate::{
    api::{Api, Chat},
    body::without_byte_order_mark,
};

/// A line of a batch file, of which the probe reads only `body`.
#[derive(Serialize)]
struct SavedTurn<'a> {
    custom_id: &'a str,
    /// What came of the request, for the report's reader.
    truetoken: Value,
    body: Box<RawValue>,
}

/// The file's text, unless the turn has no request that could be sent again.
pub(super) fn file(turn: &Turn) -> Option<String> {
    let body = repaired_request(turn).or_else(|| refused_chat_request(turn))?;
    let summary = &turn.summary;
    let attempts: Vec<_> = turn.trace.attempts.iter().map(|attempt| attempt_json(turn, attempt)).collect();
    let report = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "api": summary.api,
        "mode": summary.mode,
        "outcome": summary.outcome,
        "error": turn.error,
        "repairs": turn.repairs,
        "defects": turn.defects,
        "attempts": attempts,
        "sent": turn.sent.as_ref().map(message_json),
    });
    let saved = SavedTurn { custom_id: &summary.request_id, truetoken: report, body };
    // On one line, so that `cat` joins several into one file of requests.
    Some(serde_json::to_string(&saved).ok()? + "\n")
}

/// The conversation as the model saw it. With the client's own, a bare server would trip over what we had repaired.
fn repaired_request(turn: &Turn) -> Option<Box<RawValue>> {
    to_raw_value(&turn.trace.chat_body(turn.request()?).ok()?).ok()
}

fn refused_chat_request(turn: &Turn) -> Option<Box<RawValue>> {
    #[derive(Deserialize)]
    struct ChatRequest {
        messages: Vec<IgnoredAny>,
    }

    let body = turn.body.to_vec();
    let json = without_byte_order_mark(&body);
    let request: ChatRequest = serde_json::from_slice(json).ok()?;
    if turn.summary.api != Chat::NAME || request.messages.is_empty() {
        return None;
    }
    serde_json::from_slice(json).ok()
}

fn attempt_json(turn: &Turn, attempt: &TracedAttempt) -> Value {
    let mut json = json!({"recovery": attempt.recovery, "ending": attempt.ending, "fault": attempt.fault});
    match &attempt.output {
        Output::Chat(message) => json["message"] = message_json(message),
        Output::Tokens(output) => {
            let tokenizer = turn.codec().and_then(|codec| codec.tokenizer().ok());
            json["text"] = tokenizer.and_then(|tokenizer| tokenizer.decode(&output.ids).ok()).into();
            json["ids"] = json!(output.ids);
        }
    }
    json
}
