//! The gateway's hold on its upstream, which may be absent at the start and may restart at any time.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use prometheus_client::metrics::gauge::Gauge;
use truetoken_turn::{Dialect, Driver, Error, ErrorKind};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const QUICKEST_RESTART: Duration = Duration::from_secs(2);

type Connecting = BoxFuture<'static, Result<Driver, Error>>;

pub(crate) struct Link {
    connect: Arc<dyn Fn() -> Connecting + Send + Sync>,
    state: Mutex<State>,
    is_up: Gauge,
}

#[derive(Default)]
struct State {
    /// The latest try, which all who need a driver meanwhile wait for together.
    latest: Option<Shared<Connecting>>,
    /// When the upstream was last seen to be the one that the driver was made for.
    confirmed: Option<Instant>,
}

impl Link {
    pub(crate) fn new(connect: impl Fn() -> Connecting + Send + Sync + 'static, is_up: Gauge) -> Self {
        Self { connect: Arc::new(connect), state: Mutex::default(), is_up }
    }

    /// The driver, connecting first if there is none or the upstream has changed.
    pub(crate) async fn driver(&self) -> Result<Driver, Error> {
        let connecting = {
            let mut state = self.state();
            match state.latest.as_ref().map(|latest| (latest, latest.peek())) {
                Some((latest, None)) => latest.clone(),
                Some((latest, Some(Ok(driver)))) if !may_have_changed(driver, state.confirmed) => {
                    latest.clone()
                }
                last => {
                    let connecting = self.start_connecting(last.and_then(|(_, outcome)| outcome.cloned()));
                    state.confirmed = Some(Instant::now());
                    state.latest.insert(connecting).clone()
                }
            }
        };
        connecting.await
    }

    fn start_connecting(&self, last: Option<Result<Driver, Error>>) -> Shared<Connecting> {
        let (connect, is_up) = (Arc::clone(&self.connect), self.is_up.clone());
        let connecting = async move {
            if let Some(Ok(driver)) = &last
                && let Some(server) = driver.server()
                && !server.has_changed().await
            {
                return Ok(driver.clone());
            }
            let outcome = connect().await;
            is_up.set(outcome.is_ok().into());
            // No prompt has been sent, so the server's words are safe to log.
            if let Err(error) = &outcome
                && last.and_then(Result::err).is_none_or(|last| last.kind != error.kind)
            {
                tracing::warn!("not connected: {error}");
            }
            outcome
        };
        let connecting = connecting.boxed().shared();
        // It may be fetching a tokenizer, and must go on if the client that began it leaves.
        tokio::spawn(connecting.clone());
        connecting
    }

    /// Takes note of how a request to the upstream went.
    pub(crate) fn observe(&self, error: Option<&Error>) {
        let Some(error) = error else {
            self.is_up.set(1);
            self.state().confirmed = Some(Instant::now());
            return;
        };
        if error.kind == ErrorKind::Unavailable {
            self.is_up.set(0);
        }
        let kinds = [ErrorKind::Unavailable, ErrorKind::Broken, ErrorKind::ContextOverflow];
        if kinds.contains(&error.kind) || error.status == Some(404) {
            self.state().confirmed = None;
        }
    }

    /// Tries until the upstream answers, so that the log shows how that went before any request comes.
    pub(crate) async fn wait_for_upstream(&self) -> Result<(), Error> {
        while let Err(error) = self.driver().await {
            match error.kind {
                ErrorKind::Misconfigured => return Err(error),
                // Trying a wrong key again and again could get the address banned.
                ErrorKind::Unauthorized => break,
                _ => {}
            }
            tokio::time::sleep(error.retry_after.unwrap_or_default().max(RETRY_INTERVAL)).await;
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A server of one's own can restart unseen with another model, whose ids would then be read as the old one's.
fn may_have_changed(driver: &Driver, confirmed: Option<Instant>) -> bool {
    match driver.server().map(|server| server.dialect) {
        None | Some(Dialect::OpenRouter | Dialect::Moonshot) => false,
        Some(dialect) => {
            confirmed.is_none_or(|when| dialect.has_token_mode() && when.elapsed() > QUICKEST_RESTART)
        }
    }
}
