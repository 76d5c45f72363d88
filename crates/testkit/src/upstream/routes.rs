//! Takes each request to the part of the server that answers it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Bytes;
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, HeaderValue, Uri};
use axum::response::Response;
use serde_json::{Value, json};

use super::delivery::Delivery;
use super::reply::Output;
use super::tokens::Sampled;
use super::wire::PlannedDamage;
use super::{Reply, Request, Server, Setup, Shared, chat, other_apis, refusals, server, tokens};

pub(super) async fn handle(
    State(shared): State<Arc<Shared>>,
    ConnectInfo(planned): ConnectInfo<PlannedDamage>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    planned.clear();
    let setup = &shared.setup;
    let mut body: Value = serde_json::from_slice(&body).unwrap_or_default();
    if is_translated(setup, uri.path()) {
        body = other_apis::as_chat(uri.path(), &body);
    }
    let ids = &body[if setup.server.is_sglang() { "input_ids" } else { "prompt" }];
    let prompt_ids: Vec<u32> = serde_json::from_value(ids.clone()).unwrap_or_default();
    let prompt = prompt_ids.iter().flat_map(|&id| setup.bytes(id)).copied().collect::<Vec<_>>();
    let prompt = String::from_utf8_lossy(&prompt).into_owned();
    let request = Request {
        server: setup.server,
        route: uri.to_string(),
        headers,
        body,
        number: 0,
        prompt_ids,
        prompt,
    };
    let mut response = match without_script(&shared, &request) {
        Some(delivery) => delivery.now(),
        None => with_script(&shared, request, &planned).await,
    };
    if setup.server == Server::LlamaCpp {
        response.headers_mut().insert("server", HeaderValue::from_static("llama.cpp"));
    }
    response
}

fn is_generation(request: &Request) -> bool {
    request.is_chat()
        || (request.server.token_route() == Some(&request.route) && !request.prompt_ids.is_empty())
}

fn is_translated(setup: &Setup, route: &str) -> bool {
    setup.has_other_apis && [other_apis::MESSAGES, other_apis::RESPONSES].contains(&route)
}

fn has_key(request: &Request, key: &str) -> bool {
    request.headers.get("authorization").is_some_and(|sent| *sent == format!("Bearer {key}"))
}

/// The answer, if the server gives it without asking the script.
fn without_script(shared: &Shared, request: &Request) -> Option<Delivery> {
    let setup = &shared.setup;
    let route = request.route.as_str();
    if shared.is_loading.load(Ordering::SeqCst) {
        Some(Delivery::error(request, 503, "Loading model"))
    } else if route != "/health" && setup.key.as_ref().is_some_and(|key| !has_key(request, key)) {
        Some(Delivery::error(request, 401, "Invalid API key"))
    } else if let Some((_, body)) = setup.lookups.iter().find(|(known, _)| *known == route) {
        Some(Delivery::bytes(200, "text/plain", vec![body(request).into()]))
    } else if let Some(description) = server::describe(setup, route) {
        Some(Delivery::json(200, &description))
    } else if route == "/tokenize" && setup.tokenizes && setup.server.token_route().is_some() {
        let text = &request.body[if setup.server == Server::LlamaCpp { "content" } else { "prompt" }];
        let tokens = setup.encode(text.as_str().unwrap_or_default());
        Some(Delivery::json(
            200,
            &json!({"tokens": tokens, "count": tokens.len(), "max_model_len": setup.context}),
        ))
    } else if is_generation(request) || route.starts_with("/v1/") {
        None
    } else {
        Some(Delivery::error(request, 404, "Not Found"))
    }
}

async fn with_script(shared: &Shared, mut request: Request, planned: &PlannedDamage) -> Response {
    let reply = {
        let mut run = shared.run();
        request.number = run.answered;
        if shared.setup.records {
            run.requests.push(request.clone());
        }
        if is_generation(&request)
            && let Some(refusal) = refusals::refusal(&shared.setup, &request)
        {
            return refusal.now();
        }
        run.answered += 1;
        (run.script)(&request)
    };
    let delivery = deliver(&shared.setup, &request, &reply).damaged(&reply, planned);
    delivery.send(reply, shared.hang_ups.clone()).await
}

fn deliver(setup: &Setup, request: &Request, reply: &Reply) -> Delivery {
    match &reply.output {
        Output::Raw { status, content_type, body } => {
            Delivery::bytes(*status, content_type, body.chunks(reply.chunk).map(Vec::from).collect())
        }
        Output::Endless(_) => Delivery::events([]),
        Output::Error { status, message } => Delivery::error(request, *status, message),
        Output::Fields(fields) if is_translated(setup, &request.route) => {
            other_apis::answer(request, reply, fields)
        }
        Output::Written(text) if is_translated(setup, &request.route) => {
            other_apis::answer(request, reply, &chat::parse(request, text))
        }
        _ if !is_generation(request) => Delivery::error(request, 404, "Not Found"),
        Output::Fields(fields) => {
            assert!(request.is_chat(), "the script gave fields to a request for tokens");
            chat::answer(setup, request, reply, fields, None)
        }
        Output::Written(text) => {
            let sampled = Sampled::new(setup, request, reply, text);
            if request.is_chat() {
                let fields = chat::parse(request, sampled.text());
                chat::answer(setup, request, reply, &fields, Some(&sampled))
            } else {
                tokens::answer(setup, request, reply, &sampled)
            }
        }
    }
}
