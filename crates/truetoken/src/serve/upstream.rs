//! One model that the gateway serves: its flags, and the driver that they make.

use std::{future, path::PathBuf, sync::Arc};

use anyhow::Result;
use truetoken_gateway::Served;
use truetoken_turn::{Connection, Connector, Driver, Endpoint, Error, Policy, Replica};

use super::defaults::DefaultArgs;
use crate::{capture::Recorder, connect::ModelArgs};

/// The flags that a config file gives once for each model.
#[derive(Clone, clap::Args)]
pub(super) struct UpstreamArgs {
    /// The model server, with or without /v1. Without one, the embedded engine runs the model
    #[arg(long, value_name = "URL", display_order = 0)]
    pub(super) upstream: Option<String>,

    /// Record every turn as a training row in this run folder, which only you can read
    #[arg(long, value_name = "RUN")]
    pub(super) capture: Option<PathBuf>,

    /// Record no turn that would take the capture's rows and failures past this size, such as 50GB
    #[arg(long, value_name = "SIZE", requires = "capture", value_parser = max_disk)]
    capture_max_disk: Option<u64>,

    #[command(flatten)]
    pub(super) model: ModelArgs,

    #[command(flatten)]
    defaults: DefaultArgs,
}

fn max_disk(text: &str) -> Result<u64, &'static str> {
    // A bare number is bytes, which nobody means.
    parse_size::parse_size(text)
        .ok()
        .filter(|&bytes| bytes >= 10_000)
        .ok_or("give a size with its unit, such as 50GB")
}

impl UpstreamArgs {
    pub(super) fn recorder(&self) -> Recorder {
        Recorder::new(self.capture.clone(), self.capture_max_disk)
    }

    /// Fetches the model's files, or loads it into the embedded engine where there is no `endpoint`.
    pub(super) async fn start(
        &self,
        endpoint: Option<Endpoint>,
        mut policy: Policy,
        recorder: &Recorder,
    ) -> Result<Served> {
        let args = self.model.clone();
        let replica = match endpoint {
            Some(endpoint) => {
                let connector = args.connector().await?;
                let upstream = Arc::new(Upstream { args, connector, endpoint, recorder: recorder.clone() });
                Replica::new(move || Arc::clone(&upstream).connect())
            }
            None => embed(args, recorder).await?,
        };
        policy.defaults = self.defaults.clone().into();
        let mut served = Served::new(Driver::new(replica.into(), policy));
        served.observer = recorder.observer();
        Ok(served)
    }
}

/// What it takes to connect to the upstream, as often as it is replaced.
struct Upstream {
    args: ModelArgs,
    connector: Connector,
    endpoint: Endpoint,
    recorder: Recorder,
}

impl Upstream {
    async fn connect(self: Arc<Self>) -> Result<Arc<Connection>, Error> {
        let connection = Arc::new(self.connector.connect(self.endpoint.clone()).await?);
        let upstream = Arc::clone(&self);
        let connected = Arc::clone(&connection);
        self.recorder.open(move || Arc::clone(&upstream).recorded_model(Arc::clone(&connected))).await;
        Ok(connection)
    }

    async fn recorded_model(
        self: Arc<Self>,
        connection: Arc<Connection>,
    ) -> Result<truetoken_dataset::Model> {
        self.args.upstream_model(&self.connector, &connection).await
    }
}

async fn embed(args: ModelArgs, recorder: &Recorder) -> Result<Replica> {
    let connection = Arc::new(args.embed().await?);
    let embedded = Arc::clone(&connection);
    recorder.open(move || future::ready(args.embedded_model(&embedded))).await;
    Ok(Replica::fixed(connection))
}
