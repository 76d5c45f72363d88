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
    inspect::{self, Summary, Tally},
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
  truetoken inspect run --row 3f2a")]
pub(crate) struct Args {
    /// The run folder
    run: PathBuf,

    /// Show the row with this id, or the first whose id begins so, token by token
    #[arg(long, value_name = "ID")]
    row: Option<String>,

    /// The Hugging Face id or folder of the model's tokenizer, if it has moved since the run
    #[arg(long)]
    model: Option<String>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let run = Run::open(&args.run)?;
    let codec = open_codec(&run, args.model.as_deref()).await;
    if let Some(id) = &args.row {
        let (row, codec) = (inspect::find(&run, id)?, codec?);
        return match args.json {
            true => print_json(&row::with_tokens(&row, codec.tokenizer()?)),
            false => Ok(row::print(&mut io::stdout().lock(), &row, codec.tokenizer()?)?),
        };
    }

    let codec = match codec {
        Err(error) if args.model.is_none() => {
            tracing::warn!("the rows' ids cannot be verified: {}", printable(&format!("{error:#}")));
            None
        }
        codec => Some(codec?),
    };
    let summary = tokio::task::block_in_place(|| inspect::summarize(&run, codec.as_ref()))?;
    match args.json {
        true => print_json(&summary)?,
        false => print_summary(&mut io::stdout().lock(), &run, &summary)?,
    }
    ensure!(summary.invalid_rows == 0, "{} failed the check", counted(summary.invalid_rows, "row"));
    Ok(())
}

async fn open_codec(run: &Run, model: Option<&str>) -> Result<Codec> {
    let manifest = run.manifest();
    let folder = hub::model_folder(model.unwrap_or(&manifest.model_files), Need::Codec).await;
    let folder = folder.map_err(|error| anyhow!("{error:#}; give the model's files as --model"))?;
    let family = manifest.family.parse().context("the run is from a later release")?;
    let codec = Codec::open(&folder, Some(family))?;
    manifest.check_tokenizer(&codec)?;
    Ok(codec)
}

fn print_summary(out: &mut impl Write, run: &Run, summary: &Summary) -> io::Result<()> {
    let total = &summary.total;
    let (rows, conversations) = (counted(total.rows, "row"), counted(total.conversations, "conversation"));
    writeln!(out, "{rows} in {conversations} with {}", printable(&run.manifest().model))?;
    writeln!(out, "{} sampled, {} rebuilt\n", count(total.rows - total.rebuilt), count(total.rebuilt))?;

    let line = |(name, tally): (&str, &Tally)| {
        [
            name.into(),
            count(tally.rows),
            count(tally.tokens),
            count(tally.generated_tokens),
            share(tally.reasoning_tokens, tally.generated_tokens),
            count(tally.calls),
            count(tally.truncated),
            count(tally.defective),
            tally.cost.map_or("-".into(), dollars),
            sparkline(tally, total),
        ]
    };
    let sources = summary.sources.iter().map(|(name, tally)| (name.as_str(), tally));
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
    terminal::table(
        out,
        head,
        sources.chain((summary.sources.len() > 1).then_some(("total", total))).map(line),
    )?;

    writeln!(out, "\nRows by length in tokens")?;
    let tallest = total.lengths.values().copied().max().unwrap_or(1);
    for (length, rows) in bars(total, total) {
        let bar = "█".repeat((rows * BAR_WIDTH).div_ceil(tallest));
        writeln!(out, "{}", format!("  ≤ {:>7}  {:>9}  {bar}", count(length), count(rows)).trim_end())?;
    }
    if !total.defects.is_empty() {
        writeln!(out)?;
        terminal::table(
            out,
            ["defect", "rows"],
            total.defects.iter().map(|(kind, rows)| [kind.clone(), count(*rows)]),
        )?;
    }
    terminal::provider_table(out, &summary.providers)?;

    writeln!(out)?;
    summary.problems.iter().try_for_each(|problem| writeln!(out, "{}", printable(problem)))?;
    match (summary.invalid_rows, summary.verified) {
        (0, true) => writeln!(out, "Every row agrees with the model's tokenizer and template."),
        (0, false) => writeln!(out, "Every row is well-formed, but was not verified against the tokenizer."),
        _ => Ok(()),
    }
}

/// `tally`'s rows for each power of two that the whole run spans, empty ones included.
fn bars<'a>(tally: &'a Tally, total: &'a Tally) -> impl Iterator<Item = (usize, usize)> + 'a {
    let longest = total.lengths.keys().next_back().copied().unwrap_or(0);
    let lengths = std::iter::successors(total.lengths.keys().next().copied(), |length| length.checked_mul(2));
    lengths
        .take_while(move |&length| length <= longest)
        .map(|length| (length, tally.lengths.get(&length).copied().unwrap_or(0)))
}

/// One source's histogram, with a character for each bar of the whole run's.
fn sparkline(tally: &Tally, total: &Tally) -> String {
    const HEIGHTS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest = tally.lengths.values().copied().max().unwrap_or(1);
    bars(tally, total).map(|(_, rows)| HEIGHTS[(rows * (HEIGHTS.len() - 1)).div_ceil(tallest)]).collect()
}
