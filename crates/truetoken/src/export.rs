//! `truetoken export`: runs as one file for a trainer.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use clap::ValueEnum;
use truetoken_dataset::{
    Origin, Run,
    export::{Options, Report, export},
};

use crate::{
    generate::within,
    terminal::{count, counted, print_json, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken export run --out train.parquet
  truetoken export run-a run-b --out train.jsonl --validation 0.02 --max-length 8192")]
pub(crate) struct Args {
    /// The run folders
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,

    /// The file to write, ending in .jsonl or .parquet
    #[arg(long, value_name = "FILE", value_parser = export_file)]
    out: PathBuf,

    /// Move this share of the conversations, such as 0.02, to NAME.validation.EXT beside the file
    #[arg(long, value_name = "SHARE", value_parser = within(0.0..1.0, "a share below 1, such as 0.02"))]
    validation: Option<f64>,

    /// Decides which conversations are for validation
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Add the readable `messages` and `tools`, as JSON text
    #[arg(long)]
    with_messages: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    filters: Filters,

    /// Leave out the rows with more tokens
    #[arg(long, value_name = "N", help_heading = "Filters")]
    max_length: Option<usize>,
}

/// The flags that choose rows, which `drafter` shares.
#[derive(clap::Args)]
pub(crate) struct Filters {
    /// Keep each turn as its own row, even where the next turn's row begins with its ids
    #[arg(long, help_heading = "Filters")]
    no_merge: bool,

    /// Keep the rows that have defects
    #[arg(long, help_heading = "Filters")]
    keep_defective: bool,

    /// Leave out the rows that the token limit cut
    #[arg(long, help_heading = "Filters")]
    drop_cut: bool,

    /// Leave out the rows with fewer tokens
    #[arg(long, value_name = "N", help_heading = "Filters")]
    min_length: Option<usize>,

    /// Keep only the rows of this origin
    #[arg(long, help_heading = "Filters")]
    origin: Option<OriginChoice>,

    /// Keep the rebuilt rows whose prompt and output are at most this far from the provider's counts, and no others
    #[arg(long, value_name = "TOKENS", help_heading = "Filters")]
    max_count_difference: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum OriginChoice {
    /// The server's own ids
    Sampled,
    /// Ids encoded from text
    Rebuilt,
}

impl Filters {
    pub(crate) fn options(&self) -> Options {
        let mut options = Options::default();
        options.keep_defective = self.keep_defective;
        options.drop_cut = self.drop_cut;
        options.min_length = self.min_length.unwrap_or(0);
        options.origin = self.origin.map(|origin| match origin {
            OriginChoice::Sampled => Origin::Sampled,
            OriginChoice::Rebuilt => Origin::Rebuilt,
        });
        options.max_count_difference = self.max_count_difference;
        options.keep_turns_apart = self.no_merge;
        options
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let runs: Vec<Run> = args.runs.iter().map(|path| Run::open(path)).collect::<Result<_, _>>()?;
    let mut options = args.filters.options();
    options.max_length = args.max_length;
    options.with_messages = args.with_messages;
    options.validation = args.validation.unwrap_or(0.0);
    options.seed = args.seed;

    let report = export(&runs, &args.out, &options)?;
    for warning in &report.warnings {
        tracing::warn!("{}", printable(warning));
    }
    if args.json { print_json(&report) } else { Ok(print_report(&mut io::stdout(), &report)?) }
}

fn export_file(text: &str) -> Result<PathBuf, &'static str> {
    let is_known = [".jsonl", ".parquet"].iter().any(|extension| text.to_lowercase().ends_with(extension));
    is_known.then(|| text.into()).ok_or("the name must end in .jsonl or .parquet")
}

fn print_report(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "Read {}", counted(report.read, "row"))?;
    for (reason, rows) in &report.dropped {
        writeln!(out, "Left out, as {reason}: {}", count(*rows))?;
    }
    if report.merged > 0 {
        writeln!(out, "Merged into a later turn: {}", count(report.merged))?;
    }
    for file in &report.files {
        let rows = counted(file.rows, "row");
        let tokens = counted(file.tokens, "token");
        writeln!(
            out,
            "{}: {rows}, {tokens}, {} generated",
            file.path.display(),
            count(file.generated_tokens)
        )?;
    }
    Ok(())
}
