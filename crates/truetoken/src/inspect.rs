//! `truetoken inspect`: what a run holds, and whether its ids are right.

mod row;

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow, ensure};
use truetoken_codec::Codec;
use truetoken_dataset::{
    Run,
    inspect::{self, Summary, Totals},
};

use crate::{
    hub::{self, Need},
    terminal::{self, count, counted, dollars, print_json, printable, share},
};

const BAR_WIDTH: usize = 40;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken inspect run
  truetoken inspect run --json
  truetoken inspect run --row 3f2a
  truetoken inspect run --failure REQUEST_ID")]
pub(crate) struct Args {
    /// The run folder
    run: PathBuf,

    /// Show the row with this id or request id, or the first whose id begins so, token by token
    #[arg(long, value_name = "ID")]
    row: Option<String>,

    /// Print the captured failure with this request id as JSON, with its messages and tools
    #[arg(long, value_name = "ID", conflicts_with = "row")]
    failure: Option<String>,

    /// The Hugging Face id or folder of the model's tokenizer, if it has moved since the run
    #[arg(long)]
    model: Option<String>,

    #[command(flatten)]
    revision: hub::RevisionFlag,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let run = Run::open(&args.run)?;
    if let Some(id) = &args.failure {
        return print_json(&inspect::find_failure(&run, id)?);
    }
    let codec = open_codec(&run, &args).await;
    if let Some(id) = &args.row {
        let row = inspect::find(&run, id)?;
        let codec = codec?;
        if args.json {
            return print_json(&row::with_tokens(&row, codec.tokenizer()?));
        }
        return Ok(row::print(&mut io::stdout().lock(), &row, codec.tokenizer()?)?);
    }

    let codec = match codec {
        Err(error) if args.model.is_none() => {
            tracing::warn!("the rows' ids cannot be verified: {}", printable(&format!("{error:#}")));
            None
        }
        codec => Some(codec?),
    };
    let summary = tokio::task::block_in_place(|| inspect::summarize(&run, codec.as_ref()))?;
    if args.json {
        print_json(&summary)?;
    } else {
        print_summary(&mut io::stdout().lock(), &run, &summary)?;
    }
    ensure!(summary.invalid_rows == 0, "{} failed the check", counted(summary.invalid_rows, "row"));
    Ok(())
}

async fn open_codec(run: &Run, args: &Args) -> Result<Codec> {
    let manifest = run.manifest();
    let model = args.revision.pin(args.model.as_ref().unwrap_or(&manifest.model_files));
    let folder = hub::model_folder(&model, Need::Codec).await;
    let folder = folder.map_err(|error| anyhow!("{error:#}; give the model's files as --model"))?;
    let family = manifest.family.parse().context("the run is from a later release")?;
    let codec = Codec::open(&folder, Some(family))?;
    manifest.check_tokenizer(&codec)?;
    Ok(codec)
}

fn print_summary(out: &mut impl Write, run: &Run, summary: &Summary) -> io::Result<()> {
    let total = &summary.total;
    let rows = counted(total.rows, "row");
    let conversations = counted(total.conversations, "conversation");
    writeln!(out, "{rows} in {conversations} with {}", printable(&run.manifest().model))?;
    writeln!(out, "{} sampled, {} rebuilt\n", count(total.rows - total.rebuilt), count(total.rebuilt))?;

    print_sources(out, summary)?;
    print_histogram(out, total)?;
    if !total.defects.is_empty() {
        writeln!(out)?;
        let lines = total.defects.iter().map(|(kind, rows)| [kind.clone(), count(*rows)]);
        terminal::table(out, ["defect", "rows"], lines)?;
    }
    if !summary.failures.is_empty() {
        writeln!(out)?;
        let lines = summary.failures.iter().map(|(kind, turns)| [kind.clone(), count(*turns)]);
        terminal::table(out, ["failure", "times"], lines)?;
    }
    terminal::provider_table(out, &summary.providers)?;

    writeln!(out)?;
    for problem in &summary.problems {
        writeln!(out, "{}", printable(problem))?;
    }
    if summary.invalid_rows > 0 {
        Ok(())
    } else if summary.verified {
        writeln!(out, "Every row agrees with the model's tokenizer and template.")
    } else {
        writeln!(out, "Every row is well-formed, but was not verified against the tokenizer.")
    }
}

fn print_sources(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let mut sources: Vec<_> = summary.sources.iter().map(|(name, totals)| (name.as_str(), totals)).collect();
    if sources.len() > 1 {
        sources.push(("total", &summary.total));
    }
    let head = [
        "source",
        "rows",
        "tokens",
        "generated",
        "reasoning",
        "calls",
        "cut",
        "defective",
        "cost",
        "lengths",
    ];
    let lines = sources.into_iter().map(|(name, totals)| {
        [
            name.into(),
            count(totals.rows),
            count(totals.tokens),
            count(totals.generated_tokens),
            share(totals.reasoning_tokens, totals.generated_tokens),
            count(totals.calls),
            count(totals.truncated),
            count(totals.defective),
            totals.cost.map_or("-".into(), dollars),
            sparkline(totals, &summary.total),
        ]
    });
    terminal::table(out, head, lines)
}

fn print_histogram(out: &mut impl Write, total: &Totals) -> io::Result<()> {
    writeln!(out, "\nRows by length in tokens")?;
    let tallest = total.lengths.values().copied().max().unwrap_or(1);
    for length in bar_lengths(total) {
        let rows = rows_in_bar(length, total);
        let bar = "█".repeat((rows * BAR_WIDTH).div_ceil(tallest));
        let line = format!("  ≤ {:>7}  {:>9}  {bar}", count(length), count(rows));
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

/// Each power of two that the run's lengths span, those without a row included.
fn bar_lengths(run: &Totals) -> impl Iterator<Item = usize> {
    let shortest = run.lengths.keys().next().copied();
    let longest = run.lengths.keys().next_back().copied().unwrap_or(0);
    std::iter::successors(shortest, |length| length.checked_mul(2))
        .take_while(move |&length| length <= longest)
}

/// The rows in the bar that ends at `length`.
fn rows_in_bar(length: usize, totals: &Totals) -> usize {
    totals.lengths.get(&length).copied().unwrap_or(0)
}

/// One source's histogram, with a character for each bar of the whole run's.
fn sparkline(source: &Totals, run: &Totals) -> String {
    const HEIGHTS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest = source.lengths.values().copied().max().unwrap_or(1);
    let mut line = String::new();
    for length in bar_lengths(run) {
        let height = (rows_in_bar(length, source) * (HEIGHTS.len() - 1)).div_ceil(tallest);
        line.push(HEIGHTS[height]);
    }
    line
}
