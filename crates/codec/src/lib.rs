//! The boundary between conversations and tokens.
//!
//! This crate owns the conversation types and, for each model [`Family`], prompt rendering, tokenizing,
//! the streaming parser, and rebuilding ids from text. It knows nothing of async, networks or tensors.

mod conversation;
mod family;

pub use conversation::{Conversation, Message, Part, Role, Tool, ToolCall};
pub use family::{Family, UnknownFamily};
