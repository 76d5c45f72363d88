//! `truetoken drafter`: from a run's rows to an EAGLE-3 drafter. Each verb has a module.

mod convert;
mod eval;
mod extract;
mod launch;
mod page;
mod replay;
mod train;

use anyhow::{Result, anyhow};
use clap::Subcommand;
use indicatif::HumanCount;

use crate::{progress::Progress, terminal::printable};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken drafter replay run
  truetoken drafter train run --model HuggingFaceTB/SmolLM2-135M-Instruct --out drafter
  truetoken drafter eval drafter questions.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct")]
pub(crate) struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Find what n-gram, suffix or EAGLE-3 drafts would do for a run's traffic, without a GPU
    Replay(replay::Args),
    /// Store the hidden states of some runs' rows
    Extract(extract::Args),
    /// Train a drafter on one run or several, or resume its training
    Train(train::Args),
    /// Measure the acceptance and speed-up of a drafter, or of whatever a server drafts with
    Eval(eval::Args),
    /// Rewrite a drafter from speculators so that SGLang loads it too
    Convert(convert::Args),
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let result = match args.verb {
        Verb::Replay(args) => replay::run(args).await,
        Verb::Extract(args) => extract::run(args).await,
        Verb::Train(args) => train::run(args).await,
        Verb::Eval(args) => eval::run(args).await,
        Verb::Convert(args) => convert::run(&args),
    };
    // These may quote a file or a server.
    result.map_err(|error| match error.downcast_ref::<truetoken_drafter::Error>() {
        Some(_) => anyhow!(printable(&format!("{error:#}"))),
        None => error,
    })
}

/// `1,024/2,048 steps, 3 minutes left`
fn status(progress: &Progress, unit: &str) -> String {
    let done = HumanCount(progress.done());
    let total = HumanCount(progress.total());
    format!("{done}/{total} {unit}, {} left", progress.time_left())
}
