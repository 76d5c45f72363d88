//! Reads a request's body, and the fields of its JSON with errors that name them.

use std::{ops::RangeInclusive, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::timeout;

use crate::failure::Failure;

/// Room for a full context and dozens of images.
const MAX_BODY_BYTES: usize = 64 << 20;
/// The longest pause in a body's upload.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(60);

pub(crate) async fn read(body: Body) -> Result<Bytes, Failure> {
    let too_large = || {
        let message = format!("the request is larger than {} MiB; shorten it", MAX_BODY_BYTES >> 20);
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    let cut_off =
        || Failure::new(StatusCode::BAD_REQUEST, "invalid_request", "the request was cut off; send it again");
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = timeout(UPLOAD_PATIENCE, chunks.next()).await.map_err(|_| cut_off())? {
        bytes.extend_from_slice(&chunk.map_err(|_| cut_off())?);
        if bytes.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
    }
    Ok(bytes.into())
}

/// Reads a JSON object with `translate`, on a thread where a large one holds up no stream.
pub(crate) async fn read_json<T: Send + 'static>(
    body: Body,
    translate: fn(Fields) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let bytes = read(body).await?;
    let parse = move || {
        // Windows editors begin a file with a byte order mark, and `curl -d @file` sends it.
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let json = &without_half_characters(json);
        let wrong = |problem| {
            Failure::new(StatusCode::BAD_REQUEST, "invalid_request", format!("the body is {problem}"))
        };
        match serde_json::from_slice(json).map_err(|error| wrong(format!("not valid JSON: {error}")))? {
            Value::Object(fields) => translate(Fields::new(fields)),
            _ => Err(wrong("not a JSON object".into())),
        }
    };
    let crashed = |_| {
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "reading the request failed; see the log")
    };
    tokio::task::spawn_blocking(parse).await.map_err(crashed)?
}

/// JavaScript agents cut a tool's output in the middle of an emoji, and the half stays in every later request. JSON
/// can spell it and text cannot hold it, so it becomes U+FFFD, as in Kimi's own tokenizer.
fn without_half_characters(json: &[u8]) -> Vec<u8> {
    let mut json = json.to_vec();
    let unit = |json: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(json.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(distance) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += distance;
        match (unit(&json, at), unit(&json, at + 6)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => at += 6,
            (Some(0xD800..0xE000), _) => json[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
    json
}

/// The fields of a request that have not been read yet. Null counts as absent.
pub(crate) struct Fields(pub(crate) Map<String, Value>);

impl Fields {
    fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    /// Removes a field, which must be what `expected` describes.
    pub(crate) fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, Failure> {
        let value = self.0.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|_| Failure::invalid(name, format!("must be {expected}")))
    }

    pub(crate) fn take_string(&mut self, name: &str) -> Result<Option<String>, Failure> {
        self.take(name, "a string")
    }

    /// Removes a string that must be there.
    pub(crate) fn require_string(&mut self, name: &str) -> Result<String, Failure> {
        self.take_string(name)?.ok_or_else(|| Failure::invalid(name, "must be a string"))
    }

    pub(crate) fn take_flag(&mut self, name: &str) -> Result<Option<bool>, Failure> {
        self.take(name, "true or false")
    }

    pub(crate) fn take_number(
        &mut self,
        name: &str,
        range: RangeInclusive<f64>,
    ) -> Result<Option<f64>, Failure> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        match self.take(name, &expected)? {
            Some(number) if !range.contains(&number) => {
                Err(Failure::invalid(name, format!("must be {expected}")))
            }
            number => Ok(number),
        }
    }

    /// Removes a list of at most `most` items. An absent one is empty.
    pub(crate) fn take_list(&mut self, name: &str, most: usize) -> Result<Vec<Value>, Failure> {
        match self.0.shift_remove(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) if items.len() <= most => Ok(items),
            Some(_) => Err(Failure::invalid(name, format!("must be a list of at most {most} items"))),
        }
    }

    /// Removes an object and reads it. Errors name their field from here.
    pub(crate) fn read_object<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(Fields) -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        self.0.shift_remove(name).map(|value| Self::descend(value, || name.into(), read)).transpose()
    }

    /// Removes a list of at most `most` objects, and reads each. Errors name their field from here.
    pub(crate) fn read_each(
        &mut self,
        name: &str,
        most: usize,
        mut read: impl FnMut(Fields) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut items = self.take_list(name, most)?.into_iter().enumerate();
        items.try_for_each(|(index, item)| Self::descend(item, || format!("{name}[{index}]"), &mut read))
    }

    fn descend<T>(
        value: Value,
        path: impl FnOnce() -> String,
        read: impl FnOnce(Fields) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        match value {
            Value::Object(fields) => read(Self::new(fields)).map_err(|failure| failure.within(&path())),
            _ => Err(Failure::invalid(path(), "must be an object")),
        }
    }
}
