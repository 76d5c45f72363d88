//! Runs one assistant turn on a model server, and repairs it when it breaks.
//!
//! | Module | Owns |
//! |---|---|
//! | `request`, `record` | What goes into a turn, and what comes out |
//! | `server` | One module for each kind of server. No other code knows which one it is talking to. |
//! | `pool` | Connecting: which model, family and mode, and which replica |
//! | `route` | The one decision between token mode, chat mode and a refusal |
//! | `history`, `session` | The repair of a conversation, and what is remembered for it |
//! | `tokens`, `chat` | The two ways to make an attempt |
//! | `driver` | The loop around them: attempt, check, recover, deliver |
//!
//! This crate must not know which API its caller serves, or what becomes of a record.
//!
//! ```no_run
//! use truetoken_codec::{Message, Role};
//! use truetoken_turn::{Connector, Driver, Endpoint, Policy, Request};
//!
//! # async fn example() -> Result<(), truetoken_turn::Error> {
//! let endpoint = Endpoint::new("http://127.0.0.1:30000", None)?;
//! let connection = Connector::default().connect(endpoint).await?;
//! let driver = Driver::new(connection.into(), Policy::default());
//!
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
mod http;
mod policy;
mod pool;
mod record;
mod request;
mod route;
mod server;
mod session;
mod tokens;
mod usage;

pub use chat::Exchange;
pub use driver::{AttemptTimes, Driver, Events, Plan, SharedTrace, Trace, TracedAttempt, schema_violation};
pub use error::{Error, ErrorKind, Refusal};
pub use history::fold_blocks;
pub use http::Endpoint;
pub use policy::{Defaults, FlushReasoning, Policy};
pub use pool::{
    Affinity, Connection, Connector, FileSource, Lease, ModeChoice, Model, ModelFiles, Pool, Replica,
    choose_model, retry_while,
};
pub use record::{AttemptLog, Event, Extras, Finish, Output, Record, TokenOutput, TurnLog};
pub use request::{Format, HistoryForm, LoadedTool, Passthrough, Request, Sampling, Thinking, ToolChoice};
pub use route::{Fallback, Mode, Route};
pub use server::{
    Capabilities, Dialect, DraftCounts, DraftSummary, HiddenStates, Hosting, PromptIds, ServedModel, Server,
    Settings, StatesRequest,
};
pub use session::{Session, SessionStore, fresh_id};
pub use tokens::{Backend, Constraint, Job, JobEnd, Logprob, Sampled};
pub use usage::{TokenCounts, Usage};
