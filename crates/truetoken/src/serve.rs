//! `truetoken serve`: the gateway.

mod config;
mod defaults;
mod inspector;
mod keys;
mod lifecycle;
mod listener;
mod toml_file;
mod upstream;

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::Args as _;
use futures_util::FutureExt;
use truetoken_codec::Quoting;
use truetoken_gateway::{OutsideCounter, PassRoute, Settings};
use truetoken_turn::{FlushReasoning, Policy};

use self::{config::Entry, lifecycle::Lifecycle, upstream::UpstreamArgs};
use crate::{
    capture::Recorder,
    connect::{seconds, seconds_or_none},
    environment,
    logging::{self, LogFormat},
};

#[derive(clap::Args)]
#[command(mut_args = environment::with_variable)]
#[command(after_help = "\
Environment:
  TRUETOKEN_API_KEY       The key that clients must present
  TRUETOKEN_UPSTREAM_KEY  The upstream's key
  TRUETOKEN_INSPECT_KEY   The key that opens the turn inspector
  RUST_LOG                The lowest level to log, such as warn [default: info]

Examples:
  truetoken serve
  truetoken serve --upstream http://127.0.0.1:30000 --model moonshotai/Kimi-K2.5
  truetoken serve --upstream https://openrouter.ai/api/v1 --served-model moonshotai/kimi-k2.5
  TRUETOKEN_UPSTREAM=http://127.0.0.1:30000 truetoken serve --host 0.0.0.0 --log-format json")]
pub(crate) struct Args {
    /// A TOML file of several models to serve, each with its own upstream, names and defaults
    #[arg(long, value_name = "FILE", conflicts_with_all = flags_of_one_model())]
    config: Option<PathBuf>,

    /// A TOML file of the clients' keys, as name = "key". A change to it takes effect without a restart
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// The most tries for one turn, the first included
    #[arg(long, value_name = "N", default_value_t = Policy::default().attempts, value_parser = attempts)]
    attempts: NonZeroU32,

    /// In token mode, how long a turn waits for an upstream that broke off in the middle of it, to go on from the ids
    /// already sent. With 0, it fails at once
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds_or_none)]
    resume_timeout: Duration,

    /// When a turn of reasoning alone becomes content: stop, stop,length or never
    #[arg(long, value_name = "WHEN", default_value = "stop")]
    flush_reasoning: FlushReasoning,

    /// Stream a call's arguments, and an answer in a JSON format, as they are written. They then arrive unchecked,
    /// and a broken one is an error rather than tried again
    #[arg(long)]
    stream_arguments: bool,

    /// In token mode, let a marker that is spelled in a message become that marker, as the model's own tokenizer
    /// does. A file that an agent reads can then forge a turn
    #[arg(long)]
    reference_markers: bool,

    /// The longest silence in a stream before a keep-alive is sent
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    keep_alive: Duration,

    /// How long a client may send or read nothing before its connection is closed
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    client_timeout: Duration,

    /// About how much memory the requests in progress may take together. Past it, the largest get a 503
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    request_memory: usize,

    /// A path under /v1 to pass to the upstream, with its key, beside the inference routes. Repeat it, or separate
    /// several with commas
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    pass_route: Vec<PassRoute>,

    /// How long the turns in progress may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds_or_none)]
    drain_timeout: Duration,

    /// Keep recent turns in memory, prompts and replies included, and show them at /inspect to whoever has
    /// TRUETOKEN_INSPECT_KEY
    #[arg(long)]
    inspect: bool,

    /// About how much memory --inspect may keep turns in. Past it, the oldest are forgotten
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    inspect_memory: usize,

    /// How the log is written: for people, or as one JSON object a line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,

    #[command(flatten)]
    upstream: UpstreamArgs,
}

fn flags_of_one_model() -> Vec<clap::Id> {
    let command = UpstreamArgs::augment_args(clap::Command::default());
    command.get_arguments().map(|flag| flag.get_id().clone()).collect()
}

fn attempts(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "give a whole number of at least 1, which means no retries")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::parse_size(text).ok().filter(|&bytes| bytes >= 1_000_000);
    bytes
        .map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
        .ok_or("give a size of at least 1MB, such as 2GiB")
}

/// Gives the exit status.
pub(crate) async fn run(args: Args) -> Result<u8> {
    let entries = args.entries()?;
    let recorders: Vec<_> = entries.iter().map(|entry| entry.args.recorder()).collect();
    let has_unsaved_work = entries.iter().any(|entry| entry.args.capture.is_some());
    let settings = args.settings(recorders.clone())?;

    // Before the model is fetched, so that a port in use shows at once.
    let listener = listener::bind(&args.host, args.port).await.with_context(|| {
        format!("cannot listen on {} port {}; choose another --host or --port", args.host, args.port)
    })?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && settings.keys.is_none() {
        tracing::warn!(
            "anyone who can reach {address} can use the model; set TRUETOKEN_API_KEY to ask for a key"
        );
    }
    if args.inspect {
        tracing::info!("keeping recent turns for the inspector, at http://{address}/inspect");
    }

    let mut models = Vec::new();
    for (entry, recorder) in entries.into_iter().zip(&recorders) {
        let mut served = entry.args.start(entry.endpoint, args.policy(), recorder).await?;
        served.naming = entry.naming;
        models.push(served);
    }
    let lifecycle = Lifecycle { address, drain_timeout: args.drain_timeout, has_unsaved_work };
    Ok(lifecycle.run(|drain| truetoken_gateway::serve(listener, settings, models, drain.map(drop))).await?)
}

impl Args {
    /// The models to serve: the config file's, or the one that the flags give.
    fn entries(&self) -> Result<Vec<Entry>> {
        if let Some(path) = &self.config {
            return config::read(path);
        }
        let args = self.upstream.clone();
        let endpoint = args.upstream.as_deref().map(|url| args.model.endpoint(url)).transpose()?;
        Ok(vec![Entry { naming: None, endpoint, args }])
    }

    fn policy(&self) -> Policy {
        let mut policy = Policy::default();
        policy.attempts = self.attempts;
        policy.resume_timeout = self.resume_timeout;
        policy.flush_reasoning = self.flush_reasoning;
        policy.stream_arguments = self.stream_arguments;
        policy.quoting = if self.reference_markers { Quoting::Reference } else { Quoting::Guarded };
        policy
    }

    fn settings(&self, recorders: Vec<Recorder>) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.keys = keys::start(self.keys.as_deref())?;
        if self.inspect {
            settings.inspector = Some(inspector::start(self.inspect_memory, settings.keys.as_ref())?);
        }
        settings.keep_alive = self.keep_alive;
        settings.client_timeout = self.client_timeout;
        settings.request_memory = self.request_memory;
        settings.pass_routes.clone_from(&self.pass_route);
        settings.counters = vec![
            OutsideCounter {
                name: "log_lines_dropped",
                help: "Lines that were lost because the log was not read",
                read: Box::new(logging::dropped_lines),
            },
            OutsideCounter {
                name: "capture_dropped",
                help: "Turns that were served and not captured",
                read: Box::new(move || recorders.iter().map(Recorder::unrecorded_turns).sum()),
            },
        ];
        Ok(settings)
    }
}
