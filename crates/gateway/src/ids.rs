//! The ids that the gateway makes up.

use rand::distr::{Alphanumeric, SampleString};
use truetoken_codec::{Message, ToolCall};

const CALL_PREFIX: &str = "call_";

/// An id that nobody can guess, in the characters that every client accepts.
pub(crate) fn random_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), 24))
}

/// The ids of the calls that a client has been sent in one turn.
///
/// A model's own ids repeat across turns, and hold characters that Anthropic's API forbids. Claude Code takes neither.
#[derive(Default)]
pub(crate) struct CallIds {
    sent: Vec<String>,
}

impl CallIds {
    /// Gives a new id to a call that is sent before its turn has finished.
    pub(crate) fn assign(&mut self, mut call: ToolCall) -> ToolCall {
        call.id = random_id(CALL_PREFIX);
        self.sent.push(call.id.clone());
        call
    }

    /// Gives a finished turn's calls the ids that they were sent under, or new ones.
    pub(crate) fn assign_all(&self, turn: &mut Message) {
        for (index, call) in turn.tool_calls.iter_mut().enumerate() {
            call.id = self.sent.get(index).cloned().unwrap_or_else(|| random_id(CALL_PREFIX));
        }
    }

    /// The first call of a finished turn that has not been sent. From now on it counts as sent.
    pub(crate) fn next_unsent(&mut self, turn: &Message) -> Option<ToolCall> {
        let call = turn.tool_calls.get(self.sent.len())?;
        self.sent.push(call.id.clone());
        Some(call.clone())
    }
}
