//! Makes a row or a failure of a turn that a gateway served.

use jiff::Timestamp;
use truetoken_codec::{Conversation, Message, Role};
use truetoken_turn::{self as turn, Record};
use xxhash_rust::xxh3::Xxh3;

use super::SOURCE;
use crate::{
    Failure, Model, Row,
    recording::{Label, options_of},
    row::nests_too_deep,
};

const TOO_DEEP: &str = "its JSON nests too deep to be read back";

/// A turn that has ended at a gateway.
#[derive(Debug)]
pub struct LiveTurn<'a> {
    /// The id that its client and the log know it by.
    pub request_id: &'a str,
    /// The name of its client's key.
    pub caller: Option<&'a str>,
    /// The conversation as its client sent it.
    pub conversation: Conversation,
    /// The turn that was delivered, or why none was.
    pub outcome: Result<&'a Record, &'a turn::Error>,
}

/// A turn that waits for the disk.
pub(super) struct QueuedTurn {
    pub(super) stamp: Stamp,
    pub(super) outcome: Outcome,
}

pub(super) enum Outcome {
    Delivered(Box<Record>),
    Failed(Box<turn::Error>, Conversation),
}

/// Whose turn it was, and when.
pub(super) struct Stamp {
    conversation: u64,
    request_id: String,
    caller: Option<String>,
    time: Timestamp,
}

impl From<LiveTurn<'_>> for QueuedTurn {
    fn from(turn: LiveTurn<'_>) -> Self {
        let stamp = Stamp {
            conversation: hash_of_opening(&turn.conversation.messages),
            request_id: turn.request_id.into(),
            caller: turn.caller.map(Into::into),
            time: Timestamp::now(),
        };
        let outcome = match turn.outcome {
            Ok(record) => Outcome::Delivered(record.clone().into()),
            Err(error) => Outcome::Failed(error.clone().into(), turn.conversation),
        };
        Self { stamp, outcome }
    }
}

impl Stamp {
    /// The reason for a refusal is safe to log: it holds none of the turn's text.
    pub(super) fn row(self, model: &Model, record: Record) -> Result<Row, &'static str> {
        if record.model != model.name {
            return Err("another model than the run's wrote it");
        }
        if record.conversation.messages.iter().any(Message::has_media) {
            return Err("it has an image or other attachment, whose ids only the server knows");
        }
        let label = self.label(&record.conversation.messages);
        let row =
            model.row(record, label).map_err(|_| "the model's template or tokenizer does not accept it")?;
        if row.tools.iter().chain(&row.messages).chain(row.options.values()).any(nests_too_deep) {
            return Err(TOO_DEEP);
        }
        Ok(Row { time: Some(self.time()), request_id: Some(self.request_id), caller: self.caller, ..row })
    }

    pub(super) fn failure(self, error: turn::Error, asked: &Conversation) -> Result<Failure, &'static str> {
        let label = self.label(&asked.messages);
        let failure = Failure {
            id: label.id,
            conversation: label.conversation,
            turn: label.turn,
            source: label.source,
            kind: error.kind.name().into(),
            message: error.message,
            time: Some(self.time()),
            request_id: Some(self.request_id),
            caller: self.caller,
            messages: asked.messages.iter().map(|message| message.to_json().into()).collect(),
            tools: asked.tools.iter().map(|tool| tool.as_json().clone()).collect(),
            options: options_of(asked),
            ..Failure::default()
        };
        if failure.tools.iter().chain(&failure.messages).chain(failure.options.values()).any(nests_too_deep) {
            return Err(TOO_DEEP);
        }
        Ok(failure)
    }

    fn label(&self, messages: &[Message]) -> Label {
        let conversation = format!("{:016x}", self.conversation);
        let turn = messages.iter().filter(|message| message.role == Role::Assistant).count();
        let id = format!("{conversation}-{turn}-{:016x}", rand::random::<u64>());
        Label { id, conversation, turn, source: SOURCE.into() }
    }

    fn time(&self) -> String {
        format!("{:.3}", self.time)
    }
}

/// Clients send no id for a conversation, but each of its requests opens alike.
fn hash_of_opening(messages: &[Message]) -> u64 {
    let mut opening = Xxh3::new();
    for message in messages.iter().take_while(|message| message.role != Role::Assistant) {
        opening.update(message.text().as_bytes());
    }
    opening.digest()
}
