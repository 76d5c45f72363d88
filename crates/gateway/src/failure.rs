//! What a client is told when its request fails, before any API gives that a shape.

use std::time::Duration;

use axum::{
    Json,
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde_json::Value;
use truetoken_turn::{Error, ErrorKind};

use crate::api;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    /// The cause, for programs, logs and metrics.
    pub(crate) code: &'static str,
    pub(crate) message: String,
    pub(crate) param: Option<String>,
    retry_after: Option<Duration>,
    /// Whether we have already tried again, so that a client's own retries would multiply ours.
    is_final: bool,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None, retry_after: None, is_final: false }
    }

    /// A field of the request is wrong. `problem` goes on from its name.
    pub(crate) fn invalid(param: impl Into<String>, problem: impl std::fmt::Display) -> Self {
        let param = param.into();
        let message = format!("`{param}` {problem}");
        Self { param: Some(param), ..Self::new(StatusCode::BAD_REQUEST, "invalid_request", message) }
    }

    /// The same failure, for an [invalid](Self::invalid) field of the object at `path`.
    pub(crate) fn within(self, path: &str) -> Self {
        let param = self.param.map(|param| format!("{path}.{param}"));
        Self { param, message: self.message.replacen('`', &format!("`{path}."), 1), ..self }
    }

    pub(crate) fn is_context_overflow(&self) -> bool {
        self.code == ErrorKind::ContextOverflow.name()
    }

    /// Logs a refusal, without the message, which may quote the request.
    pub(crate) fn log(&self, request_id: &str, api: Option<&str>) {
        tracing::info!(request_id, api, status = self.status.as_u16(), code = self.code, "request refused");
    }

    /// The response with this status, and `body` in some API's shape.
    pub(crate) fn respond(&self, body: Value) -> Response {
        let mut response = (self.status, Json(body)).into_response();
        if let Some(wait) = self.retry_after {
            response.headers_mut().insert(header::RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
        }
        if self.is_final {
            // OpenAI's and Anthropic's SDKs obey this.
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let own = error
            .status
            .and_then(|status| StatusCode::from_u16(status).ok())
            .filter(StatusCode::is_client_error);
        let status = match error.kind {
            ErrorKind::Stalled => StatusCode::GATEWAY_TIMEOUT,
            ErrorKind::Refused | ErrorKind::ContextOverflow => own.unwrap_or(StatusCode::BAD_REQUEST),
            ErrorKind::Overloaded | ErrorKind::Unavailable | ErrorKind::Misconfigured => {
                own.unwrap_or(StatusCode::SERVICE_UNAVAILABLE)
            }
            _ => own.unwrap_or(StatusCode::BAD_GATEWAY),
        };
        let code = if let ErrorKind::Unrecovered(fault) = error.kind {
            fault.kind.name()
        } else {
            error.kind.name()
        };
        let is_final = matches!(error.kind, ErrorKind::Unrecovered(_));
        Self {
            status,
            code,
            message: error.message,
            param: error.param,
            retry_after: error.retry_after,
            is_final,
        }
    }
}

pub(crate) async fn unknown_route(uri: Uri) -> Response {
    let message = format!("there is no route {}; the client's base URL should end in /v1", uri.path());
    api::refuse(uri.path(), &Failure::new(StatusCode::NOT_FOUND, "unknown_route", message))
}

pub(crate) async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("{} does not take {method}", uri.path());
    api::refuse(uri.path(), &Failure::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message))
}
