//! The `truetoken` program.

use std::{env, process::ExitCode};

fn main() -> ExitCode {
    truetoken::run(env::args_os()).into()
}
