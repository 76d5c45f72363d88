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
    /// The request's field that is to blame.
    pub(crate) param: Option<String>,
    cause: Cause,
    retry_after: Option<Duration>,
    /// Whether we have already tried again, so that a client's own retries would multiply ours.
    is_final: bool,
}

#[derive(Debug)]
enum Cause {
    /// A whole message.
    Message(String),
    /// What is wrong with [`Failure::param`], in words that go on from its name.
    InvalidField(String),
}

impl Failure {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let cause = Cause::Message(message.into());
        Self { status, code, param: None, cause, retry_after: None, is_final: false }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub(crate) fn not_json(error: &serde_json::Error) -> Self {
        Self::bad_request(format!("the body is not valid JSON: {error}"))
    }

    pub(crate) fn unknown_route(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "unknown_route", message)
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub(crate) fn overloaded(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, ErrorKind::Overloaded.name(), message)
    }

    /// A field of the request is wrong. `problem` goes on from its name.
    pub(crate) fn invalid(param: impl Into<String>, problem: impl Into<String>) -> Self {
        Self {
            param: Some(param.into()),
            cause: Cause::InvalidField(problem.into()),
            ..Self::bad_request("")
        }
    }

    /// The same failure, for a field of the object at `path`.
    pub(crate) fn within(mut self, path: &str) -> Self {
        self.param = self.param.map(|param| format!("{path}.{param}"));
        self
    }

    /// The cause and the next step, for people. It may quote the request.
    pub(crate) fn message(&self) -> String {
        match &self.cause {
            Cause::Message(message) => message.clone(),
            Cause::InvalidField(problem) => {
                format!("`{}` {problem}", self.param.as_deref().unwrap_or_default())
            }
        }
    }

    pub(crate) fn is_overloaded(&self) -> bool {
        self.code == ErrorKind::Overloaded.name()
    }

    pub(crate) fn is_context_overflow(&self) -> bool {
        self.code == ErrorKind::ContextOverflow.name()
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
        let code = match error.kind {
            ErrorKind::Unrecovered(fault) => fault.kind.name(),
            kind => kind.name(),
        };
        Self {
            status: status_of(&error),
            code,
            param: error.param,
            cause: Cause::Message(error.message),
            retry_after: error.retry_after,
            is_final: matches!(error.kind, ErrorKind::Unrecovered(_)),
        }
    }
}

/// The upstream's own status where that is a 4xx, and otherwise one for the kind of error.
fn status_of(error: &Error) -> StatusCode {
    let status_of_kind = match error.kind {
        ErrorKind::Stalled => return StatusCode::GATEWAY_TIMEOUT,
        // Agents know an overflow by this status, whichever its server gave.
        ErrorKind::ContextOverflow => return StatusCode::BAD_REQUEST,
        ErrorKind::Refused => StatusCode::BAD_REQUEST,
        ErrorKind::Overloaded | ErrorKind::Unavailable | ErrorKind::Misconfigured => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => StatusCode::BAD_GATEWAY,
    };
    let upstream_status = error.status.and_then(|status| StatusCode::from_u16(status).ok());
    upstream_status.filter(StatusCode::is_client_error).unwrap_or(status_of_kind)
}

pub(crate) async fn unknown_route(uri: Uri) -> Response {
    let message = format!("there is no route {}; the client's base URL should end in /v1", uri.path());
    api::refuse(uri.path(), &Failure::unknown_route(message))
}

pub(crate) async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("{} does not take {method}", uri.path());
    api::refuse(uri.path(), &Failure::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message))
}
