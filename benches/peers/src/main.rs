//! Runs truetoken beside its peers and prints the ratios. `run`, in the folder above, sets up and starts it.
//!
//! Every timed result is also checked, so that nobody is fast by being wrong.

mod gateways;
mod parsers;
mod prompts;
mod python;
mod tokenizers;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Setup {
    /// What to measure; all of it by default
    parts: Vec<Part>,
    /// The truetoken program
    #[arg(long)]
    truetoken: PathBuf,
    /// A Python environment with smg, tiktoken and jinja2
    #[arg(long)]
    environment: PathBuf,
    /// A folder with Kimi K2.5's vocabulary and template
    #[arg(long)]
    model: PathBuf,
    /// A folder with english.txt, code.txt and chinese.txt
    #[arg(long)]
    corpus: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Parsers,
    Tokenizers,
    Prompts,
    Gateways,
}

fn main() -> Result<()> {
    let setup = Setup::parse();
    for part in if setup.parts.is_empty() { Part::value_variants() } else { &setup.parts } {
        match part {
            Part::Parsers => parsers::compare()?,
            Part::Tokenizers => tokenizers::compare(&setup)?,
            Part::Prompts => prompts::compare(&setup)?,
            Part::Gateways => gateways::compare(&setup)?,
        }
    }
    Ok(())
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (work(), start.elapsed())
}

fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort_unstable();
    times[(times.len() - 1) * percent / 100]
}

/// Begins a Markdown table.
fn print_head(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
