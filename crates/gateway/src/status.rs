//! The routes that describe the gateway: `/health`, `/metrics` and `/v1/models`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use truetoken_turn::Connection;

use crate::{Gateway, api, failure::Failure, pass_through};

const MODELS_ROUTE: &str = "/v1/models";

/// Anyone may ask, so the answer names a kind of failure and leaves the details to the log.
pub(crate) async fn health(State(gateway): State<Arc<Gateway>>) -> Response {
    match gateway.driver.pool().check_health().await {
        Ok(connection) => Json(json!({"status": "ok", "mode": connection.mode().name()})).into_response(),
        Err(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": error.kind.name()}))).into_response()
        }
    }
}

pub(crate) async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        gateway.metrics.text(gateway.driver.pool().is_up()),
    )
}

/// The one model that every request goes to, or else the upstream's own list.
pub(crate) async fn list_models(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    try_list_models(&gateway, request).await.unwrap_or_else(|failure| api::refuse(MODELS_ROUTE, &failure))
}

async fn try_list_models(gateway: &Gateway, request: Request) -> Result<Response, Failure> {
    let connection = gateway.driver.pool().connection().await?;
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
    let connection = gateway.driver.pool().connection().await?;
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
    let mut card = json!({"id": model.name(), "object": "model", "created": 0});
    if let Some(listed) = model.listed().card.as_object() {
        for (field, value) in listed {
            card[field] = value.clone();
        }
    }
    // Tools tell servers apart by this, and we have none of the upstream's own routes.
    card["owned_by"] = "truetoken".into();
    Some(card)
}
