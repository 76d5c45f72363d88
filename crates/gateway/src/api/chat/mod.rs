//! OpenAI's `/v1/chat/completions`.

mod reply;
mod request;

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Response},
};
use serde_json::Value;

pub(crate) use self::reply::error_json;
use self::{reply::Reply, request::ChatRequest};
use crate::{Gateway, access, failure::Failure, stream, turn::Ticket};

pub(crate) async fn complete(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    try_complete(&gateway, &headers, body)
        .await
        .unwrap_or_else(|failure| failure.respond(error_json(&failure)))
}

async fn try_complete(gateway: &Arc<Gateway>, headers: &HeaderMap, body: Body) -> Result<Response, Failure> {
    let mut ticket = Ticket::take(gateway, "chat", headers)?;
    let ChatRequest { request, include_usage } = ticket.read(body, request::read).await?;
    let caller = access::caller(gateway, headers, request.extra.get("user").and_then(Value::as_str));
    let is_streamed = request.stream;
    let turn = ticket.start(request, caller).await?;
    let reply = Reply::new(&turn.model, include_usage);
    if is_streamed {
        stream::respond(turn, reply, gateway.settings.keep_alive).await
    } else {
        Ok(Json(reply.whole(turn.into_record().await?)).into_response())
    }
}
