//! The routes that describe the gateway: `/health`, `/metrics` and `/v1/models`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::{Gateway, api, pass_through};

/// Anyone may ask, so the answer names a kind of failure and leaves the details to the log.
pub(crate) async fn health(State(gateway): State<Arc<Gateway>>) -> Response {
    let check = async {
        let driver = gateway.link.driver().await?;
        let health = driver.check_health().await;
        gateway.link.observe(health.as_ref().err());
        health.map(|()| driver.mode())
    };
    match check.await {
        Ok(mode) => Json(json!({"status": "ok", "mode": mode.name()})).into_response(),
        Err(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": error.kind.name()}))).into_response()
        }
    }
}

pub(crate) async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        gateway.metrics.text(),
    )
}

/// The one model that every request goes to, by whatever name, or else the upstream's own list.
pub(crate) async fn models(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    let driver = match gateway.link.driver().await {
        Ok(driver) => driver,
        Err(error) => return api::refuse(request.uri().path(), &error.into()),
    };
    let Some(name) = driver.model() else { return pass_through::forward(State(gateway), request).await };
    let mut card = json!({"id": name, "object": "model", "created": 0});
    if let Some(listed) = driver.server().and_then(|server| server.model(name)?.card.as_object()) {
        listed.iter().for_each(|(field, value)| card[field] = value.clone());
    }
    // Tools tell servers apart by this, and we have none of the upstream's own routes.
    card["owned_by"] = "truetoken".into();
    let is_list = request.uri().path().trim_end_matches('/') == "/v1/models";
    Json(if is_list { json!({"object": "list", "data": [card]}) } else { card }).into_response()
}
