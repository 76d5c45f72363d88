//! `truetoken probe`: tests deployments, and names the cause and the fix of each fault.

mod targets;

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{builder::PossibleValuesParser, error::ErrorKind as Usage, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use truetoken_probe::{Costly, Options, Probe, Report, Target, check_names};

use self::targets::TargetArgs;
use crate::{FAILURE, SUCCESS, terminal::has_colour};

const MAX_INPUT_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
#[command(after_help = "\
Exits with 1 if it finds a fault.

Environment:
  TRUETOKEN_UPSTREAM_KEY    The key for every URL on the first URL's host
  TRUETOKEN_UPSTREAM_KEY_N  The key for URL number N, counted from 1

Examples:
  truetoken probe http://127.0.0.1:30000
  truetoken probe http://127.0.0.1:30000 http://127.0.0.1:8080 --html report.html
  truetoken probe http://127.0.0.1:30000 --wait --baseline before.json")]
pub(crate) struct Args {
    /// How often each check runs, both streamed and not. An unclear one gets up to four times as many
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=1000))]
    trials: u16,

    /// The most requests in flight
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=512))]
    concurrency: u16,

    /// A system message for every check, such as your agent's
    #[arg(long, value_name = "TEXT", conflicts_with = "requests")]
    system: Option<String>,

    /// Run only these checks, and any that they are compared with
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "requests")]
    #[arg(value_parser = PossibleValuesParser::new(check_names()))]
    check: Vec<String>,

    /// Send your own chat requests, one JSON body a line, in place of the checks
    #[arg(long, value_name = "FILE")]
    requests: Option<PathBuf>,

    /// The URL or served model whose answers to --requests are the truth for the tool-call F1
    #[arg(long, value_name = "TARGET", requires = "requests")]
    reference: Option<String>,

    /// The limit on a turn's tokens [default: ten times the model's first turns, from 256 to 4096]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// Run the checks with long prompts even on a server that may charge for them
    #[arg(long, conflicts_with = "requests")]
    costly: bool,

    /// Leave out the checks with long prompts
    #[arg(long, conflicts_with = "costly")]
    no_costly: bool,

    /// The length of the prompt in the long-prompt check [default: 32000, or what fits the context]
    #[arg(long, value_name = "TOKENS", conflicts_with = "requests")]
    #[arg(value_parser = value_parser!(u32).range(1000..=2_000_000))]
    long_prompt: Option<u32>,

    /// Say how many requests and tokens would be sent, and send none to the model
    #[arg(long)]
    dry_run: bool,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Also write the report as a page, with the raw exchanges behind each fault
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Compare with a report that --json saved
    #[arg(long, value_name = "OLD.json")]
    baseline: Option<PathBuf>,

    #[command(flatten)]
    targets: TargetArgs,
}

impl Args {
    fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.trials = usize::from(self.trials).try_into()?;
        options.concurrency = usize::from(self.concurrency).try_into()?;
        options.system = self.system.clone();
        options.checks = self.check.clone();
        options.max_tokens = self.max_tokens;
        options.long_prompt_tokens = self.long_prompt.and_then(|tokens| NonZeroUsize::new(tokens as usize));
        if self.costly {
            options.costly = Costly::Everywhere;
        } else if self.no_costly {
            options.costly = Costly::Nowhere;
        }
        if let Some(path) = &self.requests {
            options.requests = Some(read(path, str::parse)?);
        }
        Ok(options)
    }
}

/// Gives the exit status.
pub(crate) async fn run(args: Args) -> Result<u8> {
    // Every mistake in a file's name should show before the first request.
    let baseline = args.baseline.as_deref().map(|path| read(path, Report::from_json)).transpose()?;
    let options = args.options()?;
    if let Some(path) = &args.html {
        check_writable(path)?;
    }

    let targets = args.targets.find().await?;
    let reference = args.reference.as_deref().map(|name| target_index(name, &targets)).transpose()?;
    let probe = Probe::new(targets, options);
    if args.dry_run {
        print(&dry_run(&probe, args.json))?;
        return Ok(SUCCESS);
    }
    tracing::info!("sending {}", planned_requests(&probe));
    for cost in probe.costs() {
        tracing::info!("{}", cost.statement());
    }

    let mut report = run_with_progress_bar(&probe).await?;
    if let Some(reference) = reference {
        report.use_reference(reference);
    }
    if let Some(baseline) = baseline {
        report.compare_with(baseline);
    }

    // The page is written even if printing fails.
    let printed = print(&if args.json { report.to_json() + "\n" } else { report.to_terminal(has_colour()) });
    if let Some(path) = &args.html {
        fs::write(path, report.to_html()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    printed?;
    Ok(if report.passed() { SUCCESS } else { FAILURE })
}

fn planned_requests(probe: &Probe) -> String {
    let (usual, most) = probe.requests();
    format!("about {usual} requests, and up to {most} if results are unclear")
}

fn dry_run(probe: &Probe, as_json: bool) -> String {
    if as_json {
        let (usual, most) = probe.requests();
        return format!("{}\n", json!({"requests": usual, "most_requests": most, "costly": probe.costs()}));
    }
    let mut plan = format!("The probe would send {}.\n", planned_requests(probe));
    for cost in probe.costs() {
        plan += &format!("{}.\n", cost.statement());
    }
    plan
}

async fn run_with_progress_bar(probe: &Probe) -> Result<Report> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} trials, {elapsed}")?;
    let bar = ProgressBar::new(0).with_style(style);
    let report = probe
        .run(&|done, planned| {
            bar.set_length(planned as u64);
            bar.set_position(done as u64);
        })
        .await;
    bar.finish_and_clear();
    Ok(report?)
}

/// A reader that leaves early, such as `head`, must not turn a failed check into a success.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot print the report")
        }
        _ => Ok(()),
    }
}

fn read<T>(path: &Path, parse: fn(&str) -> Result<T, truetoken_probe::Error>) -> Result<T> {
    let parsed = read_text(path).and_then(|text| Ok(parse(&text)?));
    parsed.with_context(|| format!("cannot read {}", path.display()))
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_INPUT_BYTES, "it is over {} GiB; split it", MAX_INPUT_BYTES >> 30);
    String::from_utf8(bytes).ok().context("it is not UTF-8; save it as UTF-8")
}

/// Leaves the file as it was.
fn check_writable(path: &Path) -> Result<()> {
    let existed = path.exists();
    File::options()
        .append(true)
        .create(true)
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    if !existed {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// The index of the one target that has `name` as its URL or its model.
fn target_index(name: &str, targets: &[Target]) -> Result<usize> {
    let url = truetoken_turn::Endpoint::new(name, None).map(|endpoint| endpoint.to_string()).ok();
    let mut matches = Vec::new();
    for (index, target) in targets.iter().enumerate() {
        if target.model == name || Some(target.server.endpoint.to_string()) == url {
            matches.push(index);
        }
    }
    let wrong = "--reference must be the URL or the served model of exactly one of several targets\n";
    match matches[..] {
        [index] if targets.len() > 1 => Ok(index),
        _ => Err(clap::Error::raw(Usage::ValueValidation, wrong).into()),
    }
}
