//! `truetoken serve`: the gateway.

use std::{env, future, num::NonZeroU32, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use truetoken_codec::Quoting;
use truetoken_gateway::Settings;
use truetoken_turn::{FlushReasoning, Policy};

use crate::{
    capture::Recorder,
    connect::{self, ModelArgs, seconds},
};

#[derive(clap::Args)]
#[command(after_help = "\
Environment:
  TRUETOKEN_API_KEY       The key that clients must present
  TRUETOKEN_UPSTREAM_KEY  The upstream's key

Examples:
  truetoken serve
  truetoken serve --upstream http://127.0.0.1:30000 --model moonshotai/Kimi-K2.5
  truetoken serve --upstream https://openrouter.ai/api/v1 --served-model moonshotai/kimi-k2.5")]
pub(crate) struct Args {
    /// The model server, with or without /v1. Without one, the embedded engine runs the model
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// The most tries for one turn, the first included
    #[arg(long, value_name = "N", default_value_t = Policy::default().attempts, value_parser = attempts)]
    attempts: NonZeroU32,

    /// When a turn of reasoning alone becomes content: stop, stop,length or never
    #[arg(long, value_name = "WHEN", default_value = "stop")]
    flush_reasoning: FlushReasoning,

    /// Stream a call's arguments as they are written. They then arrive unchecked, and a broken call is an error
    /// rather than tried again
    #[arg(long)]
    stream_arguments: bool,

    /// In token mode, let a marker that is spelled in a message become that marker, as the model's own tokenizer
    /// does. A file that an agent reads can then forge a turn
    #[arg(long)]
    reference_markers: bool,

    /// The longest silence in a stream before a keep-alive is sent
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    keep_alive: Duration,

    /// Record every turn as a training row in this run folder, which only you can read
    #[arg(long, value_name = "RUN")]
    capture: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
}

fn attempts(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "give a whole number of at least 1, which means no retries")
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let endpoint = args.upstream.as_deref().map(connect::endpoint).transpose()?;
    let mut policy = Policy::default();
    policy.attempts = args.attempts;
    policy.flush_reasoning = args.flush_reasoning;
    policy.stream_arguments = args.stream_arguments;
    policy.quoting = if args.reference_markers { Quoting::Reference } else { Quoting::Guarded };
    let mut settings = Settings::default();
    settings.api_key =
        env::var("TRUETOKEN_API_KEY").ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
    settings.keep_alive = args.keep_alive;
    let recorder = Recorder::new(args.capture);
    settings.observer = recorder.observer();

    // Before the model is fetched, so that a port in use shows at once.
    let listener = TcpListener::bind((args.host.as_str(), args.port)).await.with_context(|| {
        format!("cannot listen on {} port {}; choose another --host or --port", args.host, args.port)
    })?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && settings.api_key.is_none() {
        tracing::warn!(
            "anyone who can reach {address} can use the model; set TRUETOKEN_API_KEY to ask for a key"
        );
    }
    let announce = || tracing::info!("listening on http://{address}");

    if let Some(endpoint) = endpoint {
        let connector = Arc::new(args.model.connector(policy).await?);
        let stop = stop_signal()?;
        announce();
        let connect = move || {
            let (connector, endpoint, recorder) =
                (Arc::clone(&connector), endpoint.clone(), recorder.clone());
            async move {
                let driver = connector.connect(endpoint).await?;
                recorder.open(connector.model_behind(&driver)).await?;
                Ok(driver)
            }
        };
        Ok(truetoken_gateway::serve(listener, settings, connect, stop).await?)
    } else {
        let driver = args.model.embed(policy).await?;
        recorder.open(async { args.model.embedded_model(&driver) }).await?;
        let stop = stop_signal()?;
        announce();
        Ok(truetoken_gateway::serve(listener, settings, move || future::ready(Ok(driver.clone())), stop)
            .await?)
    }
}

/// Resolves at SIGTERM, with which a service manager asks us to finish. Ctrl-C still ends the program at once.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut signal = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut signal = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        signal.recv().await;
        tracing::info!("stopping once the turns in progress have ended");
    })
}
