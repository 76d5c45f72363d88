//! Reads a request's body, and the fields of its JSON with errors that name them.

use std::{ops::RangeInclusive, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::StreamExt;
use memchr::memchr2;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout};

use crate::{Gateway, budget::Share, failure::Failure};

/// Room for a full context and dozens of images.
const MAX_BODY_BYTES: usize = 64 << 20;
/// About as many as the longest context has tokens. Two bytes of JSON can make a value that takes hundreds.
const MAX_VALUES: usize = 1_000_000;
/// In bytes a second. Without it, a byte now and then would keep a turn's place for ever.
const SLOWEST_UPLOAD: u64 = 16 << 10;

/// The body, and the memory that it has taken from the gateway's budget.
pub(crate) async fn read(gateway: &Gateway, body: Body) -> Result<(Vec<u8>, Share), Failure> {
    let too_large = || too_large(format!("is larger than {} MiB", MAX_BODY_BYTES >> 20));
    let cut_off = |_| {
        Failure::new(StatusCode::BAD_REQUEST, "invalid_request", "the request was cut off; send it again")
    };
    let too_slow = |_| {
        Failure::new(
            StatusCode::REQUEST_TIMEOUT,
            "request_timeout",
            "the request came too slowly; send it again",
        )
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut length, began) = (body.into_data_stream(), 0, Instant::now());
    let mut kept = Ok((Vec::new(), gateway.budget.share()));
    loop {
        let behind =
            began.elapsed().saturating_sub(Duration::from_millis(length as u64 * 1000 / SLOWEST_UPLOAD));
        let patience = gateway.settings.client_timeout.saturating_sub(behind);
        let Some(chunk) = timeout(patience, chunks.next()).await.map_err(too_slow)? else { return kept };
        let chunk = chunk.map_err(cut_off)?;
        length += chunk.len();
        if length > MAX_BODY_BYTES {
            return Err(too_large());
        }
        // A body without room is still read to its end, since a client that is still sending would miss the refusal.
        kept = kept.and_then(|(mut bytes, mut share)| {
            share.add_text(chunk.len())?;
            bytes.extend_from_slice(&chunk);
            Ok((bytes, share))
        });
    }
}

/// Reads a JSON object with `translate`, on a thread where a large one holds up no stream.
pub(crate) async fn read_json<T: Send + 'static>(
    gateway: &Gateway,
    body: Body,
    translate: fn(Fields) -> Result<T, Failure>,
) -> Result<(T, Share), Failure> {
    let (mut bytes, mut share) = read(gateway, body).await?;
    let parse = move || {
        let values = survey(&mut bytes);
        if values > MAX_VALUES {
            return Err(too_large(format!("has over {MAX_VALUES} JSON values")));
        }
        share.add_values(values)?;
        // Windows editors begin a file with a byte order mark, and `curl -d @file` sends it.
        let json = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        drop(bytes);
        let wrong = |problem| {
            Failure::new(StatusCode::BAD_REQUEST, "invalid_request", format!("the body is {problem}"))
        };
        match json.map_err(|error| wrong(format!("not valid JSON: {error}")))? {
            Value::Object(fields) => Ok((translate(Fields::new(fields))?, share)),
            _ => Err(wrong("not a JSON object".into())),
        }
    };
    let crashed = |_| {
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "reading the request failed; see the log")
    };
    tokio::task::spawn_blocking(parse).await.map_err(crashed)?
}

fn too_large(problem: String) -> Failure {
    Failure::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        "request_too_large",
        format!("the request {problem}; shorten it"),
    )
}

/// Mends the strings in `json`, and counts its values before any is built. Those in a call's `arguments` count
/// too, since most templates get them parsed.
fn survey(json: &mut [u8]) -> usize {
    let opens_value = |byte: &&u8| matches!(byte, b',' | b'[' | b'{');
    let (mut values, mut at, mut may_be_arguments) = (0, 0, false);
    while let Some(byte) = json.get(at) {
        values += usize::from(opens_value(&byte));
        at += 1;
        if *byte == b'"' {
            let end = mend_string(json, at);
            let string = &json[at..end];
            let is_key = json.get(end + 1..).is_some_and(|rest| rest.trim_ascii_start().starts_with(b":"));
            if may_be_arguments && !is_key {
                values += string.iter().filter(opens_value).count();
            }
            // A key can be spelled with escapes.
            may_be_arguments = is_key && (string == b"arguments" || string.contains(&b'\\'));
            at = end + 1;
        }
    }
    values
}

/// Returns where the string ends whose text begins `at`.
///
/// JavaScript agents cut a tool's output in the middle of an emoji, and the half stays in every later request. JSON
/// can spell it and text cannot hold it, so it becomes U+FFFD, as in Kimi's own tokenizer.
fn mend_string(json: &mut [u8], mut at: usize) -> usize {
    let unit = |json: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(json.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    while let Some(distance) = json.get(at..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
        at += distance;
        match unit(json, at) {
            _ if json[at] == b'"' => return at,
            Some(0xD800..0xDC00) if matches!(unit(json, at + 6), Some(0xDC00..0xE000)) => at += 6,
            Some(0xD800..0xE000) => json[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
    json.len()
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
