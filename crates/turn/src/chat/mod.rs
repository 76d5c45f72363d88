//! Chat mode: we send a chat request, and read the server's text and fields again with our own parser.

mod body;
mod chunk;
mod exchange;
mod habits;
mod reply;
mod turn;

pub use exchange::Exchange;
pub(crate) use habits::Habits;
pub(crate) use turn::ChatTurn;
