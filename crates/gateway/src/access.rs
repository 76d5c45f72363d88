//! Who may use the gateway.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::Response,
};

use crate::{Gateway, Key, Keys, api, failure::Failure, observe, request_id};

/// Endings that the public DNS does not give out, so that no stranger's page has such a name.
const LOCAL_DOMAINS: [&str; 6] = [".localhost", ".local", ".internal", ".lan", ".home.arpa", ".svc"];

/// Who is calling, as far as can be told: the key that they present, and the user that they name.
#[derive(Clone, Copy)]
pub(crate) struct Caller(u64);

impl Caller {
    pub(crate) fn identify(gateway: &Gateway, headers: &HeaderMap, user: Option<&str>) -> Self {
        // All of them, since a client may send a placeholder beside its real key.
        let keys: Vec<_> = presented_keys(headers).collect();
        Self(gateway.caller_hasher.hash_one((keys, user)))
    }

    /// The number under which what belongs to this caller is kept.
    pub(crate) fn id(self) -> u64 {
        self.0
    }
}

/// Lets in those with the key or, where there is none, all but foreign web pages.
pub(crate) async fn admit(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let verdict = match &gateway.settings.keys {
        Some(keys) => check_key(&gateway, keys, request.headers()),
        None => check_origin(&request),
    };
    if let Err(failure) = verdict {
        observe::log_refusal(&failure, &request_id::of(request.headers()), None);
        return api::refuse(request.uri().path(), &failure);
    }
    next.run(request).await
}

/// The name of the request's key, if it has one.
pub(crate) fn key_name(gateway: &Gateway, headers: &HeaderMap) -> Option<Arc<str>> {
    valid_key(gateway.settings.keys.as_ref()?, headers)?.name
}

fn valid_key(keys: &Keys, headers: &HeaderMap) -> Option<Key> {
    presented_keys(headers).find_map(|presented| keys.find(presented))
}

fn check_key(gateway: &Gateway, keys: &Keys, headers: &HeaderMap) -> Result<(), Failure> {
    if let Some(key) = valid_key(keys, headers) {
        if let Some(name) = &key.name {
            gateway.metrics.count_key_request(name);
        }
        return Ok(());
    }
    let message = "the API key is missing or wrong; send the gateway's TRUETOKEN_API_KEY, or one of its --keys, as \
                   `Authorization: Bearer KEY`";
    Err(Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

/// Any page that the user visits can make their browser send a request to a local port.
fn check_origin(request: &Request) -> Result<(), Failure> {
    let message = if request.headers().get(header::ORIGIN).is_some_and(is_foreign_page) {
        "a gateway without a key does not serve web pages from other hosts; set TRUETOKEN_API_KEY"
    } else if may_be_foreign_get(request) {
        "a gateway without a key does not pass on a GET that a web page could have sent; call it by its IP \
         address or a local name, or set TRUETOKEN_API_KEY"
    } else {
        return Ok(());
    };
    Err(Failure::new(StatusCode::FORBIDDEN, "foreign_origin", message))
}

fn presented_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(bearer_token);
    let anthropic_key = headers.get("x-api-key").map(HeaderValue::as_bytes);
    bearer.into_iter().chain(anthropic_key)
}

pub(crate) fn bearer_token(authorization: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = authorization.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
}

/// Desktop apps have schemes of their own, which no page can claim. A sandboxed page's origin is `null`.
fn is_foreign_page(origin: &HeaderValue) -> bool {
    let Ok(origin) = Uri::try_from(origin.as_bytes()) else { return true };
    let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    matches!(origin.scheme_str(), None | Some("http" | "https")) && !is_local
}

/// Browsers name no origin in a GET for a picture, or in one to the page's own host, which its owner can point at us
/// (DNS rebinding). The list of models is left open: clients read it under any name, and it makes nothing happen.
fn may_be_foreign_get(request: &Request) -> bool {
    let headers = request.headers();
    let lists_models = request.uri().path().split('/').nth(2) == Some("models");
    let is_embedded = headers.get("sec-fetch-site").is_some_and(|site| site == "cross-site");
    request.method().is_safe()
        && !lists_models
        && !headers.contains_key(header::ORIGIN)
        && (is_embedded || headers.get(header::HOST).is_some_and(is_public_name))
}

fn is_public_name(host: &HeaderValue) -> bool {
    let Ok(host) = Authority::try_from(host.as_bytes()) else { return true };
    let name = host.host().trim_matches(['[', ']']).to_ascii_lowercase();
    name.contains('.')
        && name.parse::<IpAddr>().is_err()
        && !LOCAL_DOMAINS.iter().any(|domain| name.ends_with(domain))
}
