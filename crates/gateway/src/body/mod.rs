//! Reads a request's body, within the limits on its size, its pace and its memory.

mod fields;
mod scan;

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout};

pub(crate) use self::{
    fields::Fields,
    scan::{mend_and_count_values, without_byte_order_mark},
};
use crate::{Gateway, budget::Reservation, failure::Failure};

/// Room for a full context and dozens of images.
const MAX_BODY_BYTES: usize = 64 << 20;
/// About as many as the longest context has tokens. Two bytes of JSON can make a value that takes hundreds.
const MAX_VALUES: usize = 1_000_000;
/// Without it, a byte now and then would keep a turn's slot for ever.
const MIN_BYTES_PER_SECOND: u64 = 16 << 10;

/// A body, and the memory that it has taken from the gateway's budget.
pub(crate) struct Upload {
    pub(crate) bytes: Vec<u8>,
    pub(crate) memory: Reservation,
}

impl Upload {
    fn append(mut self, chunk: &[u8]) -> Result<Self, Failure> {
        self.memory.add_text(chunk.len())?;
        self.bytes.extend_from_slice(chunk);
        Ok(self)
    }
}

pub(crate) async fn read(gateway: &Gateway, body: Body) -> Result<Upload, Failure> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_many_bytes());
    }
    let began = Instant::now();
    let mut chunks = body.into_data_stream();
    let mut length = 0;
    let mut upload = Ok(Upload { bytes: Vec::new(), memory: gateway.budget.reserve() });
    loop {
        let time_earned = Duration::from_millis(length as u64 * 1000 / MIN_BYTES_PER_SECOND);
        let time_behind = began.elapsed().saturating_sub(time_earned);
        let time_left = gateway.settings.client_timeout.saturating_sub(time_behind);
        let chunk = match timeout(time_left, chunks.next()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(Some(Err(_))) => return Err(Failure::bad_request("the request was cut off; send it again")),
            Ok(None) => return upload,
            Err(_) => {
                let message = "the request came too slowly; send it again";
                return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
            }
        };
        length += chunk.len();
        if length > MAX_BODY_BYTES {
            return Err(too_many_bytes());
        }
        // A body without room is still read to its end, since a client that is still sending would miss the refusal.
        upload = upload.and_then(|upload| upload.append(&chunk));
    }
}

/// Reads a JSON object with `translate`. The reservation must be kept as long as the result.
pub(crate) async fn read_json<T: Send + 'static>(
    upload: Upload,
    translate: fn(Fields) -> Result<T, Failure>,
) -> Result<(T, Reservation), Failure> {
    let Upload { bytes, mut memory } = upload;
    parse_off_thread(move || {
        let fields = parse_object(bytes, &mut memory)?;
        Ok((translate(fields)?, memory))
    })
    .await
}

/// Runs `parse` on a thread where a large body holds up no stream.
pub(crate) async fn parse_off_thread<T: Send + 'static>(
    parse: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(parse).await.unwrap_or_else(|_| {
        let message = "reading the request failed; see the log";
        Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message))
    })
}

fn parse_object(mut json: Vec<u8>, memory: &mut Reservation) -> Result<Fields, Failure> {
    let values = mend_and_count_values(&mut json);
    if values > MAX_VALUES {
        return Err(Failure::too_large(format!("the request has over {MAX_VALUES} JSON values; shorten it")));
    }
    memory.add_values(values)?;
    parse_mended(&json)
}

/// Parses a body once more that has already passed the limits.
pub(crate) fn parse_again(mut json: Vec<u8>) -> Result<Fields, Failure> {
    mend_and_count_values(&mut json);
    parse_mended(&json)
}

fn parse_mended(json: &[u8]) -> Result<Fields, Failure> {
    match serde_json::from_slice(without_byte_order_mark(json)) {
        Ok(Value::Object(fields)) => Ok(Fields::new(fields)),
        Ok(_) => Err(Failure::bad_request("the body is not a JSON object")),
        Err(error) => Err(Failure::not_json(&error)),
    }
}

fn too_many_bytes() -> Failure {
    Failure::too_large(format!("the request is larger than {} MiB; shorten it", MAX_BODY_BYTES >> 20))
}
