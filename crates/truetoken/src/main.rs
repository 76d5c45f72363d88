//! The `truetoken` command: flags, progress, messages and wiring. Each command has a module.

mod capture;
mod codec;
mod connect;
mod drafter;
mod embedded;
mod export;
mod generate;
mod hub;
mod inspect;
mod json_lines;
mod probe;
mod serve;
mod terminal;

use std::{
    env,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Whole, well-formed turns from open reasoning models.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Give agents whole, well-formed turns from any model server
    Serve(serve::Args),
    /// Test a deployment, and name the cause and the fix of each fault
    Probe(Box<probe::Args>),
    /// Turn prompts into token-exact training rows
    Generate(Box<generate::Args>),
    /// Summarise and verify a run, or show one of its rows
    Inspect(inspect::Args),
    /// Write runs as one file for a trainer
    Export(export::Args),
    /// Train, evaluate and export an EAGLE-3 drafter
    Drafter(Box<drafter::Args>),
    /// Render, encode, decode, parse or rebuild, as a JSON Lines filter
    Codec(codec::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command } = Cli::parse();
    start_logging();
    let result = match command {
        Command::Serve(args) => serve::run(args).await,
        Command::Probe(args) => match probe::run(*args).await {
            Ok(verdict) => return verdict,
            Err(error) => Err(error),
        },
        Command::Generate(args) => generate::run(*args).await,
        Command::Inspect(args) => inspect::run(args).await,
        Command::Export(args) => export::run(args),
        Command::Drafter(args) => drafter::run(*args).await,
        Command::Codec(args) => codec::run(args).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads our output, such as `head`, has all that it wants.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            // Wrong usage that only shows after parsing.
            if let Some(usage) = error.downcast_ref::<clap::Error>() {
                usage.exit();
            }
            _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Logs to stderr, at the levels that `RUST_LOG` gives or else from `info` up.
fn start_logging() {
    let chosen = env::var("RUST_LOG").ok().filter(|levels| !levels.is_empty());
    let levels = chosen.and_then(|levels| levels.parse().ok());
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let lines = fmt::layer().with_writer(io::stderr).with_ansi(colour).with_target(false);
    let levels = levels.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(levels).init();
}
