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
mod progress;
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
    let command = match Cli::try_parse_from(words) {
        Ok(cli) => cli.command,
        Err(usage) => return explain(&usage, is_serve),
    };
    let mut format = LogFormat::Text;
    if let Command::Serve(args) = &command {
        format = args.log_format;
        logging::queue_lines();
    }
    format.start();

    let _flush = FlushLogOnDrop;
    let error = match execute(command) {
        Ok(status) => return status,
        Err(error) => error,
    };
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        // Whoever reads our output, such as `head`, has all that it wants.
        SUCCESS
    } else if let Some(usage) = error.downcast_ref() {
        // Some wrong usage only shows after parsing.
        logging::flush();
        explain(usage, is_serve)
    } else {
        format.report(&error);
        FAILURE
    }
}

/// So that even a panic's message is written.
struct FlushLogOnDrop;

impl Drop for FlushLogOnDrop {
    fn drop(&mut self) {
        logging::flush();
    }
}

/// Prints help, the version or what is wrong with the command line, and gives the exit status.
fn explain(usage: &clap::Error, is_serve: bool) -> u8 {
    _ = usage.print();
    if !usage.use_stderr() {
        return SUCCESS;
    }
    if is_serve {
        environment::name_those_behind(usage);
    }
    WRONG_USAGE
}

/// The runtime is dropped here, and with it every task: open turns end, and a capture writes what it holds.
fn execute(command: Command) -> Result<u8> {
    Runtime::new()?.block_on(dispatch(command))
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
