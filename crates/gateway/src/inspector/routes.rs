//! `/inspect`: the page, which holds nothing private, and the data that it fetches with the inspector's key.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::{HeaderName, HeaderValue, StatusCode, Uri, header},
    middleware::{self, Next},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use reqwest::Url;
use subtle::ConstantTimeEq;

use super::{Inspector, list, saved, store::Store, turn::Turn, view};
use crate::{Gateway, access, api, failure::Failure, observe, request_id};

const HTML: &str = "text/html; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";

/// The page's files, each with its path and its type.
const FILES: [(&str, &str, &str); 14] = [
    ("/inspect", HTML, include_str!("page/index.html")),
    ("/inspect/style.css", STYLE, include_str!("page/style.css")),
    ("/inspect/api.js", SCRIPT, include_str!("page/api.js")),
    ("/inspect/app.js", SCRIPT, include_str!("page/app.js")),
    ("/inspect/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/inspect/list.js", SCRIPT, include_str!("page/list.js")),
    ("/inspect/output.js", SCRIPT, include_str!("page/output.js")),
    ("/inspect/prompt.js", SCRIPT, include_str!("page/prompt.js")),
    ("/inspect/request.js", SCRIPT, include_str!("page/request.js")),
    ("/inspect/route.js", SCRIPT, include_str!("page/route.js")),
    ("/inspect/session.js", SCRIPT, include_str!("page/session.js")),
    ("/inspect/timeline.js", SCRIPT, include_str!("page/timeline.js")),
    ("/inspect/tokens.js", SCRIPT, include_str!("page/tokens.js")),
    ("/inspect/turn.js", SCRIPT, include_str!("page/turn.js")),
];

/// The page never makes markup of a string. Should that change, a browser still runs and fetches nothing foreign.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const PRIVATE_HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    (header::CACHE_CONTROL, "no-store"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
];

pub(crate) fn router(gateway: &Arc<Gateway>) -> Router<Arc<Gateway>> {
    let Some(inspector) = &gateway.inspector else {
        return Router::new().route("/inspect", get(is_off));
    };
    let mut router = Router::new()
        .route("/inspect/api/turns", get(turns))
        .route("/inspect/api/turns/{number}/{part}", get(part_of_turn))
        .route_layer(middleware::from_fn_with_state(Arc::clone(gateway), admit))
        // The page's links are relative, so that a proxy can serve it under any path.
        .route("/inspect/", get(Redirect::temporary("../inspect")));
    for (path, content_type, text) in FILES {
        router = router.route(path, get(([(header::CONTENT_TYPE, content_type)], text)));
    }
    router.route_layer(middleware::map_response(keep_private)).with_state(Arc::clone(inspector))
}

async fn is_off(uri: Uri) -> Response {
    let message = "the turn inspector is off; start the gateway with --inspect and TRUETOKEN_INSPECT_KEY";
    api::refuse(uri.path(), &Failure::unknown_route(message))
}

async fn keep_private(mut response: Response) -> Response {
    for (name, value) in PRIVATE_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn admit(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let Err(message) = check_key(&gateway, &request) else { return next.run(request).await };
    let failure = Failure::new(StatusCode::UNAUTHORIZED, "invalid_inspect_key", message);
    observe::log_refusal(&failure, &request_id::of(request.headers()), None);
    refuse(&failure)
}

fn check_key(gateway: &Gateway, request: &Request) -> Result<(), &'static str> {
    let presented = request.headers().get(header::AUTHORIZATION).and_then(access::bearer_token);
    let is_right =
        |key: &&[u8]| gateway.inspector.as_ref().is_some_and(|ours| key.ct_eq(ours.key.as_bytes()).into());
    let Some(key) = presented.filter(is_right) else {
        return Err(
            "that is not the gateway's TRUETOKEN_INSPECT_KEY; a client's key does not open the inspector",
        );
    };
    // The file of keys can change while the gateway runs.
    if gateway.settings.keys.as_ref().is_some_and(|keys| keys.contains(key)) {
        return Err(
            "TRUETOKEN_INSPECT_KEY has become a client's key too, and so opens nothing; change one of them",
        );
    }
    Ok(())
}

async fn turns(State(inspector): State<Arc<Inspector>>, uri: Uri) -> Response {
    let mut url = Url::parse("http://gateway").expect("a URL");
    url.set_query(uri.query());
    let query: HashMap<_, _> =
        url.query_pairs().into_owned().filter(|(_, value)| !value.is_empty()).collect();
    off_thread(move || Ok(Json(list::list(&inspector.store, &query)).into_response())).await
}

async fn part_of_turn(
    State(inspector): State<Arc<Inspector>>,
    Path((number, part)): Path<(String, String)>,
) -> Response {
    off_thread(move || {
        let turn = number.parse().ok().and_then(|number| inspector.store.find(number));
        let turn = turn.ok_or_else(forgotten)?;
        respond_with_part(&inspector.store, &turn, &part)
    })
    .await
}

fn respond_with_part(store: &Store, turn: &Turn, part: &str) -> Result<Response, Failure> {
    Ok(match part {
        "details" => Json(view::details(turn)).into_response(),
        "prompt" => Json(view::prompt(store, turn)).into_response(),
        "request" => ([(header::CONTENT_TYPE, TEXT)], turn.body.to_vec()).into_response(),
        "saved" => ([(header::CONTENT_TYPE, TEXT)], saved::file(turn).ok_or_else(unusable)?).into_response(),
        _ => return Err(Failure::unknown_route("a turn has `details`, `prompt`, `request` and `saved`")),
    })
}

/// A long prompt would hold up the streams on this thread.
async fn off_thread(respond: impl FnOnce() -> Result<Response, Failure> + Send + 'static) -> Response {
    let response = tokio::task::spawn_blocking(respond).await.unwrap_or_else(|_| {
        Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the inspector failed; see the log"))
    });
    response.unwrap_or_else(|failure| refuse(&failure))
}

fn forgotten() -> Failure {
    let message =
        "the turn is no longer kept, or the gateway has restarted; more --inspect-memory keeps turns longer";
    Failure::new(StatusCode::NOT_FOUND, "turn_not_found", message)
}

fn unusable() -> Failure {
    let message = "the turn has no request that could be read, so there is nothing to replay";
    Failure::new(StatusCode::CONFLICT, "no_request", message)
}

fn refuse(failure: &Failure) -> Response {
    api::refuse("/inspect", failure)
}
