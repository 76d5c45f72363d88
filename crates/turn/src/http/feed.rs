//! Reads a response's body in batches.
//!
//! hyper hands over one HTTP chunk, which is one token, each time that its connection's task runs. Passing on each
//! alone would cost a write to the client for each, just when we are behind.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use reqwest::Response;
use tokio::{
    sync::mpsc,
    task::AbortHandle,
    time::{Instant, Sleep, sleep},
};

use super::failure;
use crate::Error;

const BATCH_BYTES: usize = 16 << 10;

/// It reads at most two batches ahead, so a slow reader still slows the upstream. Dropping it hangs up.
pub(super) struct Feed {
    batches: mpsc::Receiver<Result<Bytes, Error>>,
    reader: AbortHandle,
}

impl Feed {
    /// `patience` is the longest silence.
    pub(super) fn new(response: Response, patience: Duration) -> Self {
        let (sender, batches) = mpsc::channel(1);
        let reader = tokio::spawn(async move {
            if let Err(error) = read(response, patience, &sender).await {
                _ = sender.send(Err(error)).await;
            }
        });
        Self { batches, reader: reader.abort_handle() }
    }

    /// What has arrived, or `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        self.batches.recv().await.transpose()
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

async fn read(
    mut response: Response,
    patience: Duration,
    batches: &mpsc::Sender<Result<Bytes, Error>>,
) -> Result<(), Error> {
    let mut alarm = pin!(sleep(patience));
    loop {
        let mut next = Some(wait_for_chunk(&mut response, alarm.as_mut(), patience).await?);
        let mut batch = Vec::new();
        while let Some(Ok(Some(chunk))) = &next {
            batch.extend_from_slice(chunk);
            next = None;
            if batch.len() < BATCH_BYTES {
                let_others_run().await;
                next = response.chunk().now_or_never();
            }
        }
        if !batch.is_empty() {
            _ = batches.send(Ok(batch.into())).await;
        }
        match next {
            None => {}
            Some(Ok(_)) => return Ok(()),
            Some(Err(_)) => return Err(Error::broke_off()),
        }
    }
}

/// Fails if the response stalls. One `alarm`, set again only when it rings, costs less than a timer for each chunk.
async fn wait_for_chunk(
    response: &mut Response,
    mut alarm: Pin<&mut Sleep>,
    patience: Duration,
) -> Result<reqwest::Result<Option<Bytes>>, Error> {
    let waiting_since = Instant::now();
    loop {
        tokio::select! {
            biased;
            chunk = response.chunk() => return Ok(chunk),
            () = &mut alarm => {
                let left = patience.checked_sub(waiting_since.elapsed());
                alarm.set(sleep(left.ok_or_else(|| failure::stalled(patience))?));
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
