//! Who may use the gateway.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, Uri, header},
    middleware::Next,
    response::Response,
};
use subtle::ConstantTimeEq;

use crate::{Gateway, api, failure::Failure, request_id};

/// Lets in those with the key or, where there is none, all but foreign web pages.
pub(crate) async fn admit(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let refusal = match &gateway.settings.api_key {
        Some(key) if !presented_keys(headers).any(|presented| presented.ct_eq(key.as_bytes()).into()) => {
            Failure::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the API key is missing or wrong; send the gateway's TRUETOKEN_API_KEY as `Authorization: Bearer KEY`",
            )
        }
        // Any page that the user visits can make their browser post to a local port.
        None if headers.get(header::ORIGIN).is_some_and(is_foreign_page) => Failure::new(
            StatusCode::FORBIDDEN,
            "foreign_origin",
            "a gateway without a key does not serve web pages from other hosts; set TRUETOKEN_API_KEY",
        ),
        _ => return next.run(request).await,
    };
    refusal.log(&request_id::of(headers), None);
    api::refuse(request.uri().path(), &refusal)
}

/// Who is calling, as far as can be told: the key that they present, and the user that they name.
pub(crate) fn caller(gateway: &Gateway, headers: &HeaderMap, user: Option<&str>) -> u64 {
    gateway.callers.hash_one((presented_keys(headers).next(), user))
}

fn presented_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}

/// Desktop apps have schemes of their own, which no page can claim. A sandboxed page's origin is `null`.
fn is_foreign_page(origin: &HeaderValue) -> bool {
    let Ok(origin) = Uri::try_from(origin.as_bytes()) else { return true };
    let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    matches!(origin.scheme_str(), None | Some("http" | "https")) && !is_local
}
