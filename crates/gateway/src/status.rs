//! The routes that describe the gateway: `/health`, `/metrics` and `/v1/models`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{Path, Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::timeout;
use truetoken_turn::{Connection, ErrorKind};

use crate::{Gateway, Served, api, failure::Failure, models, pass_through};

const MODELS_ROUTE: &str = "/v1/models";
/// How long one silent upstream may hold up the news of the others.
const SHARED_HEALTH_PATIENCE: Duration = Duration::from_secs(3);

/// Anyone may ask, so the answer names a kind of failure and leaves the details to the log. With several models, one
/// that is up is enough: a balancer must not take the others away for the sake of one that is down.
pub(crate) async fn health(State(gateway): State<Arc<Gateway>>) -> Response {
    let reports = join_all(gateway.models.iter().map(health_of)).await;
    let healthy = reports.iter().find(|report| report["status"] == "ok");
    let status = if healthy.is_some() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let mut whole = healthy.or(reports.first()).cloned().unwrap_or_default();
    for (model, report) in gateway.models.iter().zip(reports) {
        if let Some(name) = model.name() {
            whole["models"][name] = report;
        }
    }
    (status, Json(whole)).into_response()
}

async fn health_of(model: &Served) -> Value {
    let check = model.driver.pool().check_health();
    let patience = if model.naming.is_some() { SHARED_HEALTH_PATIENCE } else { Duration::MAX };
    match timeout(patience, check).await {
        Ok(Ok(connection)) => json!({"status": "ok", "mode": connection.mode().name()}),
        Ok(Err(error)) => json!({"status": error.kind.name()}),
        Err(_) => json!({"status": ErrorKind::Stalled.name()}),
    }
}

pub(crate) async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        gateway.metrics.text(&gateway.models),
    )
}

/// The models that the operator named, or the one that every request goes to, or else the upstream's own list.
pub(crate) async fn list_models(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    try_list_models(&gateway, request).await.unwrap_or_else(|failure| api::refuse(MODELS_ROUTE, &failure))
}

async fn try_list_models(gateway: &Gateway, request: Request) -> Result<Response, Failure> {
    let named: Vec<_> = gateway.models.iter().filter_map(Served::name).map(bare_card).collect();
    if !named.is_empty() {
        return Ok(Json(json!({"object": "list", "data": named})).into_response());
    }
    let model = &gateway.models[models::find(&gateway.models, None)?];
    let connection = model.driver.pool().connection().await?;
    match served_model_card(&connection) {
        Some(card) => Ok(Json(json!({"object": "list", "data": [card]})).into_response()),
        None => pass_through::forward(gateway, MODELS_ROUTE, request).await,
    }
}

/// The one model that every request goes to, by whatever name, or else the upstream's model of that name.
pub(crate) async fn model(State(gateway): State<Arc<Gateway>>, Path(name): Path<String>) -> Response {
    match find_model_card(&gateway, &name).await {
        Ok(card) => Json(card).into_response(),
        Err(failure) => api::refuse(MODELS_ROUTE, &failure),
    }
}

/// The name is looked up in the upstream's list and never put in a URL, where it could spell another route.
async fn find_model_card(gateway: &Gateway, name: &str) -> Result<Value, Failure> {
    let model = &gateway.models[models::find(&gateway.models, Some(name))?];
    if let Some(name) = model.name() {
        return Ok(bare_card(name));
    }
    let connection = model.driver.pool().connection().await?;
    if let Some(card) = served_model_card(&connection) {
        return Ok(card);
    }
    if let Some(server) = connection.server() {
        let list = server.endpoint.get(MODELS_ROUTE).await?;
        let mut cards = list["data"].as_array().into_iter().flatten();
        if let Some(card) = cards.find(|card| card["id"] == name) {
            return Ok(card.clone());
        }
    }
    let message = format!("the upstream lists no model called {name:.200}; see {MODELS_ROUTE}");
    Err(Failure::new(StatusCode::NOT_FOUND, "model_not_found", message))
}

fn served_model_card(connection: &Connection) -> Option<Value> {
    let model = connection.model()?;
    let mut card = bare_card(model.name());
    if let Some(listed) = model.listed().card.as_object() {
        for (field, value) in listed {
            card[field] = value.clone();
        }
    }
    // Tools tell servers apart by this, and we have none of the upstream's own routes.
    card["owned_by"] = "truetoken".into();
    Some(card)
}

fn bare_card(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "truetoken"})
}
