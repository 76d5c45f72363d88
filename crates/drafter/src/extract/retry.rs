//! Asks a server again after a failure that may pass.

use std::time::Duration;

use truetoken_turn::{self as turn, Dialect, Endpoint, ErrorKind, Server};

use crate::error::Result;

/// Each wait is twice the one before.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// About ten minutes, in which even a large model's server restarts.
const RETRIES_IN_AN_OUTAGE: u32 = 26;
/// A request that breaks may well break every time.
const RETRIES_OF_A_BROKEN_REQUEST: u32 = 3;

/// [`Server::detect`], which waits for a server that answers that it is busy or loading.
pub async fn detect_server(endpoint: Endpoint, dialect: Option<Dialect>) -> Result<Server> {
    // An address at which nothing answers is more likely mistyped than down.
    let retries = |error: &turn::Error| if error.status.is_some() { retries_after(error) } else { 0 };
    Ok(retrying(|| Server::detect(endpoint.clone(), dialect), retries).await?)
}

/// How often a request that fails in this way is sent again.
pub(super) fn retries_after(error: &turn::Error) -> u32 {
    match error.kind {
        ErrorKind::Overloaded | ErrorKind::Unavailable => RETRIES_IN_AN_OUTAGE,
        // A whole reply in an unknown form would come again.
        ErrorKind::Broken if error.status == Some(200) => 0,
        ErrorKind::Broken | ErrorKind::Stalled => RETRIES_OF_A_BROKEN_REQUEST,
        _ => 0,
    }
}

pub(super) async fn retrying<T, F: Future<Output = Result<T, turn::Error>>>(
    request: impl Fn() -> F,
    retries: impl Fn(&turn::Error) -> u32,
) -> Result<T, turn::Error> {
    let mut backoff = FIRST_WAIT;
    let mut failures = 0;
    loop {
        let error = match request().await {
            Err(error) if failures < retries(&error) => error,
            outcome => return outcome,
        };
        let wait = backoff.max(error.retry_after.unwrap_or_default().min(MAX_RETRY_AFTER));
        tracing::warn!("the upstream failed ({}); asking again in {wait:?}", error.kind.name());
        tokio::time::sleep(wait).await;
        backoff = MAX_WAIT.min(2 * backoff);
        failures += 1;
    }
}
