//! The routes that describe the gateway: `/health`, `/metrics` and `/v1/models`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use truetoken_turn::{Driver, Error, Mode};

use crate::{Gateway, api, failure::Failure, pass_through};

const MODELS_ROUTE: &str = "/v1/models";

/// Anyone may ask, so the answer names a kind of failure and leaves the details to the log.
pub(crate) async fn health(State(gateway): State<Arc<Gateway>>) -> Response {
    match check_upstream(&gateway).await {
        Ok(mode) => Json(json!({"status": "ok", "mode": mode.name()})).into_response(),
        Err(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": error.kind.name()}))).into_response()
        }
    }
}

async fn check_upstream(gateway: &Gateway) -> Result<Mode, Error> {
    let driver = gateway.link.driver().await?;
    let health = driver.check_health().await;
    gateway.link.observe(health.as_ref().err());
    health.map(|()| driver.mode())
}

pub(crate) async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        gateway.metrics.text(),
    )
}

/// The one model that every request goes to, or else the upstream's own list.
pub(crate) async fn list_models(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    try_list_models(&gateway, request).await.unwrap_or_else(|failure| api::refuse(MODELS_ROUTE, &failure))
}

async fn try_list_models(gateway: &Gateway, request: Request) -> Result<Response, Failure> {
    let driver = gateway.link.driver().await?;
    match served_model_card(&driver) {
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
    let driver = gateway.link.driver().await?;
    if let Some(card) = served_model_card(&driver) {
        return Ok(card);
    }
    if let Some(server) = driver.server() {
        let list = server.endpoint.get(MODELS_ROUTE).await?;
        let mut cards = list["data"].as_array().into_iter().flatten();
        if let Some(card) = cards.find(|card| card["id"] == name) {
            return Ok(card.clone());
        }
    }
    let message = format!("the upstream lists no model called {name:.200}; see {MODELS_ROUTE}");
    Err(Failure::new(StatusCode::NOT_FOUND, "model_not_found", message))
}

fn served_model_card(driver: &Driver) -> Option<Value> {
    let name = driver.model()?;
    let mut card = json!({"id": name, "object": "model", "created": 0});
    if let Some(listed) = driver.server().and_then(|server| server.model(name)?.card.as_object()) {
        for (field, value) in listed {
            card[field] = value.clone();
        }
    }
    // Tools tell servers apart by this, and we have none of the upstream's own routes.
    card["owned_by"] = "truetoken".into();
    Some(card)
}
