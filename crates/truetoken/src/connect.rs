//! Turns the flags that name a model and its server into a [`Driver`].

mod recorded;

use std::{
    env,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ValueEnum, builder::RangedU64ValueParser, error::ErrorKind as Usage};
use truetoken_codec::{Codec, Family};
use truetoken_engine::{DrafterConfig, Engine, Options};
use truetoken_turn::{Dialect, Driver, Endpoint, Error, ErrorKind, Policy, ServedModel, Server};

use crate::{
    embedded::Embedded,
    hub::{self, Need},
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
    revision: hub::RevisionFlag,

    /// The name that the upstream knows the model by, if it lists several
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,

    /// How to reach the upstream's model
    #[arg(long, default_value = "auto")]
    mode: ModeChoice,

    /// The model's output format, if it is not recognised
    #[arg(long, value_parser = crate::codec::family_parser())]
    family: Option<Family>,

    /// The kind of server, if it is not recognised: vllm, sglang, llama.cpp, openrouter, moonshot or openai
    #[arg(long, requires = "upstream")]
    dialect: Option<Dialect>,

    /// How long the upstream may be silent in a stream. A reply that is not streamed may take ten times as long
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    stall_timeout: Duration,

    /// The embedded engine's threads [default: one for each CPU]
    #[arg(long, value_name = "N", conflicts_with = "upstream")]
    threads: Option<NonZeroUsize>,

    /// An EAGLE-3 drafter for the embedded engine's model. It speeds up a few streams, and changes no token
    #[arg(long, value_name = "DIR", conflicts_with = "upstream")]
    drafter: Option<PathBuf>,

    /// The longest chain of drafts
    #[arg(long, value_name = "N", requires = "drafter", value_parser = draft_tokens())]
    #[arg(default_value_t = Options::default().draft_tokens)]
    draft_tokens: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ModeChoice {
    /// Token mode where it is possible, and else chat mode
    Auto,
    /// Send prompt ids and read the sampled ids, past the server's own parsers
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

pub(crate) fn draft_tokens() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=Options::MAX_DRAFT_TOKENS as u64)
}

/// Reads `--upstream`, with its key from the environment.
pub(crate) fn endpoint(url: &str) -> Result<Endpoint> {
    // The error leaves the URL out, since it may hold a password.
    let endpoint = Endpoint::new(url, env::var("TRUETOKEN_UPSTREAM_KEY").ok().as_deref());
    Ok(endpoint.map_err(|error| {
        clap::Error::raw(Usage::ValueValidation, format!("invalid --upstream: {error}\n"))
    })?)
}

impl ModelArgs {
    /// Loads the model into the embedded engine.
    pub(crate) async fn embed(&self, policy: Policy) -> Result<Driver> {
        if self.mode == ModeChoice::Chat {
            bail!(clap::Error::raw(
                Usage::ArgumentConflict,
                "--mode chat needs an --upstream to chat with\n"
            ));
        }
        let model = self.model.as_deref().unwrap_or(DEFAULT_MODEL);
        let with_advice = |error: anyhow::Error| match error.downcast_ref() {
            Some(truetoken_engine::Error::Unsupported(_)) => {
                anyhow!(
                    "{error}; serve it with vLLM, SGLang or llama.cpp, and give that server as --upstream"
                )
            }
            _ => error,
        };
        // A wrong folder shows before the model is fetched.
        self.drafter.as_deref().map(DrafterConfig::read).transpose()?;
        let folder =
            hub::model_folder(&self.revision.pin(model), Need::Weights).await.map_err(with_advice)?;
        let codec = self.open_codec(&folder)?;
        let (threads, drafter, draft_tokens) = (self.threads, self.drafter.clone(), self.draft_tokens);
        let options = Options { threads, drafter, draft_tokens, ..Default::default() };
        let engine = tokio::task::spawn_blocking(move || Engine::load(&folder, options)).await?;
        let engine = engine.map_err(|error| with_advice(error.into()))?;
        let backend = Arc::new(Embedded { engine, tokenizer: Arc::clone(codec.tokenizer()?) });
        let name = self.served_model.as_deref().unwrap_or(model);
        let drafter = self.drafter.as_ref().map(tracing::field::debug);
        tracing::info!(model = name, family = %codec.family(), drafter, "running on the embedded engine");
        if self.model.is_some() {
            self.warn_if_plain(codec.family(), name);
        }
        Ok(Driver::with_backend(backend, name.into(), codec, policy)?)
    }

    /// Reads the model's files, if they are named, so that a mistake shows before the upstream is up.
    pub(crate) async fn connector(&self, policy: Policy) -> Result<Connector> {
        let codec = match &self.model {
            Some(model) => {
                Some(self.open_codec(&hub::model_folder(&self.revision.pin(model), Need::Codec).await?)?)
            }
            None => None,
        };
        Ok(Connector { args: self.clone(), codec, policy })
    }

    fn open_codec(&self, folder: &Path) -> Result<Arc<Codec>> {
        Ok(Arc::new(tokio::task::block_in_place(|| Codec::open(folder, self.family))?))
    }

    fn warn_if_plain(&self, family: Family, model: &str) {
        if family == Family::PLAIN && self.family.is_none() {
            tracing::warn!(
                "{model:?} is of no known family, so it is read as `plain`, and any markup for reasoning or calls \
                 stays in its text; name its family with --family"
            );
        }
    }
}

/// Connects to an upstream, as often as it restarts.
pub(crate) struct Connector {
    args: ModelArgs,
    /// From `--model`.
    codec: Option<Arc<Codec>>,
    policy: Policy,
}

impl Connector {
    /// For measuring a server as it is: in token mode, with no turn mended.
    #[cfg(feature = "trainer")]
    pub(crate) fn measuring(
        model: &str,
        served_model: Option<String>,
        dialect: Option<Dialect>,
        codec: Arc<Codec>,
    ) -> Self {
        let args = ModelArgs {
            model: Some(model.into()),
            revision: Default::default(),
            served_model,
            mode: ModeChoice::Tokens,
            family: Some(codec.family()),
            dialect,
            stall_timeout: Endpoint::STALL_TIMEOUT,
            threads: None,
            drafter: None,
            draft_tokens: 0,
        };
        let mut policy = Policy::default();
        policy.recover = false;
        Self { args, codec: Some(codec), policy }
    }

    pub(crate) async fn connect(&self, endpoint: Endpoint) -> Result<Driver, Error> {
        let endpoint = endpoint.with_stall_timeout(self.args.stall_timeout);
        let ModelArgs { dialect, served_model, .. } = &self.args;
        let server = match Server::detect(endpoint.clone(), *dialect).await {
            // With the model's name given, a list that is broken, or closed to our key, can be done without.
            Err(error)
                if served_model.is_some()
                    && ((error.kind == ErrorKind::Broken && matches!(error.status, Some(200 | 500)))
                        || (error.kind == ErrorKind::Unauthorized && dialect.is_some())) =>
            {
                tracing::warn!("going on without the upstream's list of models: {error}");
                Server::unlisted(endpoint, dialect.unwrap_or(Dialect::OpenAi))
            }
            detected => detected?,
        };
        let driver = self.driver_for(server).await;
        driver.map_err(|error| Error::new(ErrorKind::Misconfigured, format!("{error:#}")))
    }

    async fn driver_for(&self, server: Server) -> Result<Driver> {
        let model = self.model_name(&server)?;
        let (upstream, dialect) = (server.endpoint.to_string(), server.dialect);
        let listed = model.as_deref().and_then(|name| server.model(name));
        let mut codec = self.codec.clone();
        let has_token_mode = match self.args.mode {
            ModeChoice::Chat => false,
            mode => match self.prepare_token_mode(&server, model.as_deref(), &mut codec).await {
                Ok(()) => true,
                Err(reason) if mode == ModeChoice::Tokens => {
                    return Err(reason.context("cannot use token mode"));
                }
                Err(reason) => {
                    tracing::info!("not using token mode: {reason:#}");
                    false
                }
            },
        };

        let by_name = || listed.map(|listed| listed.family).or(model.as_deref().map(Family::of_model_name));
        let family = self.args.family.or(codec.as_ref().map(|codec| codec.family())).or_else(by_name);
        if let (Some(model), Some(family)) = (&model, family) {
            self.args.warn_if_plain(family, model);
        }
        let driver = match (model, codec) {
            (Some(model), Some(codec)) if has_token_mode => {
                Driver::tokens(server, model, codec, self.policy)?
            }
            (model, Some(codec)) => Driver::chat_with_codec(server, model, codec, self.policy),
            (model, None) => Driver::chat(server, model, family, self.policy),
        };
        if family.is_none() {
            tracing::warn!(
                "each model's family is read from its name, and an unknown one is `plain`; --family sets it"
            );
        }
        let (model, family, mode) = (driver.model(), family.map(Family::name), driver.mode().name());
        tracing::info!(upstream, %dialect, model, family, mode, "connected");
        Ok(driver)
    }

    /// The one model to ask, or `None` if each request must name its own.
    fn model_name(&self, server: &Server) -> Result<Option<String>> {
        let names = || {
            const SHOWN: usize = 10;
            let names: Vec<_> =
                server.models.iter().take(SHOWN).map(|model| format!("{:?}", model.name)).collect();
            names.join(", ") + if server.models.len() > SHOWN { " and more" } else { "" }
        };
        match (&self.args.served_model, &self.args.model, server.models.as_slice()) {
            // Hosts accept names that they don't list, such as OpenRouter's with a `:nitro` suffix.
            (Some(name), _, listed) => {
                let is_known =
                    !server.dialect.has_token_mode() || listed.is_empty() || server.model(name).is_some();
                ensure!(
                    is_known,
                    "the upstream does not serve {name:?}; give --served-model one of {}",
                    names()
                );
                Ok(Some(name.clone()))
            }
            (None, _, [only]) => Ok(Some(only.name.clone())),
            (None, Some(files), [_, ..]) => {
                let is_named = |listed: &&ServedModel| listed.name.eq_ignore_ascii_case(files);
                let is_source = |listed: &&ServedModel| listed.source.as_ref() == Some(files);
                let found =
                    server.models.iter().find(is_named).or_else(|| server.models.iter().find(is_source));
                let several =
                    || format!("the upstream has several models; give --served-model one of {}", names());
                Ok(Some(found.with_context(several)?.name.clone()))
            }
            (None, _, []) => {
                tracing::warn!(
                    "the upstream lists no models; if requests fail, check that --upstream is its API's URL"
                );
                Ok(None)
            }
            (None, None, _) => Ok(None),
        }
    }

    /// Finds the model's files if `codec` is empty, and says why token mode cannot be used if it cannot.
    async fn prepare_token_mode(
        &self,
        server: &Server,
        model: Option<&str>,
        codec: &mut Option<Arc<Codec>>,
    ) -> Result<()> {
        ensure!(
            server.dialect.has_token_mode(),
            "it needs vLLM, SGLang or llama.cpp, and the upstream seems to be none of them; if it is, say so with --dialect"
        );
        let model =
            model.context("the upstream does not list exactly one model; choose one with --served-model")?;
        let codec = match codec {
            Some(codec) => codec,
            None => codec.insert(self.find_codec(server.model(model)).await?),
        };
        let shares_vocabulary = server.shares_vocabulary(model, codec.tokenizer()?).await;
        ensure!(
            shares_vocabulary != Some(false),
            "the upstream's vocabulary is another; name its model with --model"
        );
        // Its server's parsers may know the markup that we don't.
        let has_unknown_markup = codec.family() == Family::PLAIN && codec.template_source().contains("think");
        ensure!(
            self.args.mode == ModeChoice::Tokens || !has_unknown_markup,
            "the model reasons in a format that we don't know"
        );
        Ok(())
    }

    async fn find_codec(&self, model: Option<&ServedModel>) -> Result<Arc<Codec>> {
        let source = model.and_then(findable_source);
        let advice = "name the model's tokenizer and template with --model";
        let source =
            source.with_context(|| format!("the upstream does not say where its files are; {advice}"))?;
        let opened = hub::model_folder(&self.args.revision.pin(source), Need::Codec)
            .await
            .and_then(|folder| self.args.open_codec(&folder));
        opened.map_err(|error| anyhow!("{error:#}; or {advice}"))
    }
}

/// The files that the server says it loaded: a folder on this machine too, or a model on the hub.
fn findable_source(model: &ServedModel) -> Option<&String> {
    let is_findable =
        |source: &&String| Path::new(source).is_dir() || (source.contains('/') && hub::is_hub_id(source));
    model.source.iter().chain([&model.name]).find(is_findable)
}
