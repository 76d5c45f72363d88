//! The boundary between conversations and tokens.
//!
//! This crate owns the conversation types and, for each model [`Family`], prompt rendering, tokenizing,
//! the streaming parser, and rebuilding ids from text. It knows nothing of async, networks or tensors.
//!
//! ```no_run
//! use truetoken_codec::{Codec, Conversation, Message, Parser, Quoting, Role, Start};
//! # fn sample(_: &[u32], _: &[u32]) -> Vec<Vec<u32>> { Vec::new() }
//!
//! let codec = Codec::open("Kimi-K2.5".as_ref(), None)?;
//! let messages = vec![Message::new(Role::User, "What is six times seven?")];
//! let conversation = Conversation { messages, ..Conversation::default() };
//! let prompt = codec.render(&conversation, Quoting::Guarded)?;
//!
//! let start = Start::after(&prompt.text, codec.family());
//! let mut parser = Parser::new(codec.family(), start, &conversation.declared_tools());
//! for ids in sample(&prompt.ids, codec.end_ids()) {
//!     parser.push_ids(&ids, codec.tokenizer()?)?;
//!     // Every field of `parser.reading()` only grows, so what it holds can be shown at once.
//! }
//! println!("{}", parser.finish(false).content);
//! # Ok::<(), truetoken_codec::Error>(())
//! ```

mod conversation;
mod earlier_turns;
mod error;
mod extension;
mod family;
mod fault;
mod folder;
mod grammar;
mod message;
mod model;
mod parser;
mod prefix;
mod rebuild;
mod recognition;
mod schema;
mod template;
mod tokenizer;

pub use conversation::{Conversation, Message, Part, Role, Tool, ToolCall};
pub use earlier_turns::EarlierTurns;
pub use error::Error;
pub use family::{Family, ParserNames, Serving, UnknownFamily};
pub use fault::{Fault, FaultKind, Faults};
pub use message::{InvalidMessage, take_reasoning};
pub use model::{Codec, ImagePlaceholder, Prompt, Quoting};
pub use parser::{CallReading, Guide, Parser, Reading, Start, as_json};
pub use prefix::shared_length;
pub use rebuild::Circumstances;
pub use recognition::Recognition;
pub use tokenizer::Tokenizer;
