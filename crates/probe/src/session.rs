//! Sends one target's requests, waits out its rate limits, and notices when it is no use going on.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use serde_json::{Value, json};
use truetoken_codec::Tool;
use truetoken_turn::{Error, ErrorKind, Exchange, Refusal};

use crate::{Target, speed::Timings, stats::Mode, text};

/// How often a request is sent to a server that says that it is busy.
const MAX_TRIES: u32 = 6;
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// Each stall costs a whole timeout, so the run ends at this many.
const MAX_STALLS: usize = 4;
const MAX_TRANSCRIPT_BYTES: usize = 64 << 10;

/// A request, and the server's answer to it.
pub(crate) struct Reply {
    /// Without the fields that ask for a stream.
    pub(crate) body: Arc<Value>,
    pub(crate) mode: Mode,
    pub(crate) exchange: Exchange,
    pub(crate) content: String,
    pub(crate) reasoning: String,
}

impl Reply {
    pub(crate) fn finish(&self) -> &str {
        self.exchange.finish_reason.as_deref().unwrap_or_default()
    }

    pub(crate) fn completion_tokens(&self) -> Option<usize> {
        self.exchange.usage.as_ref().map(|usage| usage.completion_tokens)
    }

    pub(crate) fn calls(&self) -> &[truetoken_codec::ToolCall] {
        &self.exchange.message.tool_calls
    }

    /// Whether the turn has neither an answer nor a call.
    pub(crate) fn is_empty(&self) -> bool {
        self.calls().is_empty() && self.content.trim().is_empty()
    }

    /// The error, if the server turned the request down.
    fn refusal_error(&self) -> Option<&Error> {
        self.exchange.error.as_ref().filter(|error| error.kind == ErrorKind::Refused)
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.refusal_error().is_some()
    }

    /// What the server objected to, if it turned the request down and said why.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.refusal_error()?.refusal
    }

    /// The request as it was sent.
    pub(crate) fn sent(&self) -> Value {
        in_mode(&self.body, self.mode)
    }
}

/// The tools that a request's body declares.
pub(crate) fn tools_of(body: &Value) -> Vec<Tool> {
    body["tools"].as_array().into_iter().flatten().cloned().filter_map(Tool::new).collect()
}

/// The limit that a request's body sets on the output, under either of its names.
pub(crate) fn token_limit(body: &Value) -> Option<u64> {
    body["max_completion_tokens"].as_u64().or(body["max_tokens"].as_u64())
}

fn in_mode(body: &Value, mode: Mode) -> Value {
    let mut body = body.clone();
    body["stream"] = (mode == Mode::Streamed).into();
    if mode == Mode::Streamed {
        body["stream_options"] = json!({"include_usage": true});
    }
    body
}

/// What a target's requests have added up to.
#[derive(Default)]
pub(crate) struct SessionStats {
    pub(crate) requests: usize,
    pub(crate) cost: Option<f64>,
    pub(crate) timings: Timings,
    /// The field that reasoning has come in, which shows that a parser takes it out.
    pub(crate) reasoning_field: Option<&'static str>,
    /// Whether a call has come that was not forced, which shows that a parser finds them.
    pub(crate) has_parsed_call: bool,
    /// Why no more is sent.
    pub(crate) interruption: Option<Error>,
    stalls: usize,
}

pub(crate) struct Session<'a> {
    pub(crate) target: &'a Target,
    stats: Mutex<SessionStats>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(target: &'a Target) -> Self {
        Self { target, stats: Mutex::default() }
    }

    pub(crate) fn stats(&self) -> MutexGuard<'_, SessionStats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The reply, unless the run has been interrupted.
    pub(crate) async fn ask(&self, body: &Arc<Value>, mode: Mode) -> Option<Reply> {
        for tries in 1.. {
            if self.stats().interruption.is_some() {
                break;
            }
            let exchange = self.target.server.exchange(&in_mode(body, mode)).await;
            self.count(body, &exchange);
            let Some(error) = exchange.error.as_ref().filter(|error| is_service_error(error)) else {
                return Some(self.reply(body, mode, exchange));
            };
            if error.kind == ErrorKind::Overloaded && tries < MAX_TRIES {
                let pause = error.retry_after.unwrap_or(Duration::from_millis(250 << tries));
                tokio::time::sleep(pause.min(MAX_BACKOFF)).await;
            } else {
                self.stats().interruption.get_or_insert_with(|| error.clone());
            }
        }
        None
    }

    fn count(&self, body: &Value, exchange: &Exchange) {
        let mut stats = self.stats();
        stats.requests += 1;
        if let Some(cost) = exchange.usage.as_ref().and_then(|usage| usage.cost()) {
            *stats.cost.get_or_insert(0.0) += cost;
        }
        stats.timings.add(exchange);
        stats.reasoning_field = stats.reasoning_field.or(exchange.reasoning_field);
        stats.has_parsed_call |= !is_forced(body) && !exchange.message.tool_calls.is_empty();
        if let Some(stall) = exchange.error.as_ref().filter(|error| error.kind == ErrorKind::Stalled) {
            stats.stalls += 1;
            if stats.stalls == MAX_STALLS {
                stats.interruption = Some(stall.clone());
            }
        }
    }

    /// The API key is removed before anything is quoted, since an excerpt could hold half of it.
    fn reply(&self, body: &Arc<Value>, mode: Mode, mut exchange: Exchange) -> Reply {
        let endpoint = &self.target.server.endpoint;
        exchange.transcript = text::excerpt(&exchange.transcript, MAX_TRANSCRIPT_BYTES);
        for call in &mut exchange.message.tool_calls {
            call.arguments = endpoint.without_key(&call.arguments);
        }
        let content = endpoint.without_key(&exchange.message.text());
        let reasoning = endpoint.without_key(exchange.message.reasoning.as_deref().unwrap_or_default());
        Reply { body: Arc::clone(body), mode, exchange, content, reasoning }
    }
}

/// Whether the request leaves the model no choice but to call.
pub(crate) fn is_forced(body: &Value) -> bool {
    body["tool_choice"] == "required" || body["tool_choice"]["function"].is_object()
}

/// Whether the error is about the service or the account, and so says nothing of how turns are handled.
fn is_service_error(error: &Error) -> bool {
    use ErrorKind::{OutOfCredit, Overloaded, Unauthorized, Unavailable};
    matches!(error.kind, Overloaded | Unavailable | Unauthorized | OutOfCredit)
}
