//! Asks a busy or failing hub again, after the wait that it names.

use std::time::{Duration, SystemTime};

use reqwest::{
    RequestBuilder, Response, StatusCode,
    header::{HeaderMap, RETRY_AFTER},
};

const MAX_RETRIES: u32 = 4;
/// Doubles with each retry, where the hub names no wait.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
/// The hub counts its rate limits over five minutes.
const MAX_WAIT: Duration = Duration::from_secs(305);

#[derive(Clone, Copy)]
pub(super) enum Retries {
    None,
    Patient,
}

/// The first reply that is neither a 429 nor a 5xx, or else the last.
pub(super) async fn send(request: RequestBuilder, retries: Retries) -> reqwest::Result<Response> {
    let limit = match retries {
        Retries::None => 0,
        Retries::Patient => MAX_RETRIES,
    };
    let mut retried = 0;
    loop {
        let attempt = request.try_clone().expect("a GET has no body");
        // Errors lose their URL, since the hub redirects to a signed one.
        let response = attempt.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        let is_transient = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
        let backoff = FIRST_BACKOFF * 2_u32.pow(retried);
        let wait = named_wait(response.headers(), SystemTime::now()).unwrap_or(backoff);
        if !is_transient || retried == limit || wait > MAX_WAIT {
            return Ok(response);
        }
        tracing::warn!("the hub answered {status}; trying again in {wait:.0?}");
        tokio::time::sleep(wait).await;
        retried += 1;
    }
}

/// From `Retry-After`, in seconds or as a date, or from the hub's `RateLimit: "api";r=0;t=55`, where `r` requests
/// remain for the next `t` seconds.
fn named_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    if let Some(value) = headers.get(RETRY_AFTER) {
        let value = value.to_str().ok()?.trim();
        if let Ok(seconds) = value.parse() {
            return Some(Duration::from_secs(seconds));
        }
        let date = httpdate::parse_http_date(value).ok()?;
        return Some(date.duration_since(now).unwrap_or_default());
    }
    let fields: Vec<_> = headers.get("ratelimit")?.to_str().ok()?.split(';').map(str::trim).collect();
    if !fields.contains(&"r=0") {
        return None;
    }
    let seconds = fields.iter().find_map(|field| field.strip_prefix("t="))?;
    seconds.parse().ok().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_read_in_each_of_its_forms() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        for (name, value, seconds) in [
            ("retry-after", "7", Some(7)),
            ("retry-after", "Sun, 06 Nov 1994 08:50:00 GMT", Some(23)),
            ("retry-after", "Sun, 06 Nov 1994 08:00:00 GMT", Some(0)),
            ("retry-after", "soon", None),
            ("ratelimit", r#""api";r=0;t=55"#, Some(55)),
            ("ratelimit", r#""api";r=499;t=55"#, None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(name, value.parse().unwrap());
            assert_eq!(named_wait(&headers, now), seconds.map(Duration::from_secs), "{name}: {value}");
        }
    }
}
