//! Forwards the `/v1` routes that we have nothing to add to, such as embeddings.

use std::sync::Arc;

use axum::{
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, HeaderName, StatusCode, header},
    response::{IntoResponse, Response},
};
use reqwest::Url;

use crate::{Gateway, api, body, failure::Failure, request_id};

/// Past this, only an error's status is passed on.
const MAX_REPORT_BYTES: usize = 1 << 20;

/// The headers that describe a body. The client's key, and all that concerns one hop, stay behind.
const FORWARDED: [HeaderName; 7] = [
    header::ACCEPT,
    header::CONTENT_DISPOSITION,
    header::CONTENT_ENCODING,
    header::CONTENT_TYPE,
    header::RETRY_AFTER,
    HeaderName::from_static("anthropic-version"),
    HeaderName::from_static("openai-beta"),
];

pub(crate) async fn forward(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    try_forward(&gateway, request).await.unwrap_or_else(|failure| api::refuse(&path, &failure))
}

async fn try_forward(gateway: &Gateway, request: Request) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    let not_found = |reason| {
        Failure::new(
            StatusCode::NOT_FOUND,
            "unknown_route",
            format!("there is no route {}{reason}", head.uri.path()),
        )
    };
    let driver = gateway.link.driver().await?;
    let endpoint = &driver.server().ok_or_else(|| not_found(", and no upstream to pass it to"))?.endpoint;
    let route = head.uri.path_and_query().map_or("", |route| route.as_str());
    // `..` would lead to the server's administrative routes, with our key.
    if !Url::parse(&endpoint.url(route)).is_ok_and(|url| url.as_str().starts_with(&endpoint.url("/v1/"))) {
        return Err(not_found(""));
    }

    let endpoint = endpoint.on_behalf_of(Some(request_id::of(&head.headers)));
    let request = endpoint.request(head.method.clone(), route).headers(forwarded(&head.headers));
    let (body, _memory) = body::read(gateway, body).await?;
    let sent = endpoint.send(request.body(body)).await;
    let response = sent.inspect_err(|error| gateway.link.observe(Some(error)))?;
    let (status, headers) = (response.status(), forwarded(response.headers()));
    let body = Body::from_stream(endpoint.body(response));
    if status.is_success() {
        return Ok((status, headers, body).into_response());
    }
    // Some servers quote the key that they refuse.
    let report = to_bytes(body, MAX_REPORT_BYTES).await.unwrap_or_default();
    Ok((status, headers, endpoint.without_key(&String::from_utf8_lossy(&report))).into_response())
}

fn forwarded(headers: &HeaderMap) -> HeaderMap {
    FORWARDED.into_iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}
