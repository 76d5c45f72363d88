//! Sends a turn as server-sent events, in whichever API's words.

use std::{convert::Infallible, pin::pin, time::Duration};

use async_stream::stream;
use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    failure::Failure,
    turn::{Step, Turn},
};

/// Events that are ready together leave in one write, up to this size.
const BATCH_BYTES: usize = 16 << 10;

/// How an API words a stream. Each method appends whole events.
pub(crate) trait Wording: Send + 'static {
    /// What comes before the turn's first step.
    fn open(&mut self, events: &mut String);

    fn step(&mut self, step: Step, events: &mut String);

    /// Ends the stream in place of the last step.
    fn fail(&mut self, failure: &Failure, events: &mut String);

    /// Whether clients look for this failure in the stream, even where a status could tell it.
    fn is_event(&self, _failure: &Failure) -> bool {
        false
    }

    /// Shows that we are still here, while a call is held or a retry runs.
    fn keep_alive(&mut self, events: &mut String) {
        events.push_str(": keep-alive\n\n");
    }
}

/// Most refusals come at once, and clients act on a status better than on an event. So the status waits for
/// the first step, though no longer than a keep-alive would.
pub(crate) async fn respond(
    mut turn: Turn,
    mut wording: impl Wording,
    keep_alive: Duration,
) -> Result<Response, Failure> {
    let mut next = match timeout(keep_alive, turn.next()).await {
        Ok(Err(failure)) if !wording.is_event(&failure) => return Err(failure),
        next => next.ok(),
    };
    let body = stream! {
        let mut events = String::new();
        wording.open(&mut events);
        // One timer, set again only when it rings, costs less than one for each step.
        let mut alarm = pin!(sleep(keep_alive));
        loop {
            let is_last = matches!(next, Some(Ok(Step::Done(_)) | Err(_)));
            match next {
                Some(Ok(step)) => wording.step(step, &mut events),
                Some(Err(failure)) => wording.fail(&failure, &mut events),
                None => wording.keep_alive(&mut events),
            }
            if is_last {
                break;
            }
            next = (events.len() < BATCH_BYTES).then(|| turn.next().now_or_never()).flatten();
            if next.is_some() {
                continue;
            }
            yield Ok::<_, Infallible>(std::mem::take(&mut events));
            let silent_since = Instant::now();
            next = loop {
                tokio::select! {
                    biased;
                    step = turn.next() => break Some(step),
                    () = &mut alarm => match keep_alive.checked_sub(silent_since.elapsed()) {
                        Some(left) => alarm.set(sleep(left)),
                        None => break None,
                    },
                }
            };
        }
        // Counted before the client can see the end.
        drop(turn);
        yield Ok(events);
    };
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        // nginx would otherwise hold the events back.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}
