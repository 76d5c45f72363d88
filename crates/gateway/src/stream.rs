//! Sends a turn as server-sent events, in whichever API's format.

use std::{convert::Infallible, pin::pin, time::Duration};

use async_stream::stream;
use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use truetoken_turn::Event;

use crate::{failure::Failure, observe::ObservedTurn};

/// Events that are ready together leave in one write, up to this size.
const BATCH_BYTES: usize = 16 << 10;

/// How an API encodes a stream. Each method appends whole server-sent events to `out`.
pub(crate) trait StreamEncoder: Send + 'static {
    /// What comes before the turn's first event. `prompt_tokens` is the prompt's length, if that is known so early.
    fn open(&mut self, prompt_tokens: Option<usize>, out: &mut String);

    fn encode(&mut self, event: Event, out: &mut String);

    /// Ends the stream in place of the last event.
    fn fail(&mut self, failure: &Failure, out: &mut String);

    /// Whether clients look for this failure in the stream, even where a status could tell it.
    fn reports_in_stream(&self, _failure: &Failure) -> bool {
        false
    }

    /// Shows that we are still here, while a call is held or a retry runs.
    fn keep_alive(&mut self, out: &mut String) {
        out.push_str(": keep-alive\n\n");
    }
}

/// An event or a failure. `None` stands for a silence that calls for a keep-alive.
type Next = Option<Result<Event, Failure>>;

/// Most refusals come at once, and clients act on a status better than on an event. So the status waits for
/// the first event, though no longer than a keep-alive would.
pub(crate) async fn first_event(turn: &mut ObservedTurn, keep_alive: Duration) -> Next {
    timeout(keep_alive, turn.next()).await.ok()
}

/// The stream of a turn that began with `first`.
pub(crate) fn respond(
    first: Next,
    mut turn: ObservedTurn,
    mut encoder: impl StreamEncoder,
    keep_alive: Duration,
) -> Result<Response, Failure> {
    let mut next = match first {
        Some(Err(failure)) if !encoder.reports_in_stream(&failure) => return Err(failure),
        first => first,
    };
    let body = stream! {
        let mut out = String::new();
        encoder.open(turn.log().prompt_tokens, &mut out);
        // One timer, set again only when it rings, costs less than one for each event.
        let mut timer = pin!(sleep(keep_alive));
        loop {
            let is_last = matches!(next, Some(Ok(Event::Done(_)) | Err(_)));
            match next {
                Some(Ok(event)) => encoder.encode(event, &mut out),
                Some(Err(failure)) => encoder.fail(&failure, &mut out),
                None => encoder.keep_alive(&mut out),
            }
            if is_last {
                break;
            }
            if out.len() < BATCH_BYTES && let Some(ready) = turn.next().now_or_never() {
                next = Some(ready);
                continue;
            }
            yield Ok::<_, Infallible>(std::mem::take(&mut out));
            let silent_since = Instant::now();
            next = loop {
                tokio::select! {
                    biased;
                    event = turn.next() => break Some(event),
                    () = &mut timer => match keep_alive.checked_sub(silent_since.elapsed()) {
                        Some(left) => timer.set(sleep(left)),
                        None => break None,
                    },
                }
            };
        }
        // Counted before the client can see the end.
        drop(turn);
        yield Ok(out);
    };
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        // nginx would otherwise hold the events back.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}
