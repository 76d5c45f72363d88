//! Sends one target's requests, waits out its rate limits, and notices when it is no use going on.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use serde_json::{Value, json};
use truetoken_codec::Tool;
use truetoken_turn::{Error, ErrorKind, Exchange};

use crate::{Target, speed::Timings, stats::Mode, text};

/// How often a request is sent to a server that says that it is busy.
const MOST_TRIES: u32 = 6;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Each stall costs a whole timeout, so the run ends at this many.
const MOST_STALLS: usize = 4;
const LONGEST_TRANSCRIPT: usize = 64 << 10;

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

    /// The server's words, if it turned the request down.
    pub(crate) fn refusal(&self) -> Option<&str> {
        let error = self.exchange.error.as_ref()?;
        (error.kind == ErrorKind::Refused).then_some(&error.message)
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
pub(crate) struct Ledger {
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
    ledger: Mutex<Ledger>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(target: &'a Target) -> Self {
        Self { target, ledger: Mutex::default() }
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The reply, unless the run has been interrupted.
    pub(crate) async fn ask(&self, body: &Arc<Value>, mode: Mode) -> Option<Reply> {
        for tries in 1.. {
            if self.ledger().interruption.is_some() {
                break;
            }
            let exchange = self.target.server.exchange(&in_mode(body, mode)).await;
            self.enter(body, &exchange);
            let Some(error) = exchange.error.as_ref().filter(|error| says_nothing_of_the_turn(error)) else {
                return Some(self.reply(body, mode, exchange));
            };
            if error.kind == ErrorKind::Overloaded && tries < MOST_TRIES {
                let pause = error.retry_after.unwrap_or(Duration::from_millis(250 << tries));
                tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
            } else {
                self.ledger().interruption.get_or_insert_with(|| error.clone());
            }
        }
        None
    }

    fn enter(&self, body: &Value, exchange: &Exchange) {
        let mut ledger = self.ledger();
        ledger.requests += 1;
        if let Some(cost) = exchange.usage.as_ref().and_then(|usage| usage.cost()) {
            *ledger.cost.get_or_insert(0.0) += cost;
        }
        ledger.timings.add(exchange);
        ledger.reasoning_field = ledger.reasoning_field.or(exchange.reasoning_field);
        ledger.has_parsed_call |= !is_forced(body) && !exchange.message.tool_calls.is_empty();
        if let Some(stall) = exchange.error.as_ref().filter(|error| error.kind == ErrorKind::Stalled) {
            ledger.stalls += 1;
            if ledger.stalls == MOST_STALLS {
                ledger.interruption = Some(stall.clone());
            }
        }
    }

    /// The key goes before anything is quoted, since an excerpt could hold half of it.
    fn reply(&self, body: &Arc<Value>, mode: Mode, mut exchange: Exchange) -> Reply {
        let without_key = |text: &str| self.target.server.endpoint.without_key(text);
        exchange.transcript = text::excerpt(&exchange.transcript, LONGEST_TRANSCRIPT);
        for call in &mut exchange.message.tool_calls {
            call.arguments = without_key(&call.arguments);
        }
        let content = without_key(&exchange.message.text());
        let reasoning = without_key(exchange.message.reasoning.as_deref().unwrap_or_default());
        Reply { body: Arc::clone(body), mode, exchange, content, reasoning }
    }
}

/// Whether the request leaves the model no choice but to call.
pub(crate) fn is_forced(body: &Value) -> bool {
    body["tool_choice"] == "required" || body["tool_choice"]["function"].is_object()
}

fn says_nothing_of_the_turn(error: &Error) -> bool {
    use ErrorKind::{OutOfCredit, Overloaded, Unauthorized, Unavailable};
    matches!(error.kind, Overloaded | Unavailable | Unauthorized | OutOfCredit)
}
