//! Reads a response as a series of JSON values: one for a whole reply, and one for each event of a stream.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use reqwest::{
    Response, StatusCode, Url,
    header::{CONTENT_TYPE, HeaderName, RETRY_AFTER, SERVER},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Endpoint,
    events::{Decoder, Event},
    failure,
    feed::Feed,
};
use crate::{Error, ErrorKind};

/// The largest reply or event.
const MAX_REPLY_BYTES: usize = 64 << 20;
/// How long to wait for the end of a finished stream, without which its connection cannot be used again.
const CLOSING_GRACE: Duration = Duration::from_millis(50);

/// A response in progress. Dropping it hangs up, which stops the model.
pub(crate) struct Replies {
    url: Url,
    status: StatusCode,
    retry_after: Option<Duration>,
    /// The `Server` header, or nothing.
    pub(crate) software: String,
    body: Feed,
    /// Absent for a whole reply.
    decoder: Option<Decoder>,
    unread: Bytes,
    key: Option<Arc<str>>,
    key_variable: Arc<str>,
    is_over: bool,
    is_complete: bool,
    /// Where the body is copied as it is read, for a caller that wants it raw.
    pub(crate) transcript: Option<Vec<u8>>,
}

impl Replies {
    /// The content type outranks `stream`, which some servers ignore. Call [`Replies::accept`] next.
    pub(super) fn new(response: Response, stream: bool, patience: Duration, endpoint: &Endpoint) -> Self {
        let content_type = header(&response, CONTENT_TYPE);
        let is_stream = content_type.contains("event-stream") || (stream && !content_type.contains("json"));
        let seconds = header(&response, RETRY_AFTER).parse().ok();
        Self {
            url: response.url().clone(),
            status: response.status(),
            retry_after: seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
            software: header(&response, SERVER).into(),
            body: Feed::new(response, patience),
            decoder: is_stream.then(|| Decoder::with_limit(MAX_REPLY_BYTES)),
            unread: Bytes::new(),
            key: endpoint.key.clone(),
            key_variable: Arc::clone(&endpoint.key_variable),
            is_over: false,
            is_complete: false,
            transcript: None,
        }
    }

    /// Fails unless the status is a success.
    pub(crate) async fn accept(&mut self) -> Result<(), Error> {
        if self.status.is_success() { Ok(()) } else { Err(self.read_failure().await) }
    }

    /// The error in a response whose status is no success.
    pub(super) async fn read_failure(&mut self) -> Error {
        let status = self.status();
        let body = self.whole().await.unwrap_or_default();
        let mut error = self.reported_error(Some(status), &self.report(&body));
        if matches!(status, 404 | 405) || self.url.path().ends_with("/models") {
            error.message += &format!(" (at {})", self.url);
        }
        error
    }

    pub(crate) fn status(&self) -> u16 {
        self.status.as_u16()
    }

    pub(crate) fn is_stream(&self) -> bool {
        self.decoder.is_some()
    }

    /// The next value, or the error that the server sent in its place.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let Some(text) = self.next_text().await? else { return Ok(None) };
        // Quotes inside strings are escaped, so this spares nearly every event a second parse.
        if text.contains("\"error\"")
            && let report = self.report(&text)
            && (!report["error"].is_null() || report["object"] == "error")
        {
            return Err(self.reported_error(None, &report));
        }
        serde_json::from_str(&text).map(Some).map_err(|error| {
            let problem =
                if error.is_data() { "JSON of an unexpected shape" } else { "something that is not JSON" };
            let message = format!("{} sent {problem}; check that it is a model server's URL", self.url);
            Error { status: Some(self.status()), ..Error::broken(message) }
        })
    }

    /// Whether the server itself marked the end: with `[DONE]`, or by sending all of a whole reply.
    pub(crate) fn is_complete(&self) -> bool {
        self.is_complete
    }

    async fn next_text(&mut self) -> Result<Option<String>, Error> {
        while !self.is_over {
            let Some(decoder) = &mut self.decoder else {
                let body = self.whole().await?;
                self.is_over = true;
                self.is_complete = true;
                return Ok(Some(body).filter(|body| !body.trim().is_empty()));
            };
            match decoder.next(&mut self.unread) {
                Some(Event::Data(data)) if data.trim() == "[DONE]" => {
                    self.is_over = true;
                    self.is_complete = true;
                    let _ = timeout(CLOSING_GRACE, self.body.next()).await;
                }
                Some(Event::Data(data)) => return Ok(Some(data)),
                Some(Event::Error(data)) => {
                    return Err(self.reported_error(None, &self.report(&data)));
                }
                Some(Event::Damaged) => {
                    return Err(Error::broken(
                        "the upstream sent a damaged event; try again, and see its log",
                    ));
                }
                Some(Event::TooLarge) => return Err(too_large()),
                None => match self.chunk().await? {
                    Some(chunk) => self.unread = chunk,
                    None => self.is_over = true,
                },
            }
        }
        Ok(None)
    }

    /// A server's account of a failure, in JSON or not.
    fn report(&self, text: &str) -> Value {
        let text = without_key(text, self.key.as_deref());
        serde_json::from_str(&text).unwrap_or(Value::String(text))
    }

    /// `status` is absent where the report came inside a 200.
    fn reported_error(&self, status: Option<u16>, report: &Value) -> Error {
        let retry_after = self.retry_after.filter(|_| status.is_some());
        let mut error = failure::from_report(status, retry_after, report);
        if error.kind == ErrorKind::Unauthorized {
            error.message += &format!(" (its key is read from {})", self.key_variable);
        }
        error
    }

    pub(super) async fn whole(&mut self) -> Result<String, Error> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err(too_large());
            }
            body.extend_from_slice(&chunk);
        }
        Ok(String::from_utf8_lossy(&body).into_owned())
    }

    async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let chunk = self.body.next().await?;
        if let (Some(transcript), Some(chunk)) = (&mut self.transcript, &chunk) {
            if transcript.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err(too_large());
            }
            transcript.extend_from_slice(chunk);
        }
        Ok(chunk)
    }
}

fn header(response: &Response, name: HeaderName) -> &str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Some servers quote the key that they refuse, and our callers must not learn it.
pub(super) fn without_key(text: &str, key: Option<&str>) -> String {
    /// A shorter key is a placeholder such as `x`, whose removal would only garble the text.
    const SHORTEST_SECRET: usize = 6;
    match key {
        Some(key) if key.len() >= SHORTEST_SECRET => text.replace(key, "[key]"),
        _ => text.into(),
    }
}

fn too_large() -> Error {
    Error::broken(format!("the upstream sent a reply or event of over {} MiB", MAX_REPLY_BYTES >> 20))
}
