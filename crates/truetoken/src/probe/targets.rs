//! Turns the flags that name servers and models into targets.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::error::ErrorKind as Usage;
use tokio::time::Instant;
use truetoken_codec::{Codec, Family};
use truetoken_probe::Target;
use truetoken_turn::{Dialect, Endpoint, Error, ErrorKind, Server, retry_while};

use crate::{
    codec::family_parser,
    connect::{dialect_parser, key_in, seconds},
    hub::{self, Need},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Targets")]
pub(super) struct TargetArgs {
    /// The servers, with or without /v1
    #[arg(value_name = "URL", required = true)]
    urls: Vec<String>,

    /// The name that a server knows the model by, if it lists several. Repeat it to compare models
    #[arg(long, value_name = "NAME")]
    served_model: Vec<String>,

    /// The model's Hugging Face id or folder, to check the server's prompts and to tell the model's faults from
    /// its parser's. Only the tokenizer and template are read
    #[arg(long)]
    model: Option<String>,

    #[command(flatten)]
    revision: hub::RevisionFlag,

    /// The model's output format, if it is not recognised
    #[arg(long, value_parser = family_parser())]
    family: Option<Family>,

    /// The kind of server, if it is not recognised
    #[arg(long, value_parser = dialect_parser(), ignore_case = true)]
    dialect: Option<Dialect>,

    /// Wait for a server that is still starting, for half an hour or this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1800")]
    wait: Option<Duration>,

    /// How long a server may be silent in a stream. A reply that is not streamed may take ten times as long
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    stall_timeout: Duration,
}

impl TargetArgs {
    pub(super) async fn find(&self) -> Result<Vec<Target>> {
        let endpoints = self.endpoints()?;
        let files = match &self.model.as_ref().map(|model| self.revision.pin(model)) {
            Some(model) => Some((model.clone(), self.open(&hub::model_folder(model, Need::Codec).await?)?)),
            None => None,
        };
        let mut servers = Vec::new();
        for (endpoint, _) in &endpoints {
            servers.push(self.reach(endpoint).await?);
        }
        let mut targets = Target::pair(servers, &self.served_model)?;
        for target in &mut targets {
            let url = target.server.endpoint.to_string();
            let variable =
                endpoints.iter().find(|(endpoint, _)| endpoint.to_string() == url).map(|(_, name)| name);
            target.key_variable = variable.filter(|name| key_in(name).is_some()).cloned();
            target.family = self.family;
            target.compares_prompts = files.is_some();
            target.files = files.clone().or_else(|| self.local_files(target));
        }
        Ok(targets)
    }

    /// Each URL, with the variable that holds its key. One provider's key is never sent to another.
    fn endpoints(&self) -> Result<Vec<(Endpoint, String)>> {
        let mut endpoints = Vec::new();
        for (url, number) in self.urls.iter().zip(1..) {
            if url.parse::<f64>().is_ok() {
                let hint =
                    format!("{url} is no URL; write a port as 127.0.0.1:{url}, and a time as --wait={url}");
                return Err(usage_error(&hint).into());
            }
            let own = format!("{}_{number}", Endpoint::KEY_VARIABLE);
            let is_shared = key_in(&own).is_none() && host_of(url) == host_of(&self.urls[0]);
            let variable = if is_shared { Endpoint::KEY_VARIABLE.into() } else { own };
            // The error leaves the URL out, since it may hold a password.
            let endpoint = Endpoint::new(url, key_in(&variable).as_deref())
                .map_err(|error| usage_error(&error.message))?;
            endpoints.push((
                endpoint.with_stall_timeout(self.stall_timeout).with_key_variable(&variable),
                variable,
            ));
        }
        Ok(endpoints)
    }

    async fn reach(&self, endpoint: &Endpoint) -> Result<Server> {
        let deadline = self.wait.map(|wait| Instant::now() + wait);
        let mut has_waited = false;
        let reached = retry_while(
            || async { healthy_server(endpoint, self.dialect).await.map_err(without_retry_after) },
            |error| {
                let waits = may_pass(error) && deadline.is_some_and(|deadline| Instant::now() < deadline);
                if waits && !has_waited {
                    tracing::info!("waiting for {endpoint}");
                    has_waited = true;
                }
                waits
            },
        );
        let error = match reached.await {
            Ok(server) => return Ok(server),
            Err(error) => error,
        };
        let advice = match deadline {
            None if error.kind == ErrorKind::Unavailable => "; --wait waits for one that is still starting",
            Some(_) if may_pass(&error) => "; gave up waiting",
            _ => "",
        };
        let error = anyhow!("{}{advice}", truetoken_probe::Error::from(error));
        Err(error).with_context(|| format!("cannot probe {endpoint}"))
    }

    /// The files that the server loaded, if they are on this machine too.
    fn local_files(&self, target: &Target) -> Option<(String, Arc<Codec>)> {
        let listed = target.server.model(&target.model).filter(|_| target.is_self_hosted())?;
        let folder = listed.source.as_ref().filter(|source| Path::new(source).is_dir())?;
        Some((folder.clone(), self.open(Path::new(folder)).ok()?))
    }

    fn open(&self, folder: &Path) -> Result<Arc<Codec>> {
        Ok(Arc::new(tokio::task::block_in_place(|| Codec::open(folder, self.family))?))
    }
}

async fn healthy_server(endpoint: &Endpoint, dialect: Option<Dialect>) -> Result<Server, Error> {
    let server = Server::detect(endpoint.clone(), dialect).await?;
    server.check_health().await?;
    Ok(server)
}

/// A server's own idea of how long to wait could outlast `--wait`.
fn without_retry_after(mut error: Error) -> Error {
    error.retry_after = None;
    error
}

/// A proxy in front of a server that is down answers 502, and Docker's resets the connection.
fn may_pass(error: &Error) -> bool {
    use ErrorKind::{Broken, Overloaded, Stalled, Unavailable};
    error.status != Some(200) && matches!(error.kind, Unavailable | Overloaded | Stalled | Broken)
}

fn host_of(url: &str) -> Option<String> {
    Endpoint::new(url, None).ok()?.host()
}

fn usage_error(reason: &str) -> clap::Error {
    clap::Error::raw(Usage::ValueValidation, format!("{reason}\n"))
}
