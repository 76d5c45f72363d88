//! `truetoken drafter` in a build without the `trainer` feature: it says how to get the real one.

use std::ffi::OsString;

use anyhow::{Result, bail};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Any verb and flags, `--help` included, get the same answer.
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

pub(crate) async fn run(_: Args) -> Result<()> {
    bail!(
        "this truetoken was built without the trainer; install it again without --no-default-features, or with \
         --features trainer. `serve --drafter` works without it"
    )
}
