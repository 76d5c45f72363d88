//! Decides whether a turn goes on after its server broke off, and waits for that server.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{Error, ErrorKind, Lease, Model};

const MOST_RESUMES: u32 = 8;
/// A request that brings its server down must not do so again and again.
const MOST_RESUMES_WITHOUT_PROGRESS: u32 = 2;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Resumer {
    lease: Lease,
    model: Arc<Model>,
    /// The longest wait for the server. Zero turns resuming off.
    patience: Duration,
    resumes: u32,
    without_progress: u32,
}

impl Resumer {
    pub(crate) fn new(lease: Lease, model: Arc<Model>, patience: Duration) -> Self {
        Self { lease, model, patience, resumes: 0, without_progress: 0 }
    }

    /// How often the turn has gone on after a break.
    pub(super) fn resumes(&self) -> u32 {
        self.resumes
    }

    /// Whether `error` is a break in the middle of a turn, rather than an answer to it or an outage before it.
    pub(super) fn is_break(&self, error: &Error, has_output: bool) -> bool {
        let is_under_way = has_output || self.resumes > 0;
        let is_break = match error.kind {
            ErrorKind::Broken => error.is_cut_off || (is_under_way && error.quotes_server),
            ErrorKind::Unavailable => is_under_way,
            _ => false,
        };
        is_break && !self.patience.is_zero() && self.model.server().is_some()
    }

    /// Waits until the server is up with the same weights. Gives back `error` if the turn must end with it.
    pub(super) async fn wait(&mut self, error: Error, has_progressed: bool) -> Result<(), Error> {
        self.without_progress = if has_progressed { 0 } else { self.without_progress + 1 };
        if self.resumes == MOST_RESUMES || self.without_progress > MOST_RESUMES_WITHOUT_PROGRESS {
            return Err(error);
        }
        let until_up = async {
            while self.lease.check_again().await.is_err() {
                sleep(POLL_INTERVAL).await;
            }
        };
        timeout(self.patience, until_up).await.map_err(|_| error)?;
        self.model.check_is_current()?;
        self.resumes += 1;
        Ok(())
    }
}
