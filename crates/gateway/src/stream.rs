//! Sends a turn as server-sent events, in whichever API's words.

use std::{convert::Infallible, time::Duration};

use async_stream::stream;
use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use tokio::time::timeout;

use crate::{
    failure::Failure,
    turn::{Step, Turn},
};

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
        next => next,
    };
    let body = stream! {
        let mut events = String::new();
        wording.open(&mut events);
        loop {
            let is_last = matches!(next, Ok(Ok(Step::Done(_)) | Err(_)));
            match next {
                Ok(Ok(step)) => wording.step(step, &mut events),
                Ok(Err(failure)) => wording.fail(&failure, &mut events),
                Err(_silence) => wording.keep_alive(&mut events),
            }
            if is_last {
                break;
            }
            yield Ok::<_, Infallible>(std::mem::take(&mut events));
            next = timeout(keep_alive, turn.next()).await;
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
