//! `truetoken drafter convert`

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use serde_json::json;
use truetoken_drafter::Launch;
use truetoken_engine::DrafterConfig;

use super::launch;
use crate::terminal::{print_json, printable};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken drafter convert checkpoints/checkpoint_best --out drafter")]
pub(super) struct Args {
    /// The drafter's folder
    #[arg(value_name = "DIR")]
    drafter: PathBuf,

    /// The folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    truetoken_drafter::convert(&args.drafter, &args.out)?;
    let model = DrafterConfig::read(&args.out)?.target;
    let launch = Launch::new(model.as_deref().unwrap_or("MODEL"), &args.out)?;
    let name = args.out.to_string_lossy();
    if args.json {
        return print_json(&json!({"out": name, "launch": launch}));
    }
    writeln!(io::stdout(), "Wrote {}", printable(&name))?;
    launch::print(&mut io::stdout(), &launch)
}
