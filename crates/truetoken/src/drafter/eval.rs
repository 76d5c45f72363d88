//! `truetoken drafter eval`: acceptance and speed-up, measured in real decoding.

use std::{
    fs::File,
    io::{self, Write},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use truetoken_codec::{Codec, Family};
use truetoken_dataset::prompts::{Mix, Selection};
use truetoken_drafter::eval::{Evaluation, Figures, Report, Settings};
use truetoken_engine::{DrafterConfig, ModelConfig};
use truetoken_turn::{Connector, Dialect, ModelFiles};

use super::status;
use crate::{
    connect,
    generate::{find_sources, warn_of_bad_rows, within},
    hub::{self, Need},
    progress::Progress,
    terminal::{count, counted, print_json, printable, share_or_dash, table},
};

const DEFAULT_CAP: usize = 50;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken drafter eval drafter questions.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --html eval.html
  truetoken drafter eval drafter prompts/ --model moonshotai/Kimi-K2.5 --upstream http://127.0.0.1:30000")]
pub(super) struct Args {
    /// The drafter's folder: one of ours, or one from speculators or SpecForge
    #[arg(value_name = "DIR")]
    drafter: PathBuf,

    /// Files, folders or hub datasets, as for `generate`. The model answers each conversation's first turn
    #[arg(required = true)]
    prompts: Vec<PathBuf>,

    /// The model that it drafts for: a Hugging Face id or a folder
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

    /// The most prompts, over all sources
    #[arg(long, value_name = "N", help_heading = "Answers")]
    limit: Option<NonZeroUsize>,

    /// The most prompts from each source [default without --limit: 50]
    #[arg(long, value_name = "N", help_heading = "Answers")]
    cap: Option<NonZeroUsize>,

    /// The field, column or dotted path that holds the prompt, in the records that have it; repeatable
    #[arg(long, value_name = "NAME", help_heading = "Answers")]
    field: Vec<String>,

    /// The most tokens in one answer
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_tokens, help_heading = "Answers")]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(3..))]
    max_tokens: usize,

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
    /// The length of a chain of drafts
    #[arg(long, value_name = "N", default_value_t = Settings::default().draft_tokens)]
    #[arg(value_parser = connect::draft_tokens())]
    draft_tokens: usize,

    /// How many prompts of each source to answer without the drafter too, for the speed-up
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
    /// A vLLM, SGLang or llama.cpp server that was launched with this drafter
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
    DrafterConfig::read(&args.drafter).map_err(truetoken_drafter::Error::from)?;
    let prompts = args.read_prompts().await?;
    let page = args.html.as_deref().map(Page::open).transpose()?;

    let model = args.revision.pin(&args.model);
    let files = hub::model_folder(&model, Need::Codec).await?;
    let codec = Arc::new(Codec::open(&files, args.family)?);
    let evaluation =
        Evaluation::new(&args.drafter, &args.model, Arc::clone(&codec), &prompts, args.settings())?;
    let mut progress = Progress::new(0, evaluation.prompts() as u64);
    let count_one = move || progress.show(progress.done() + 1, |progress| status(progress, "prompts"));
    let report = if let Some(endpoint) = endpoint {
        let ServerArgs { served_model, dialect, .. } = &args.server;
        let files = ModelFiles { source: args.model.clone(), codec };
        let mut connector = Connector::for_token_mode(files, served_model.clone());
        connector.dialect = *dialect;
        let connection = connector.connect(endpoint).await.map_err(truetoken_drafter::Error::from)?;
        evaluation.on_server(connection, count_one).await?
    } else {
        ModelConfig::read(&files).map_err(|error| {
            anyhow!("{error}; launch a server with the drafter, and give it as --upstream")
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
        page.write(&report)?;
    }
    let is_identical = report.total.speed.is_none_or(|speed| speed.identical);
    ensure!(is_identical, "the drafter changed an answer, which is a bug in truetoken; please report it");
    Ok(())
}

/// The file of `--html`, opened before the work so that a wrong path shows at once.
struct Page<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> Page<'a> {
    /// An earlier page stays whole until there is a new one.
    fn open(path: &'a Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path);
        Ok(Self { path, file: file.with_context(|| format!("cannot write {}", path.display()))? })
    }

    fn write(mut self, report: &Report) -> Result<()> {
        let written = self.file.set_len(0).and_then(|()| self.file.write_all(report.to_html().as_bytes()));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Args {
    async fn read_prompts(&self) -> Result<Mix> {
        let mut sources = find_sources(&self.prompts).await?;
        let cap = self.cap.map(NonZeroUsize::get).or(self.limit.is_none().then_some(DEFAULT_CAP));
        for source in &mut sources {
            source.cap = cap;
        }
        let mut selection = Selection::default();
        selection.fields = self.field.clone();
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
    let Figures { drafter, prompt_lookup, speed, .. } = &report.total;
    writeln!(
        out,
        "Acceptance length {:.2} with {} at temperature {}; prompt lookup reaches {:.2}",
        drafter.acceptance_length,
        counted(report.draft_tokens, "draft token"),
        report.temperature,
        prompt_lookup.acceptance_length
    )?;
    if let Some(speed) = speed {
        writeln!(
            out,
            "Speed-up {:.2}: {:.0} tokens a second against {:.0}, on {}; {:.2} with the prompts' time",
            speed.speed_up,
            speed.tokens_per_second,
            speed.plain_tokens_per_second,
            counted(speed.prompts, "answer"),
            speed.speed_up_with_prompts
        )?;
    }

    let sources = report.sources.iter().map(|(name, figures)| (name.as_str(), figures));
    let all = (report.sources.len() > 1).then_some(("all", &report.total));
    let head =
        ["source", "prompts", "tokens", "acceptance", "by position", "lookup", "in vocabulary", "speed-up"];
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

fn source_row(name: &str, figures: &Figures) -> [String; 8] {
    let positions: Vec<_> = figures
        .drafter
        .acceptance_by_position
        .iter()
        .map(|share| format!("{:3.0}%", 100.0 * share))
        .collect();
    [
        name.into(),
        count(figures.prompts),
        count(figures.tokens),
        format!("{:.2}", figures.drafter.acceptance_length),
        if positions.is_empty() { "-".into() } else { positions.join(" ") },
        format!("{:.2}", figures.prompt_lookup.acceptance_length),
        format!("{:.1}%", 100.0 * figures.vocabulary_coverage),
        figures.speed.as_ref().map_or("-".into(), |speed| format!("{:.2}", speed.speed_up)),
    ]
}
