//! The log, which goes to stderr.

mod queue;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    env,
    io::{self, IsTerminal, Write},
    panic::{self, PanicHookInfo},
    sync::OnceLock,
    time::Duration,
};

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    prelude::*,
};

use self::queue::LineQueue;

/// How many lines may wait for the log's reader.
const QUEUED_LINES: usize = 16_384;
/// How long an ending program waits for that reader.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Set once [`queue_lines`] has been called.
static QUEUE: OnceLock<LineQueue> = OnceLock::new();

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
        let writer = match QUEUE.get() {
            Some(queue) => BoxMakeWriter::new(move || queue),
            None => BoxMakeWriter::new(io::stderr),
        };
        let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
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
            _ => write_line(&format!("error: {error:#}\n")),
        }
    }
}

/// Makes the log drop lines rather than wait for its reader. Call it before [`LogFormat::start`], and [`flush`]
/// before the program ends.
pub(crate) fn queue_lines() {
    QUEUE.get_or_init(|| LineQueue::start(io::stderr(), QUEUED_LINES));
    // The default hook writes to stderr itself, and would hold up a thread that serves other turns.
    panic::set_hook(Box::new(log_panic));
}

/// How many lines were lost, because the log was not read or could not be written.
pub(crate) fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, LineQueue::dropped_lines)
}

/// Waits a while for the queued lines to be written.
pub(crate) fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.wait_until_written(FLUSH_TIMEOUT);
    }
}

fn write_line(line: &str) {
    _ = match QUEUE.get() {
        Some(mut queue) => queue.write_all(line.as_bytes()),
        None => io::stderr().write_all(line.as_bytes()),
    };
}

fn log_panic(panic: &PanicHookInfo) {
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        tracing::error!("{panic}\n{backtrace}");
    } else {
        tracing::error!("{panic}");
    }
}
