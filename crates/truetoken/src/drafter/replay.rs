//! `truetoken drafter replay`: what speculation would do for a run's traffic.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use truetoken_codec::Codec;
use truetoken_dataset::Run;
use truetoken_drafter::{
    Target,
    eval::Segment,
    replay::{Chain, Estimate, Method, Replay, Report, Settings, StoredDrafter},
};

use super::page::Page;
use crate::{
    generate::within,
    hub::{self, Need},
    terminal::{counted, print_json, printable, share, table},
};

const SEGMENTS: [Segment; 3] = [Segment::Reasoning, Segment::Content, Segment::ToolCalls];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken drafter replay run --html replay.html
  truetoken drafter replay run --drafter drafter --draft-cost 0.25")]
pub(super) struct Args {
    /// A folder that `serve --capture` or `generate` wrote
    run: PathBuf,

    /// The model's files, if they are no longer where the run names them: a Hugging Face id or a folder
    #[arg(long)]
    model: Option<String>,

    #[command(flatten)]
    revision: hub::RevisionFlag,

    /// Also replay this EAGLE-3 drafter, on the states that `drafter extract` stored. Use rows that it has not learnt
    #[arg(long, value_name = "DIR")]
    drafter: Option<PathBuf>,

    /// Replay only the run's first rows
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,

    /// The shortest match for vLLM's ngram method
    #[arg(long, value_name = "N", default_value_t = Settings::default().lookup_min, value_parser = match_length())]
    lookup_min: usize,

    /// The longest match for vLLM's ngram method
    #[arg(long, value_name = "N", default_value_t = Settings::default().lookup_max, value_parser = match_length())]
    lookup_max: usize,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// Also write it as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// What checking one draft adds to a server's pass, as a share of a plain pass
    #[arg(long, value_name = "SHARE", default_value_t = Settings::default().draft_cost, help_heading = "Estimates")]
    #[arg(value_parser = within(0.0..=1.0, "a number from 0 to 1"))]
    draft_cost: f64,

    /// What the drafter takes to guess one, likewise
    #[arg(long, value_name = "SHARE", default_value_t = Settings::default().drafter_cost, help_heading = "Estimates")]
    #[arg(value_parser = within(0.0..=1.0, "a number from 0 to 1"))]
    drafter_cost: f64,
}

fn match_length() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=64)
}

pub(super) async fn run(args: Args) -> Result<()> {
    if args.lookup_min > args.lookup_max {
        bail!(clap::Error::raw(
            clap::error::ErrorKind::ArgumentConflict,
            "--lookup-min is above --lookup-max\n"
        ));
    }
    let run = Run::open(&args.run).map_err(truetoken_drafter::Error::from)?;
    let page = args.html.as_deref().map(Page::open).transpose()?;
    let codec = match args.open_codec(&run).await {
        Ok(codec) => Some(codec),
        Err(error) if args.model.is_none() && args.drafter.is_none() => {
            let cause = printable(&format!("{error:#}"));
            tracing::warn!(
                "reasoning, content and calls are not told apart: {cause}; give the model's files as --model"
            );
            None
        }
        Err(error) => return Err(error),
    };
    let mut drafter = None;
    if let (Some(folder), Some(codec)) = (&args.drafter, &codec) {
        let weights = hub::model_folder(&args.model_files(&run), Need::Teacher).await?;
        let target = Target::open(&run.manifest().model, &weights)?;
        drafter = Some(StoredDrafter::open(folder, &args.run, target, codec)?);
    }

    let style = ProgressStyle::with_template("{human_pos} rows replayed")?;
    let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let replay = Replay::new(args.settings(), codec.as_ref(), drafter.as_ref());
    let report = tokio::task::block_in_place(|| replay.run(&run, move || progress.inc(1)))?;

    for warning in &report.warnings {
        tracing::warn!("{warning}");
    }
    if args.json {
        print_json(&report)?;
    } else {
        print_counts(&mut io::stdout(), &report)?;
        print_estimates(&mut io::stdout(), &report)?;
    }
    page.map_or(Ok(()), |page| page.write(&report.to_html()))
}

impl Args {
    fn model_files(&self, run: &Run) -> String {
        self.revision.pin(self.model.as_ref().unwrap_or(&run.manifest().model_files))
    }

    async fn open_codec(&self, run: &Run) -> Result<Codec> {
        let folder = hub::model_folder(&self.model_files(run), Need::Codec).await?;
        let family = run.manifest().family.parse().context("the run is from a later release")?;
        let codec = Codec::open(&folder, Some(family))?;
        run.manifest().check_tokenizer(&codec)?;
        Ok(codec)
    }

    fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.limit = self.limit;
        settings.lookup_min = self.lookup_min;
        settings.lookup_max = self.lookup_max;
        settings.draft_cost = self.draft_cost;
        settings.drafter_cost = self.drafter_cost;
        settings
    }
}

fn print_counts(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let traffic = &report.traffic;
    let tokens = counted(traffic.tokens, "token");
    write!(out, "{tokens} that {} wrote in {}", printable(&report.model), counted(traffic.rows, "row"))?;
    for (segment, &tokens) in &traffic.segments {
        write!(out, ", {} {}", share(tokens, traffic.tokens), segment.name())?;
    }
    writeln!(
        out,
        "\n\nReplayed: tokens a pass. Drafts pay while each costs less than the break-even share of a pass.\n"
    )?;
    let [reasoning, content, calls] = SEGMENTS.map(Segment::name);
    let head = ["method", "drafts", "all", reasoning, content, calls, "break-even"];
    table(out, head, report.best_chains().map(|(chain, estimate)| count_row(estimate.method, chain)))
}

fn count_row(method: Method, chain: &Chain) -> [String; 7] {
    let lengths = SEGMENTS.map(|segment| chain.segments.get(&segment));
    let [reasoning, content, calls] =
        lengths.map(|length| length.map_or("-".into(), |length| format!("{length:.2}")));
    let all = format!("{:.2}", chain.tokens_per_pass);
    let break_even = format!("{:.0}%", 100.0 * chain.break_even_cost);
    [method.name().into(), chain.draft_tokens.to_string(), all, reasoning, content, calls, break_even]
}

fn print_estimates(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let estimates = &report.estimates;
    write!(
        out,
        "\nEstimated, not timed: if a draft adds {} of a server's pass (--draft-cost)",
        estimates.draft_cost
    )?;
    if report.drafter.is_some() {
        write!(out, ", and the drafter {} more", estimates.drafter_cost)?;
    }
    writeln!(out, ".\n")?;
    for Estimate { method, best_draft_tokens, speed_up, launch, .. } in &estimates.methods {
        let name = method.name();
        if *speed_up <= 1.0 {
            writeln!(out, "{name} would not pay")?;
            continue;
        }
        writeln!(
            out,
            "{name}: about {speed_up:.1} times as fast, with up to {}",
            counted(*best_draft_tokens, "draft")
        )?;
        for flags in launch {
            writeln!(out, "  {}", printable(&flags.flags))?;
        }
    }
    Ok(())
}
