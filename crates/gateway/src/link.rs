//! The gateway's hold on its upstream, which may be absent at the start and may restart at any time.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use prometheus_client::metrics::gauge::Gauge;
use truetoken_turn::{Driver, Error, ErrorKind};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

type Connecting = BoxFuture<'static, Result<Driver, Error>>;

pub(crate) struct Link {
    connect: Box<dyn Fn() -> Connecting + Send + Sync>,
    /// The latest try, which all who need a driver meanwhile wait for together.
    latest: Mutex<Option<Shared<Connecting>>>,
    is_up: Gauge,
}

impl Link {
    pub(crate) fn new(connect: impl Fn() -> Connecting + Send + Sync + 'static, is_up: Gauge) -> Self {
        Self { connect: Box::new(connect), latest: Mutex::default(), is_up }
    }

    /// The driver, connecting first if there is none.
    pub(crate) async fn driver(&self) -> Result<Driver, Error> {
        let connecting = {
            let mut latest = self.latest();
            latest.take_if(|connecting| connecting.peek().is_some_and(Result::is_err));
            latest.get_or_insert_with(|| self.start_connecting()).clone()
        };
        connecting.await
    }

    fn start_connecting(&self) -> Shared<Connecting> {
        let (connect, is_up) = ((self.connect)(), self.is_up.clone());
        let connecting =
            connect.inspect(move |outcome| _ = is_up.set(outcome.is_ok().into())).boxed().shared();
        // It may be fetching a tokenizer, and must go on if the client that began it leaves.
        tokio::spawn(connecting.clone());
        connecting
    }

    /// Takes note of how a request to `driver`'s upstream went.
    pub(crate) fn observe(&self, driver: &Driver, error: Option<&Error>) {
        let kind = error.map(|error| error.kind);
        if matches!(kind, None | Some(ErrorKind::Unavailable)) {
            self.is_up.set(kind.is_none().into());
        }
        // A server of one's own that went away, or forgot its model, may now serve another with other ids.
        let may_have_changed =
            kind == Some(ErrorKind::Unavailable) || error.is_some_and(|error| error.status == Some(404));
        if may_have_changed && driver.server().is_some_and(|server| server.dialect.has_token_mode()) {
            self.latest().take_if(|connecting| connecting.peek().is_some());
        }
    }

    /// Tries until the upstream answers, so that the log shows how that went before any request comes.
    pub(crate) async fn wait_for_upstream(&self) -> Result<(), Error> {
        let mut last_kind = None;
        while let Err(error) = self.driver().await {
            match error.kind {
                ErrorKind::Misconfigured => return Err(error),
                // Trying a wrong key again and again could get the address banned.
                ErrorKind::Unauthorized => {
                    tracing::error!("{error}");
                    break;
                }
                kind if last_kind.replace(kind) != Some(kind) => {
                    tracing::warn!("waiting for the upstream: {error}")
                }
                _ => {}
            }
            tokio::time::sleep(error.retry_after.unwrap_or_default().max(RETRY_INTERVAL)).await;
        }
        Ok(())
    }

    fn latest(&self) -> MutexGuard<'_, Option<Shared<Connecting>>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
