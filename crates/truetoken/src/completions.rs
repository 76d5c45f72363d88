//! `truetoken completions`: a script for the user's shell.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken completions bash > ~/.local/share/bash-completion/completions/truetoken
  truetoken completions zsh > ~/.zfunc/_truetoken
  truetoken completions fish > ~/.config/fish/completions/truetoken.fish")]
pub(crate) struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub(crate) fn run(Args { shell }: Args) -> io::Result<()> {
    // `clap_complete::generate` panics if it cannot write, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "truetoken", &mut script);
    io::stdout().write_all(&script)
}
