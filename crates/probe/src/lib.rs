//! Tests a model server's deployment, and names the cause and the fix of each fault.
//!
//! This crate owns the checks, the statistics on their trials, the diagnosis and the [`Report`]. It judges a
//! server's raw replies and repairs nothing. It must not know of flags, files or the environment.
//!
//! ```no_run
//! use truetoken_probe::{Options, Probe, Target};
//! use truetoken_turn::{Endpoint, Server};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let server = Server::detect(Endpoint::new("http://127.0.0.1:30000", None)?, None).await?;
//! let probe = Probe::new(Target::pair(vec![server], &[])?, Options::default());
//! println!("{}", probe.run(&|_, _| {}).await?.to_json());
//! # Ok(())
//! # }
//! ```

mod api;
mod checks;
mod cost;
mod diagnosis;
mod judge;
mod profile;
mod report;
mod run;
mod session;
mod speed;
mod stats;
mod target;
mod text;
mod trial;

pub use checks::{Requests, check_names};
pub use cost::{Cost, Costly};
pub use report::Report;
pub use run::{Options, Probe};
pub use target::Target;

/// Why there is no report. The message names the next step, and is safe to show in a terminal.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(message: impl AsRef<str>) -> Self {
        Self(text::inert(message.as_ref()))
    }
}

impl From<truetoken_turn::Error> for Error {
    fn from(error: truetoken_turn::Error) -> Self {
        Self::new(text::excerpt(&error.message, 500))
    }
}
