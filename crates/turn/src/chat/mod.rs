//! Chat mode: we send a chat request, and read the server's text and fields again with our own parser.

mod body;
mod chunk;
mod exchange;
mod forced_json;
mod opened_call;
mod quirks;
mod reply;
mod schema_subset;
mod turn;

pub(crate) use body::{ChatAttempt, remove_field};
pub use exchange::Exchange;
pub(crate) use quirks::LearnedQuirks;
pub(crate) use schema_subset::simplify_tool_schemas;
pub(crate) use turn::ChatTurn;
