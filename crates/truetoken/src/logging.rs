//! The log, which goes to stderr.

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    /// Logs at the levels that `RUST_LOG` gives, or else from `info` up.
    pub(crate) fn start(self) {
        let chosen = env::var("RUST_LOG").ok().filter(|levels| !levels.is_empty());
        let levels = chosen.and_then(|levels| levels.parse().ok());
        let levels = levels.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
        let colour =
            io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        let lines = match self {
            Self::Text => lines.with_ansi(colour).boxed(),
            Self::Json => lines.json().flatten_event(true).boxed(),
        };
        _ = tracing_subscriber::registry().with(lines).with(levels).try_init();
    }

    /// Says why the command failed.
    pub(crate) fn report(self, error: &anyhow::Error) {
        match self {
            Self::Json if tracing::enabled!(Level::ERROR) => tracing::error!("{error:#}"),
            _ => _ = writeln!(io::stderr(), "error: {error:#}"),
        }
    }
}
