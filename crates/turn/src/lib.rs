//! Runs one assistant turn on a model server, and repairs it when it breaks.
//!
//! This crate owns the clients for each kind of [`Server`], the [`Backend`] trait behind token mode, and the
//! [`Driver`], which repairs the history, generates, checks and recovers, and ends in a [`Record`]. It must
//! not know which API its caller serves, or what becomes of a record.
//!
//! ```no_run
//! use truetoken_codec::{Message, Role};
//! use truetoken_turn::{Driver, Endpoint, Policy, Request, Server};
//!
//! # async fn example() -> Result<(), truetoken_turn::Error> {
//! let server = Server::detect(Endpoint::new("http://127.0.0.1:30000", None)?, None).await?;
//! let driver = Driver::chat(server, Some("moonshotai/Kimi-K2.5".into()), None, Policy::default());
//! let mut request = Request::default();
//! request.conversation.messages.push(Message::new(Role::User, "Count to 20"));
//! println!("{}", driver.complete(request).await?.message.text());
//! # Ok(())
//! # }
//! ```

mod chat;
mod driver;
mod error;
mod history;
mod policy;
mod record;
mod request;
mod tokens;
mod upstream;

pub use chat::Exchange;
pub use driver::{Driver, Mode, schema_violation};
pub use error::{Error, ErrorKind};
pub use policy::{FlushReasoning, Policy};
pub use record::{Event, Extras, Finish, Output, Record, TokenOutput, Usage};
pub use request::{Request, Sampling, ToolChoice};
pub use tokens::{Backend, Constraint, Job, Sampled};
pub use upstream::{Dialect, Endpoint, ServedModel, Server};
