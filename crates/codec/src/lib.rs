//! The boundary between conversations and tokens.
//!
//! This crate owns the conversation types and, for each model [`Family`], prompt rendering, tokenizing,
//! the streaming parser, and rebuilding ids from text. It knows nothing of async, networks or tensors.

mod conversation;
mod error;
mod family;
mod fault;
mod folder;
mod message;
mod model;
mod parser;
mod rebuild;
mod template;
mod tokenizer;

pub use conversation::{Conversation, Message, Part, Role, Tool, ToolCall};
pub use error::Error;
pub use family::{Family, UnknownFamily};
pub use fault::{Fault, FaultKind, Faults};
pub use message::{InvalidMessage, take_reasoning};
pub use model::{Codec, Prompt, Quoting};
pub use parser::{CallReading, Parser, Reading, Start};
pub use rebuild::Circumstances;
pub use tokenizer::Tokenizer;
