//! Sorts servers' many ways of failing into our kinds of error.

use std::time::Duration;

use serde_json::Value;

use super::Endpoint;
use crate::{Error, ErrorKind};

/// The most characters of a server's own words that an error quotes. Some echo the whole request.
const LONGEST_QUOTE: usize = 1000;

/// How each server says that the prompt is too long, in lower case.
const OVERFLOW_PHRASES: [&str; 8] = [
    "maximum context length",
    "context_length_exceeded",
    "exceed_context_size_error",
    "model's context length",
    "exceeds the maximum allowed length",
    "exceeds the available context size",
    "input token length too long",
    "exceeded model token limit",
];

/// The error that a server reported in `report`. `status` is absent where it came inside a 200.
pub(crate) fn from_report(status: Option<u16>, retry_after: Option<Duration>, report: &Value) -> Error {
    // SGLang's errors under `/v1` are flat, and everyone else's are nested.
    let error = report.get("error").unwrap_or(report);
    let words = [error, &error["message"], &error["detail"]].into_iter().find_map(Value::as_str);
    let words: String =
        words.map_or_else(|| error.to_string(), Into::into).trim().chars().take(LONGEST_QUOTE).collect();
    let inner_status =
        [&error["code"], &error["status_code"]].into_iter().find_map(|code| code.as_u64()?.try_into().ok());
    let status = status.or(inner_status.filter(|code| (400..600).contains(code)));

    let labels = format!("{words} {} {} {}", error["type"], error["code"], error["metadata"]).to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| labels.contains(phrase));
    let kind = match status {
        None | Some(400 | 413) if says(&OVERFLOW_PHRASES) => ErrorKind::ContextOverflow,
        Some(401) => ErrorKind::Unauthorized,
        // OpenRouter reserves credit for requests in flight, and frees it when they end.
        Some(402) if retry_after.is_some() || says(&["in_flight_budget"]) => ErrorKind::Overloaded,
        Some(402) => ErrorKind::OutOfCredit,
        Some(429) if says(&["exceeded_current_quota", "insufficient_quota"]) => ErrorKind::OutOfCredit,
        Some(429 | 529) => ErrorKind::Overloaded,
        Some(503) if retry_after.is_some() || says(&["queue", "overloaded"]) => ErrorKind::Overloaded,
        Some(503) => ErrorKind::Unavailable,
        Some(408 | 504) => ErrorKind::Stalled,
        Some(400..500) => ErrorKind::Refused,
        _ => ErrorKind::Broken,
    };

    let mut message =
        status.map_or("the upstream failed".into(), |status| format!("the upstream answered {status}"));
    if !words.is_empty() {
        message += &format!(": {words}");
    }
    if kind == ErrorKind::Unauthorized {
        message += " (its key is read from TRUETOKEN_UPSTREAM_KEY)";
    } else if matches!(status, Some(300..400)) {
        message += " (give the URL that it redirects to)";
    }
    Error {
        kind,
        message,
        param: error["param"].as_str().map(Into::into),
        status,
        retry_after,
        quotes_server: true,
    }
}

pub(super) fn from_transport(error: &reqwest::Error, endpoint: &Endpoint) -> Error {
    let cause = root_cause(error);
    if error.is_connect() {
        // This is how TLS reads the answer of a server that speaks plain HTTP.
        let advice = if cause.contains("InvalidContentType") {
            "try http://"
        } else {
            "check that it is running there"
        };
        let message = format!("cannot reach the upstream at {endpoint}: {cause}; {advice}");
        Error::new(ErrorKind::Unavailable, message)
    } else {
        Error::broken(format!("the upstream at {endpoint} broke off: {cause}; try again, and see its log"))
    }
}

pub(super) fn stalled(silence: Duration) -> Error {
    let message =
        format!("the upstream stalled: it sent nothing for {silence:?}; try again, and see its log");
    Error::new(ErrorKind::Stalled, message)
}

pub(super) fn root_cause(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
