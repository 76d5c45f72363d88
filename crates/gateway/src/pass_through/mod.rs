//! Forwards the inference routes that we have nothing to add to, such as embeddings.

mod routes;
mod token_ids;

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, HeaderName, Method, header},
    response::{IntoResponse, Response},
};
use serde_json::value::{RawValue, to_raw_value};
use truetoken_turn::{Hosting, Model, Server};

pub use self::routes::PassRoute;
use self::token_ids::AllowedIds;
use crate::{
    Gateway, Served,
    api::{self, TokenIdField},
    body::{self, Upload},
    failure::Failure,
    models, request_id,
};

/// Past this, only an error's status is passed on.
const MAX_ERROR_BYTES: usize = 1 << 20;

/// The headers that describe a body. The client's key, and all that concerns one hop, stay behind.
const FORWARDED_HEADERS: [HeaderName; 7] = [
    header::ACCEPT,
    header::CONTENT_DISPOSITION,
    header::CONTENT_ENCODING,
    header::CONTENT_TYPE,
    header::RETRY_AFTER,
    HeaderName::from_static("anthropic-version"),
    HeaderName::from_static("openai-beta"),
];

/// Answers every route under `/v1` that is not the gateway's own.
pub(crate) async fn handle(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    if !routes::is_allowed(request.method(), &path, &gateway.settings.pass_routes) {
        return api::refuse(&path, &not_allowed(request.method(), &path));
    }
    forward(&gateway, &path, request).await.unwrap_or_else(|failure| api::refuse(&path, &failure))
}

fn not_allowed(method: &Method, path: &str) -> Failure {
    let advice = if path.starts_with("/v1/responses/") {
        api::NOTHING_IS_STORED
    } else {
        "only inference routes reach the upstream, and the gateway's --pass-route adds others"
    };
    Failure::unknown_route(format!("there is no route {method} {path}; {advice}"))
}

/// Sends the request to the upstream's `path`, with the upstream's key. The caller vouches for the path.
pub(crate) async fn forward(gateway: &Gateway, path: &str, request: Request) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    let upload = body::read(gateway, body).await?;
    let (model, mut upload) = choose_model(gateway, upload).await?;
    let pool = model.driver.pool();
    let connection = pool.connection().await?;
    let Some(server) = connection.server() else {
        return Err(Failure::unknown_route(format!(
            "there is no route {path}, and no upstream to pass it to"
        )));
    };

    let allowed_ids = allowed_ids(server, connection.model().map(Arc::as_ref));
    let is_compressed = head.headers.get(header::CONTENT_ENCODING).is_some_and(|name| name != "identity");
    let upload = body::parse_off_thread(move || {
        allowed_ids.check_body(&mut upload.bytes, is_compressed)?;
        Ok(upload)
    })
    .await?;

    let route = match head.uri.query() {
        Some(query) => format!("{path}?{query}"),
        None => path.to_owned(),
    };
    let endpoint = server.endpoint.on_behalf_of(Some(request_id::of(&head.headers)));
    let request = endpoint.request(head.method, &route).headers(forwarded_headers(&head.headers));
    let sent = endpoint.send(request.body(upload.bytes)).await;
    let response = sent.inspect_err(|error| pool.observe_failure(error))?;

    let status = response.status();
    let headers = forwarded_headers(response.headers());
    let body = Body::from_stream(endpoint.body(response));
    if status.is_success() {
        return Ok((status, headers, body).into_response());
    }
    // Some servers quote the key that they refuse.
    let error = to_bytes(body, MAX_ERROR_BYTES).await.unwrap_or_default();
    Ok((status, headers, endpoint.without_key(&String::from_utf8_lossy(&error))).into_response())
}

/// Among several models, a JSON body's `model` chooses, and becomes the name that its upstream knows.
async fn choose_model(gateway: &Gateway, upload: Upload) -> Result<(&Served, Upload), Failure> {
    if let [only @ Served { naming: None, .. }] = gateway.models.as_slice() {
        return Ok((only, upload));
    }
    let (mut fields, mut upload) = body::parse_off_thread(move || {
        let fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_slice(body::without_byte_order_mark(&upload.bytes)).unwrap_or_default();
        Ok((fields, upload))
    })
    .await?;
    let asked: Option<String> = fields.get("model").and_then(|name| serde_json::from_str(name.get()).ok());
    let model = &gateway.models[models::find(&gateway.models, asked.as_deref())?];
    if let (Some(name), Some(naming)) = (fields.get_mut("model"), &model.naming) {
        *name = to_raw_value(&naming.upstream_name).map_err(|error| Failure::not_json(&error))?;
        upload.bytes = serde_json::to_vec(&fields).map_err(|error| Failure::not_json(&error))?;
    }
    Ok((model, upload))
}

/// Checks the token ids that a request for a turn hands on to its server.
pub(crate) fn check_token_ids(model: &Model, fields: &[TokenIdField]) -> Result<(), Failure> {
    let Some(server) = model.server() else { return Ok(()) };
    let allowed = allowed_ids(server, Some(model));
    fields.iter().try_for_each(|field| allowed.check_field(field.name, &field.ids))
}

fn allowed_ids(server: &Server, model: Option<&Model>) -> AllowedIds {
    let capabilities = server.capabilities();
    // A host's other routes run other models, with vocabularies of their own.
    if capabilities.hosting != Hosting::Own {
        return AllowedIds::Any;
    }
    let tokenizer = model.and_then(Model::codec).and_then(|codec| codec.tokenizer().ok());
    AllowedIds::new(tokenizer.map(|tokenizer| tokenizer.len()), capabilities.trusts_token_ids)
}

fn forwarded_headers(headers: &HeaderMap) -> HeaderMap {
    let mut forwarded = HeaderMap::new();
    for name in FORWARDED_HEADERS {
        if let Some(value) = headers.get(&name) {
            forwarded.insert(name, value.clone());
        }
    }
    forwarded
}
