//! Tells a request's session from others, so that a router can keep it on the replica that has its prefix cached.

use std::hash::{DefaultHasher, Hash, Hasher};

use axum::http::{HeaderMap, HeaderValue};
use truetoken_codec::{Message, Role};

/// Where Claude Code, Codex, opencode, OpenClaw and the routers' own clients name a session.
const SESSION_HEADERS: [&str; 7] = [
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-id",
    "x-session-affinity",
    "x-smg-routing-key",
    "x-dynamo-session-id",
];

/// The client's own id, or else the conversation's opening. Every gateway of one release gives the same number.
pub(crate) fn of(headers: &HeaderMap, messages: &[Message]) -> u64 {
    let mut hasher = DefaultHasher::new();
    if let Some(id) = clients_id(headers) {
        id.as_bytes().hash(&mut hasher);
    } else {
        let opening = messages.iter().take_while(|message| message.role != Role::Assistant);
        opening.for_each(|message| message.text().hash(&mut hasher));
    }
    hasher.finish()
}

/// What the client calls its session, if it says.
pub(crate) fn clients_id(headers: &HeaderMap) -> Option<&HeaderValue> {
    SESSION_HEADERS.iter().find_map(|&name| headers.get(name))
}
