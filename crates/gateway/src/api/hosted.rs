//! The repairs for what only an API's maker can serve: its hosted tools, and what they leave in a history.
//!
//! Agents send these unasked, and add kinds with every release. Once in a history they are in every later request,
//! so a refusal would end the conversation for good.

use truetoken_codec::{Fault, FaultKind};

pub(super) const TOOL_LEFT_OUT: Fault =
    Fault { kind: FaultKind::RequestRejected, detail: "a hosted tool was not offered to the model" };

pub(super) const ITEM_LEFT_OUT: Fault = Fault {
    kind: FaultKind::RequestRejected,
    detail: "a hosted or unknown item was left out of the history",
};

pub(super) const ITEM_REWRITTEN: Fault = Fault {
    kind: FaultKind::RequestRejected,
    detail: "a hosted or unknown item was given to the model as text",
};

/// Stands for a summary that only the API's maker can decrypt.
pub(super) const COMPACTION_NOTE: &str =
    "[Earlier turns were compacted by another provider, and their summary cannot be read here.]";

/// Stands for any other content that only the API's maker can decrypt.
pub(super) const ENCRYPTED_NOTE: &str = "[Encrypted content that cannot be read here was left out.]";
