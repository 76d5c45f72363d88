//! Turns the flags that name a model and its server into a [`Connector`], or loads the embedded engine.

mod recorded;

use std::{
    env,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
    error::ErrorKind as Usage,
};
use futures_util::future::BoxFuture;
use truetoken_codec::{Codec, Family};
use truetoken_engine::{DrafterConfig, Engine, Options, Speculation};
use truetoken_turn::{Connection, Connector, Dialect, Endpoint, FileSource, ModeChoice, ModelFiles};

use crate::{
    embedded::Embedded,
    hub::{self, Need, RevisionFlag},
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The flags of every command that runs turns, apart from `--upstream` itself.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelArgs {
    /// A Hugging Face id or a folder. With --upstream, only its tokenizer and template are read; without,
    /// the embedded engine runs it [default without --upstream: HuggingFaceTB/SmolLM2-135M-Instruct]
    #[arg(long)]
    model: Option<String>,

    #[command(flatten)]
    revision: RevisionFlag,

    /// The name that the upstream knows the model by, if it lists several
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,

    /// How to reach the upstream's model
    #[arg(long, default_value = "auto")]
    mode: ModeFlag,

    /// The model's output format, if it is not recognised
    #[arg(long, value_parser = crate::codec::family_parser())]
    family: Option<Family>,

    /// The kind of server, if it is not recognised
    #[arg(long, requires = "upstream", value_parser = dialect_parser(), ignore_case = true)]
    dialect: Option<Dialect>,

    /// The most tokens in a prompt and its answer together, if the upstream hides that or claims more
    #[arg(long, value_name = "TOKENS", requires = "upstream")]
    context_length: Option<NonZeroUsize>,

    /// How long the upstream may be silent in a stream. A reply that is not streamed may take ten times as long
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    stall_timeout: Duration,

    /// The embedded engine's threads [default: one for each CPU]
    #[arg(long, value_name = "N", conflicts_with = "upstream")]
    threads: Option<NonZeroUsize>,

    /// An EAGLE-3 drafter for the embedded engine's model. It speeds up a few streams, and changes no token
    #[arg(long, value_name = "DIR", conflicts_with = "upstream")]
    drafter: Option<PathBuf>,

    /// The drafter's longest chain
    #[arg(long, value_name = "N", requires = "drafter", value_parser = draft_tokens())]
    #[arg(default_value_t = Options::default().draft_tokens)]
    draft_tokens: usize,

    /// Have the embedded engine decode one token a pass, without drafts from the prompt and earlier outputs
    #[arg(long, conflicts_with_all = ["upstream", "drafter"])]
    no_speculation: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ModeFlag {
    /// Token mode where it is possible, and else chat mode
    Auto,
    /// Send prompt ids and read the sampled ids, past the server's own parsers. Refuse what that cannot serve
    Tokens,
    /// Use the server's chat API
    Chat,
}

/// Reads a positive number of seconds, which may have a fraction.
pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: f64 = 365.0 * 24.0 * 3600.0;
    let seconds = text.parse().ok().filter(|seconds| (0.001..=YEAR).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a positive number of seconds, such as 30 or 0.5")
}

pub(crate) fn seconds_or_none(text: &str) -> Result<Duration, &'static str> {
    if text == "0" { Ok(Duration::ZERO) } else { seconds(text) }
}

pub(crate) fn draft_tokens() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=Options::MAX_DRAFT_TOKENS as u64)
}

pub(crate) fn dialect_parser() -> impl TypedValueParser<Value = Dialect> {
    PossibleValuesParser::new(Dialect::all().map(Dialect::name)).try_map(|name| name.parse::<Dialect>())
}

/// Reads `--upstream`, with its key from the environment.
pub(crate) fn endpoint(url: &str) -> Result<Endpoint> {
    let key = env::var("TRUETOKEN_UPSTREAM_KEY").ok();
    match Endpoint::new(url, key.as_deref()) {
        Ok(endpoint) => Ok(endpoint),
        // The error leaves the URL out, since it may hold a password.
        Err(error) => {
            bail!(clap::Error::raw(Usage::ValueValidation, format!("invalid --upstream: {error}\n")))
        }
    }
}

impl ModelArgs {
    /// Reads an `--upstream` that turns will run on.
    pub(crate) fn endpoint(&self, url: &str) -> Result<Endpoint> {
        Ok(self.with_timeouts(endpoint(url)?))
    }

    pub(crate) fn with_timeouts(&self, endpoint: Endpoint) -> Endpoint {
        endpoint.with_stall_timeout(self.stall_timeout)
    }

    pub(crate) fn names_files(&self) -> bool {
        self.model.is_some()
    }

    pub(crate) fn served_model(&self) -> Option<&str> {
        self.served_model.as_deref()
    }

    /// Reads the model's files, if they are named, so that a mistake shows before the upstream is up.
    pub(crate) async fn connector(&self) -> Result<Connector> {
        let file_source = self.file_source();
        let mut connector = Connector::default();
        if let Some(model) = &self.model {
            connector.files =
                Some(ModelFiles { source: model.clone(), codec: file_source.fetch(model).await? });
        }
        connector.file_source = Some(Arc::new(file_source));
        connector.dialect = self.dialect;
        connector.context = self.context_length.map(NonZeroUsize::get);
        connector.served_model.clone_from(&self.served_model);
        connector.family = self.family;
        connector.mode = match self.mode {
            ModeFlag::Auto => ModeChoice::Auto,
            ModeFlag::Tokens => ModeChoice::Tokens,
            ModeFlag::Chat => ModeChoice::Chat,
        };
        Ok(connector)
    }

    /// Loads the model into the embedded engine.
    pub(crate) async fn embed(&self) -> Result<Connection> {
        if self.mode == ModeFlag::Chat {
            bail!(clap::Error::raw(
                Usage::ArgumentConflict,
                "--mode chat needs an --upstream to chat with\n"
            ));
        }
        // A wrong folder shows before the model is fetched.
        self.drafter.as_deref().map(DrafterConfig::read).transpose()?;
        let model = self.embedded_model_id();
        let folder =
            hub::model_folder(&self.revision.pin(model), Need::Weights).await.map_err(advise_upstream)?;
        let codec = self.file_source().open_folder(&folder)?;
        let options = Options {
            threads: self.threads,
            speculation: if self.no_speculation { Speculation::Off } else { Speculation::Adaptive },
            drafter: self.drafter.clone(),
            draft_tokens: self.draft_tokens,
            ..Options::default()
        };
        let engine = tokio::task::spawn_blocking(move || Engine::load(&folder, options)).await?;
        let engine = engine.map_err(|error| advise_upstream(error.into()))?;
        let backend = Arc::new(Embedded::new(engine, codec.tokenizer()?, codec.end_ids()));

        let name = self.served_model.as_deref().unwrap_or(model);
        let drafter = self.drafter.as_ref().map(tracing::field::debug);
        tracing::info!(model = name, family = %codec.family(), drafter, "running on the embedded engine");
        let connection = Connection::to_backend(backend, name, codec)?;
        if self.model.is_some() && self.family.is_none() {
            connection.warn_if_plain();
        }
        Ok(connection)
    }

    fn embedded_model_id(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    fn file_source(&self) -> HubOrFolder {
        HubOrFolder { revision: self.revision.clone(), family: self.family }
    }
}

fn advise_upstream(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(truetoken_engine::Error::Unsupported(_)) => {
            anyhow!("{error}; serve it with vLLM, SGLang or llama.cpp, and give that server as --upstream")
        }
        _ => error,
    }
}

/// Finds a model's files in a folder on this machine, or on the hub.
struct HubOrFolder {
    revision: RevisionFlag,
    family: Option<Family>,
}

impl HubOrFolder {
    async fn fetch(&self, source: &str) -> Result<Arc<Codec>> {
        self.open_folder(&hub::model_folder(&self.revision.pin(source), Need::Codec).await?)
    }

    fn open_folder(&self, folder: &Path) -> Result<Arc<Codec>> {
        Ok(Arc::new(tokio::task::block_in_place(|| Codec::open(folder, self.family))?))
    }
}

impl FileSource for HubOrFolder {
    fn can_find(&self, source: &str) -> bool {
        let is_weights_file = source.ends_with(".gguf");
        Path::new(source).is_dir() || (source.contains('/') && !is_weights_file && hub::is_hub_id(source))
    }

    fn open<'a>(&'a self, source: &'a str) -> BoxFuture<'a, Result<Arc<Codec>, String>> {
        Box::pin(async { self.fetch(source).await.map_err(|error| format!("{error:#}")) })
    }
}

/// The key in an environment variable, unless that is unset or blank.
pub(crate) fn key_in(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|key| !key.trim().is_empty())
}
