//! Reads a response's body, in batches when we are behind.
//!
//! hyper hands over one HTTP chunk, which is one token, each time that its connection's task runs. Passing on each
//! alone would cost a write to the client for each, just when there is no time for it.

use std::{future::poll_fn, pin::Pin, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use reqwest::Response;
use tokio::time::{Instant, Sleep, sleep};

use super::failure;
use crate::Error;

const BATCH_BYTES: usize = 16 << 10;
/// No model samples a token so quickly, so a chunk that comes sooner was already waiting.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);

/// It reads only when asked, so a slow reader slows the upstream. Dropping it hangs up.
pub(super) struct Feed {
    response: Response,
    /// The longest silence.
    patience: Duration,
    /// One timer, set again only when it rings, costs less than one for each chunk.
    alarm: Pin<Box<Sleep>>,
    /// How the body ended, once the batch before that has been gathered.
    ending: Option<Result<(), Error>>,
}

impl Feed {
    pub(super) fn new(response: Response, patience: Duration) -> Self {
        Self { response, patience, alarm: Box::pin(sleep(patience)), ending: None }
    }

    /// What has arrived, or `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        if let Some(ending) = &self.ending {
            return ending.clone().map(|()| None);
        }
        let waiting_since = Instant::now();
        let Some(first) = self.wait_for_chunk(waiting_since).await? else { return Ok(None) };
        // Looking for more wakes another thread, which would double the cost of a stream that we keep up with.
        if waiting_since.elapsed() >= SHORTEST_PAUSE {
            return Ok(Some(first));
        }

        let mut batch = Vec::from(first);
        while batch.len() < BATCH_BYTES && self.ending.is_none() {
            let_others_run().await;
            match self.response.chunk().now_or_never() {
                Some(Ok(Some(chunk))) => batch.extend_from_slice(&chunk),
                Some(Ok(None)) => self.ending = Some(Ok(())),
                Some(Err(_)) => self.ending = Some(Err(Error::broke_off())),
                None => break,
            }
        }
        Ok(Some(batch.into()))
    }

    async fn wait_for_chunk(&mut self, waiting_since: Instant) -> Result<Option<Bytes>, Error> {
        loop {
            tokio::select! {
                biased;
                chunk = self.response.chunk() => return chunk.map_err(|_| Error::broke_off()),
                () = &mut self.alarm => {
                    let left = self.patience.checked_sub(waiting_since.elapsed());
                    self.alarm.set(sleep(left.ok_or_else(|| failure::stalled(self.patience))?));
                }
            }
        }
    }
}

/// Goes to the back of the queue. Unlike `yield_now`, it does not wait for the runtime to poll the sockets.
async fn let_others_run() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
