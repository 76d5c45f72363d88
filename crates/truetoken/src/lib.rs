//! The `truetoken` command: flags, progress, messages and wiring. Each command has a module.
//!
//! It is a library only so that the program and the Python package can share it.

mod capture;
mod cli;
mod codec;
mod completions;
mod connect;
#[cfg_attr(not(feature = "trainer"), path = "drafter/absent.rs")]
mod drafter;
mod embedded;
mod environment;
mod export;
mod generate;
mod hub;
mod inspect;
mod json_lines;
mod logging;
mod probe;
mod serve;
mod terminal;

use std::{ffi::OsString, io, path::PathBuf};

use anyhow::Result;
use clap::Parser;
use tokio::runtime::Runtime;

use self::{
    cli::{Cli, Command},
    logging::LogFormat,
};

/// Once glibc's allocator has freed one huge request or reply, it keeps tens of megabytes for each thread.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Runs a command line, which begins with the program's name, and gives its exit status.
///
/// It takes over the process's logging and signals, so the caller should do nothing afterwards but exit.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let words: Vec<_> = words.into_iter().collect();
    let is_serve = words.get(1).is_some_and(|word| word == "serve");
    let explain = |usage: &clap::Error| {
        _ = usage.print();
        if is_serve && usage.use_stderr() {
            environment::name_those_behind(usage);
        }
        if usage.use_stderr() { WRONG_USAGE } else { SUCCESS }
    };
    let command = match Cli::try_parse_from(words) {
        Ok(Cli { command }) => command,
        Err(usage) => return explain(&usage),
    };
    let format = if let Command::Serve(args) = &command { args.log_format } else { LogFormat::Text };
    format.start();
    // The runtime is dropped here, and with it every task: open turns end, and a capture writes what it holds.
    let outcome = Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(dispatch(command)));
    outcome.unwrap_or_else(|error| {
        // Whoever reads our output, such as `head`, has all that it wants.
        if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
            return SUCCESS;
        }
        // Some wrong usage only shows after parsing.
        error.downcast_ref().map(explain).unwrap_or_else(|| {
            format.report(&error);
            FAILURE
        })
    })
}

/// The folder with the tokenizer and template of `model`: a folder already, or a Hugging Face id to fetch.
pub async fn codec_folder(model: &str) -> Result<PathBuf> {
    hub::model_folder(model, hub::Need::Codec).await
}

async fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Serve(args) => return serve::run(*args).await,
        Command::Probe(args) => return probe::run(*args).await,
        Command::Generate(args) => generate::run(*args).await?,
        Command::Inspect(args) => inspect::run(args).await?,
        Command::Export(args) => export::run(args)?,
        Command::Drafter(args) => drafter::run(*args).await?,
        Command::Codec(args) => codec::run(args).await?,
        Command::Completions(args) => completions::run(args)?,
    }
    Ok(SUCCESS)
}
