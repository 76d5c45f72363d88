//! `truetoken drafter eval`: acceptance and speed-up, measured in real decoding.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use truetoken_codec::{Codec, Family};
use truetoken_dataset::{Run, prompts::Mix};
use truetoken_drafter::eval::{Evaluation, Figures, Report, Settings};
use truetoken_engine::{DrafterConfig, ModelConfig};
use truetoken_turn::{Connector, Dialect, ModelFiles};

use super::{page::Page, status};
use crate::{
    connect,
    generate::{FieldArgs, find_sources, warn_of_bad_rows, within},
    hub::{self, Need},
    progress::Progress,
    terminal::{count, counted, print_json, printable, share_or_dash, table},
};

const DEFAULT_CAP: usize = 50;
/// The positions of a chain that the terminal shows.
const SHOWN_POSITIONS: usize = 4;

#[derive(clap::Args)]
#[command(
    after_help = "\
Examples:
  truetoken drafter eval drafter questions.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --html eval.html
  truetoken drafter eval run --model moonshotai/Kimi-K2.5 --upstream http://127.0.0.1:30000",
    override_usage = "truetoken drafter eval [OPTIONS] --model <MODEL> [DRAFTER] <PROMPTS>..."
)]
pub(super) struct Args {
    /// A drafter's folder, if one is measured, and then the prompts: runs, or files, folders and hub datasets as for
    /// `generate`. Without a drafter, the embedded engine's suffix drafts are measured, or whatever --upstream runs
    #[arg(required = true, value_name = "PROMPTS")]
    paths: Vec<PathBuf>,

    /// The model: a Hugging Face id or a folder
    #[arg(long)]
    model: String,

    #[command(flatten)]
    revision: hub::RevisionFlag,

    /// The model's output format, if it is not recognised
    #[arg(long, value_parser = crate::codec::family_parser())]
    family: Option<Family>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// Also write a page with the training curves, and answers with their accepted and rejected drafts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// The most conversations, over all sources
    #[arg(long, value_name = "N", help_heading = "Answers")]
    limit: Option<NonZeroUsize>,

    /// The most conversations from each source [default without --limit: 50]
    #[arg(long, value_name = "N", help_heading = "Answers")]
    cap: Option<NonZeroUsize>,

    #[command(flatten)]
    fields: FieldArgs,

    /// The most turns of one conversation [default: all]
    #[arg(long, value_name = "N", help_heading = "Answers")]
    turns: Option<NonZeroUsize>,

    /// The most tokens in one answer [default: until the model ends it, and at most 16384]
    #[arg(long, value_name = "N", help_heading = "Answers")]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(3..))]
    max_tokens: Option<usize>,

    /// 0 always takes the likeliest token. Drafts are accepted less often above it
    #[arg(long, value_name = "T", default_value_t = Settings::default().temperature, help_heading = "Answers")]
    #[arg(value_parser = within(0.0..=2.0, "a number from 0 to 2"))]
    temperature: f64,

    /// Whether the model reasons first
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(help_heading = "Answers")]
    thinking: Option<bool>,

    /// Decides which prompts are taken, and each answer's seed
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Answers")]
    seed: u64,

    #[command(flatten)]
    engine: EngineArgs,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
#[group(conflicts_with = "upstream")]
#[command(next_help_heading = "On the embedded engine")]
struct EngineArgs {
    /// The length of the drafter's chain
    #[arg(long, value_name = "N", default_value_t = Settings::default().draft_tokens)]
    #[arg(value_parser = connect::draft_tokens())]
    draft_tokens: usize,

    /// How many of each source's answers to time, as `serve` would decode them and without drafts
    #[arg(long, value_name = "N", default_value_t = Settings::default().timed)]
    timed: usize,

    /// The engine's threads [default: one for each CPU]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

#[derive(clap::Args)]
#[group(requires = "upstream")]
#[command(next_help_heading = "On a server")]
struct ServerArgs {
    /// A vLLM, SGLang or llama.cpp server that was launched with speculative decoding of any kind
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,

    /// The name that the upstream knows the model by, if it lists several
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,

    /// The kind of server, if it is not recognised
    #[arg(long, value_parser = connect::dialect_parser(), ignore_case = true)]
    dialect: Option<Dialect>,

    /// The most requests in flight
    #[arg(long, value_name = "N", default_value_t = Settings::default().concurrency)]
    concurrency: NonZeroUsize,
}

pub(super) async fn run(args: Args) -> Result<()> {
    // Mistakes in these show before a model is fetched, or minutes are spent.
    let endpoint = args.server.upstream.as_deref().map(connect::endpoint).transpose()?;
    let inputs = args.read_inputs().await?;
    if let Some(drafter) = inputs.drafter.filter(|_| endpoint.is_none()) {
        DrafterConfig::read(drafter).map_err(truetoken_drafter::Error::from)?;
    }
    let page = args.html.as_deref().map(Page::open).transpose()?;

    let model = args.revision.pin(&args.model);
    let files = hub::model_folder(&model, Need::Codec).await?;
    let codec = Arc::new(Codec::open(&files, args.family)?);
    let mut evaluation = Evaluation::new(&args.model, Arc::clone(&codec), args.settings());
    tokio::task::block_in_place(|| args.add_inputs(&inputs, &mut evaluation))?;
    let mut progress = Progress::new(0, evaluation.conversations() as u64);
    let count_one = move || progress.show(progress.done() + 1, |progress| status(progress, "conversations"));
    let report = if let Some(endpoint) = endpoint {
        let ServerArgs { served_model, dialect, .. } = &args.server;
        let files = ModelFiles { source: args.model.clone(), codec };
        let mut connector = Connector::for_token_mode(files, served_model.clone());
        connector.dialect = *dialect;
        let connection = connector.connect(endpoint).await.map_err(truetoken_drafter::Error::from)?;
        evaluation.on_server(connection, count_one).await?
    } else {
        ModelConfig::read(&files).map_err(|error| {
            anyhow!("{error}; launch a server that speculates, and give it as --upstream")
        })?;
        let weights = hub::model_folder(&model, Need::Weights).await?;
        tokio::task::block_in_place(|| evaluation.on_engine(&weights, count_one))?
    };

    for warning in &report.warnings {
        tracing::warn!("{}", printable(warning));
    }
    if args.json {
        print_json(&report)?;
    } else {
        print_report(&mut io::stdout(), &report)?;
    }
    if let Some(page) = page {
        page.write(&report.to_html())?;
    }
    let is_identical = report.total.speed.is_none_or(|speed| speed.identical);
    ensure!(is_identical, "speculation changed an answer, which is a bug in truetoken; please report it");
    Ok(())
}

/// What the paths on the command line turned out to be.
struct Inputs<'a> {
    drafter: Option<&'a Path>,
    prompts: Option<Mix>,
    runs: Vec<Run>,
}

/// By its files, since a drafter of a kind that truetoken cannot read will do for a server.
fn is_drafter(path: &Path) -> bool {
    ["config.json", "model.safetensors"].iter().any(|name| path.join(name).is_file())
}

fn is_run(path: &Path) -> bool {
    path.join("manifest.json").is_file() && path.join("rows").is_dir()
}

impl Args {
    async fn read_inputs(&self) -> Result<Inputs<'_>> {
        let drafter = self.paths.first().map(PathBuf::as_path).filter(|path| is_drafter(path));
        let rest = &self.paths[usize::from(drafter.is_some())..];
        if rest.is_empty() {
            let message = "give prompts or a run after the drafter's folder\n";
            bail!(clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, message));
        }
        let (runs, files): (Vec<_>, Vec<_>) = rest.iter().cloned().partition(|path| is_run(path));
        let runs = runs.iter().map(|path| Run::open(path)).collect::<Result<_, _>>();
        let runs = runs.map_err(truetoken_drafter::Error::from)?;
        let prompts = if files.is_empty() { None } else { Some(self.read_prompts(&files).await?) };
        Ok(Inputs { drafter, prompts, runs })
    }

    fn add_inputs(
        &self,
        inputs: &Inputs,
        evaluation: &mut Evaluation,
    ) -> Result<(), truetoken_drafter::Error> {
        if let Some(drafter) = inputs.drafter {
            evaluation.set_drafter(drafter)?;
        }
        if let Some(prompts) = &inputs.prompts {
            evaluation.add_prompts(prompts)?;
        }
        for run in &inputs.runs {
            let left = self.limit.map_or(usize::MAX, NonZeroUsize::get) - evaluation.conversations();
            evaluation.add_run(run, self.cap().map_or(left, |cap| cap.min(left)))?;
        }
        Ok(())
    }

    fn cap(&self) -> Option<usize> {
        self.cap.map(NonZeroUsize::get).or(self.limit.is_none().then_some(DEFAULT_CAP))
    }

    async fn read_prompts(&self, paths: &[PathBuf]) -> Result<Mix> {
        let mut sources = find_sources(paths).await?;
        for source in &mut sources {
            source.cap = self.cap();
        }
        let mut selection = self.fields.selection();
        selection.seed = self.seed;
        selection.limit = self.limit.map(NonZeroUsize::get);
        let prompts = tokio::task::block_in_place(|| Mix::read(&sources, &selection));
        let prompts = prompts.map_err(truetoken_drafter::Error::from)?;
        warn_of_bad_rows(prompts.counts());
        Ok(prompts)
    }

    fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.max_tokens = self.max_tokens;
        settings.turns = self.turns;
        settings.temperature = self.temperature;
        settings.seed = self.seed;
        settings.thinking = self.thinking;
        settings.draft_tokens = self.engine.draft_tokens;
        settings.timed = self.engine.timed;
        settings.threads = self.engine.threads;
        settings.concurrency = self.server.concurrency;
        settings
    }
}

fn print_report(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let Figures { drafter, tokens_per_pass, prompt_lookup, speed, .. } = &report.total;
    writeln!(
        out,
        "Acceptance length {:.2} with up to {} at temperature {}: {tokens_per_pass:.2} tokens a pass; prompt \
         lookup reaches {:.2}",
        drafter.acceptance_length,
        counted(report.draft_tokens, "draft token"),
        report.temperature,
        prompt_lookup.acceptance_length
    )?;
    if let Some(speed) = speed {
        writeln!(
            out,
            "Speed-up {:.2} as served, at {:.2} tokens a pass: {:.0} tokens a second against {:.0}, on {}; {:.2} with \
             the prompts' time",
            speed.speed_up,
            speed.tokens_per_pass,
            speed.tokens_per_second,
            speed.plain_tokens_per_second,
            counted(speed.prompts, "answer"),
            speed.speed_up_with_prompts
        )?;
    }

    let sources = report.sources.iter().map(|(name, figures)| (name.as_str(), figures));
    let all = (report.sources.len() > 1).then_some(("all", &report.total));
    let head = [
        "source",
        "prompts",
        "tokens",
        "acceptance",
        "a pass",
        "by position",
        "lookup",
        "in vocabulary",
        "speed-up",
    ];
    writeln!(out)?;
    table(out, head, sources.chain(all).map(|(name, figures)| source_row(name, figures)))?;

    if report.segments.is_empty() {
        return Ok(());
    }
    let rows = report.segments.iter().map(|(segment, figures)| {
        let accepted = share_or_dash(figures.accepted, figures.checked);
        [segment.name().into(), count(figures.tokens), count(figures.checked), accepted]
    });
    writeln!(out)?;
    table(out, ["segment", "tokens", "drafts checked", "accepted"], rows)
}

fn source_row(name: &str, figures: &Figures) -> [String; 9] {
    let positions: Vec<_> = figures
        .drafter
        .acceptance_by_position
        .iter()
        .take(SHOWN_POSITIONS)
        .map(|share| format!("{:3.0}%", 100.0 * share))
        .collect();
    [
        name.into(),
        count(figures.prompts),
        count(figures.tokens),
        format!("{:.2}", figures.drafter.acceptance_length),
        format!("{:.2}", figures.tokens_per_pass),
        if positions.is_empty() { "-".into() } else { positions.join(" ") },
        format!("{:.2}", figures.prompt_lookup.acceptance_length),
        figures.vocabulary_coverage.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share)),
        figures.speed.as_ref().map_or("-".into(), |speed| format!("{:.2}", speed.speed_up)),
    ]
}
