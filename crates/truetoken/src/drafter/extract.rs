//! `truetoken drafter extract`, and the flags that `train` shares with it.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::DecimalBytes;
use serde::Serialize;
use truetoken_codec::Codec;
use truetoken_drafter::{Corpus, Extraction, Selection, Source, Taps, Target, detect_server};
use truetoken_engine::{Engine, ModelConfig};
use truetoken_turn::{Dialect, Server, choose_model};

use super::status;
use crate::{
    connect,
    export::Filters,
    hub::{self, Need},
    progress::Progress,
    terminal::{counted, print_json, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  truetoken drafter extract run --model HuggingFaceTB/SmolLM2-135M-Instruct
  truetoken drafter extract run --model moonshotai/Kimi-K2.5 --upstream http://127.0.0.1:8000 --max-disk 2TB")]
pub(super) struct Args {
    /// Folders that `generate` or `serve --capture` wrote
    #[arg(required = true, value_name = "RUN")]
    pub(super) runs: Vec<PathBuf>,

    /// The model that wrote the runs: a Hugging Face id or a folder
    #[arg(long)]
    model: String,

    #[command(flatten)]
    revision: hub::RevisionFlag,

    /// Print the result as JSON
    #[arg(long)]
    pub(super) json: bool,

    /// A vLLM or SGLang server that returns hidden states [default: the embedded engine]
    #[arg(long, value_name = "URL", help_heading = "States")]
    upstream: Option<String>,

    /// The name that the upstream knows the model by, if it lists several
    #[arg(long, value_name = "NAME", requires = "upstream", help_heading = "States")]
    served_model: Option<String>,

    /// The kind of server, if it is not recognised
    #[arg(long, requires = "upstream", help_heading = "States")]
    #[arg(value_parser = connect::dialect_parser(), ignore_case = true)]
    dialect: Option<Dialect>,

    /// Store the upstream's states even if they look like noise
    #[arg(long, requires = "upstream", help_heading = "States")]
    trust_states: bool,

    /// Cut rows to this many tokens [default: none is cut]
    #[arg(long, value_name = "N", help_heading = "States")]
    #[arg(value_parser = clap::value_parser!(u32).range(3..))]
    max_length: Option<u32>,

    /// Use only as many rows as have states that fit in this much disk, such as 500GB or 2TiB
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "States")]
    max_disk: Option<u64>,

    /// The three blocks whose inputs the drafter reads [default: 2, the middle one, and the third from the end]
    #[arg(long, value_name = "A,B,C", value_parser = taps, help_heading = "States")]
    taps: Option<Taps>,

    #[command(flatten)]
    filters: Filters,
}

fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text).map_err(|_| "give a size, such as 500GB or 2TiB")
}

fn taps(text: &str) -> Result<Taps, &'static str> {
    let numbers: Option<Vec<usize>> = text.split(',').map(|number| number.trim().parse().ok()).collect();
    numbers.and_then(|numbers| numbers.try_into().ok()).ok_or("give three numbers, such as 2,30,58")
}

/// What one call to [`Args::extract`] added.
#[derive(Serialize)]
pub(super) struct Extracted {
    rows: usize,
    new_rows: usize,
    new_tokens: u64,
    new_bytes: u64,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let (target, codec) = args.open_model().await?;
    let corpus = Corpus::open(&args.runs, target, &codec, &args.selection())?;
    let extracted = args.extract(&corpus, &codec).await?;
    if args.json {
        return print_json(&extracted);
    }
    let folders: Vec<_> =
        corpus.states_folders().map(|folder| printable(&folder.to_string_lossy())).collect();
    let verb = if folders.len() == 1 { "has" } else { "have" };
    let folders = folders.join(" and ");
    let rows = counted(extracted.rows, "row");
    let new_rows = counted(extracted.new_rows, "row");
    let new_bytes = DecimalBytes(extracted.new_bytes);
    Ok(writeln!(io::stdout(), "{folders} {verb} the states of {rows}\nNew: {new_rows}, {new_bytes}")?)
}

impl Args {
    pub(super) fn pinned_model(&self) -> String {
        self.revision.pin(&self.model)
    }

    pub(super) fn selection(&self) -> Selection {
        let mut selection = Selection::default();
        selection.filters = self.filters.options();
        selection.max_length = self.max_length.map(|tokens| tokens as usize);
        selection.max_disk = self.max_disk;
        selection.taps = self.taps;
        selection
    }

    pub(super) async fn open_model(&self) -> Result<(Target, Codec)> {
        // Mistakes in these show before gigabytes are fetched.
        self.upstream.as_deref().map(connect::endpoint).transpose()?;
        for run in &self.runs {
            truetoken_dataset::Run::open(run)?;
        }
        let folder = hub::model_folder(&self.pinned_model(), Need::Teacher).await?;
        Ok((Target::open(hub::split_revision(&self.model).0, &folder)?, Codec::open(&folder, None)?))
    }

    /// Fills in the states that `corpus` lacks. If it lacks none, no model is loaded and no server is asked.
    pub(super) async fn extract(&self, corpus: &Corpus, codec: &Codec) -> Result<Extracted> {
        let mut job = Extraction::plan(corpus)?;
        if self.trust_states {
            job.trust_states();
        }
        let extracted = Extracted {
            rows: corpus.rows(),
            new_rows: job.rows(),
            new_tokens: job.tokens(),
            new_bytes: job.bytes(),
        };
        if job.rows() == 0 {
            return Ok(extracted);
        }
        let rows = counted(job.rows(), "row");
        let disk = DecimalBytes(job.bytes());
        tracing::info!("extracting the states of {rows}, which need {disk} of disk");

        let (engine, server, name);
        let source = if let Some(url) = &self.upstream {
            server = detect_server(connect::endpoint(url)?, self.dialect).await?;
            name = self.served_name(&server)?;
            let is_same = server.shares_vocabulary(&name, codec.tokenizer()?).await != Some(false);
            ensure!(is_same, "the upstream serves a model with another vocabulary than {}", self.model);
            Source::Server(&server, &name)
        } else {
            engine = self.load_engine().await?;
            Source::Engine(&engine)
        };
        let mut progress = Progress::new(0, job.tokens());
        job.run(source, |tokens| {
            progress.show(progress.done() + tokens as u64, |progress| status(progress, "tokens"));
        })
        .await?;
        Ok(extracted)
    }

    fn served_name(&self, server: &Server) -> Result<String> {
        let name = choose_model(server, self.served_model.as_deref(), Some(&self.model))?;
        name.context("the upstream lists no model; name it with --served-model")
    }

    async fn load_engine(&self) -> Result<Engine> {
        ModelConfig::read(&hub::model_folder(&self.pinned_model(), Need::Codec).await?)
            .map_err(|error| anyhow!("{error}; take its states from vLLM or SGLang, with --upstream"))?;
        let folder = hub::model_folder(&self.pinned_model(), Need::Weights).await?;
        Ok(tokio::task::block_in_place(|| Engine::load(&folder, Default::default()))?)
    }
}
