//! The id by which a request is known to its client, in the log, and upstream.

use std::sync::Arc;

use axum::{
    extract::Request,
    http::{HeaderMap, HeaderName, HeaderValue},
    middleware::Next,
    response::Response,
};
use truetoken_turn::fresh_id;

use crate::api;

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
/// Where Anthropic's SDKs look for it.
const MESSAGES_HEADER: HeaderName = HeaderName::from_static("request-id");
const MAX_BYTES: usize = 128;

/// Leaves a sound id in the request's headers, the client's own if it will do, and returns it in the response's.
pub(crate) async fn assign(mut request: Request, next: Next) -> Response {
    let given = request.headers().get(HEADER).filter(|id| is_sound(id.as_bytes())).cloned();
    let id = given.unwrap_or_else(|| fresh_id("req_").try_into().expect("letters and digits"));
    request.headers_mut().insert(HEADER, id.clone());
    let is_messages = api::is_messages(request.uri().path());
    let mut response = next.run(request).await;
    if is_messages {
        response.headers_mut().insert(MESSAGES_HEADER, id.clone());
    }
    response.headers_mut().insert(HEADER, id);
    response
}

/// The id that [`assign`] left in a request's headers.
pub(crate) fn of(headers: &HeaderMap) -> Arc<str> {
    headers.get(HEADER).map(HeaderValue::to_str).and_then(Result::ok).unwrap_or_default().into()
}

/// Whether an id can go as it is into a line of the log, or a server's file name.
fn is_sound(id: &[u8]) -> bool {
    (1..=MAX_BYTES).contains(&id.len())
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte))
}
