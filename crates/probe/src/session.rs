//! Sends one target's requests, waits out its rate limits, and notices when it is no use going on.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use serde_json::Value;
use truetoken_codec::Tool;
use truetoken_turn::{Error, ErrorKind, Exchange, Refusal};

use crate::{
    Target,
    api::{Api, Frames},
    speed::Timings,
    stats::Mode,
    text,
};

/// How often a request is sent to a server that says that it is busy.
const MAX_TRIES: u32 = 6;
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// Each stall costs a whole timeout, so the run ends at this many.
const MAX_STALLS: usize = 4;
const MAX_TRANSCRIPT_BYTES: usize = 64 << 10;

/// A request, without the fields that ask for a stream.
pub(crate) struct Question {
    /// The request in the chat API's terms, by which its reply is judged.
    pub(crate) chat: Arc<Value>,
    pub(crate) api: Api,
    /// What is sent in place of `chat`, to another API.
    pub(crate) translation: Option<Value>,
    /// Whether its prompt is so long that the time until its first token says nothing of a fault, or of speed.
    pub(crate) is_long: bool,
}

impl Question {
    pub(crate) fn chat(body: Arc<Value>) -> Self {
        Self { chat: body, api: Api::Chat, translation: None, is_long: false }
    }

    pub(crate) fn in_api(api: Api, chat: Value, translation: Option<Value>) -> Self {
        Self { api, translation, ..Self::chat(chat.into()) }
    }

    fn sent_body(&self) -> &Value {
        self.translation.as_ref().unwrap_or(&self.chat)
    }

    fn in_mode(&self, mode: Mode) -> Value {
        self.api.in_mode(self.sent_body(), mode)
    }

    /// Whether the time ran out while the server may still have been reading a long prompt.
    fn was_too_slow(&self, exchange: &Exchange) -> bool {
        self.is_long && exchange.first_text.is_none() && stall(exchange).is_some()
    }
}

/// A request, and the server's answer to it.
pub(crate) struct Reply {
    question: Question,
    pub(crate) mode: Mode,
    pub(crate) exchange: Exchange,
    pub(crate) frames: Frames,
    pub(crate) content: String,
    pub(crate) reasoning: String,
}

impl Reply {
    /// The request in the chat API's terms.
    pub(crate) fn body(&self) -> &Value {
        &self.question.chat
    }

    pub(crate) fn api(&self) -> Api {
        self.question.api
    }

    /// The limit on the output, as it was sent.
    pub(crate) fn token_limit(&self) -> Option<u64> {
        token_limit(self.question.sent_body())
    }

    pub(crate) fn was_too_slow(&self) -> bool {
        self.question.was_too_slow(&self.exchange)
    }

    /// Zero if the server gave no count.
    pub(crate) fn prompt_tokens(&self) -> usize {
        self.exchange.usage.as_ref().map_or(0, |usage| usage.prompt_tokens)
    }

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
        self.question.in_mode(self.mode)
    }
}

/// The tools that a request's body declares.
pub(crate) fn tools_of(body: &Value) -> Vec<Tool> {
    body["tools"].as_array().into_iter().flatten().cloned().filter_map(Tool::new).collect()
}

/// The limit that a request's body sets on the output, under any of its names.
pub(crate) fn token_limit(body: &Value) -> Option<u64> {
    ["max_completion_tokens", "max_tokens", "max_output_tokens"].iter().find_map(|name| body[name].as_u64())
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

    /// The reply to a short chat request, unless the run has been interrupted.
    pub(crate) async fn ask(&self, body: &Arc<Value>, mode: Mode) -> Option<Reply> {
        self.put(Question::chat(Arc::clone(body)), mode).await
    }

    /// The reply, unless the run has been interrupted.
    pub(crate) async fn put(&self, question: Question, mode: Mode) -> Option<Reply> {
        if self.is_interrupted() {
            return None;
        }
        let mut exchange = self.send(&question, mode).await;
        if let Some(error) = exchange.error.as_ref().filter(|error| is_service_error(error)) {
            self.stats().interruption.get_or_insert_with(|| error.clone());
            return None;
        }
        let frames = question.api.read(&mut exchange);
        self.learn_from(&question, &exchange);
        Some(self.reply(question, mode, exchange, frames))
    }

    /// Sends a request, and again while the server says that it is busy. No answer to it ends the run.
    pub(crate) async fn send(&self, question: &Question, mode: Mode) -> Exchange {
        let body = question.in_mode(mode);
        let mut tries = 0;
        loop {
            let exchange = question.api.send(&self.target.server, &body).await;
            self.stats().requests += 1;
            tries += 1;
            let busy = exchange.error.as_ref().filter(|error| error.kind == ErrorKind::Overloaded);
            let Some(error) = busy.filter(|_| tries < MAX_TRIES) else { return exchange };
            let pause = error.retry_after.unwrap_or(Duration::from_millis(250 << tries));
            tokio::time::sleep(pause.min(MAX_BACKOFF)).await;
            if self.is_interrupted() {
                return exchange;
            }
        }
    }

    fn is_interrupted(&self) -> bool {
        self.stats().interruption.is_some()
    }

    fn learn_from(&self, question: &Question, exchange: &Exchange) {
        let mut stats = self.stats();
        if let Some(cost) = exchange.usage.as_ref().and_then(|usage| usage.cost()) {
            *stats.cost.get_or_insert(0.0) += cost;
        }
        if !question.is_long {
            stats.timings.add(exchange);
        }
        if question.api == Api::Chat {
            stats.reasoning_field = stats.reasoning_field.or(exchange.reasoning_field);
            stats.has_parsed_call |= !is_forced(&question.chat) && !exchange.message.tool_calls.is_empty();
        }
        if let Some(stall) = stall(exchange).filter(|_| !question.was_too_slow(exchange)) {
            stats.stalls += 1;
            if stats.stalls == MAX_STALLS {
                stats.interruption = Some(stall.clone());
            }
        }
    }

    /// The API key is removed before anything is quoted, since an excerpt could hold half of it.
    fn reply(&self, question: Question, mode: Mode, mut exchange: Exchange, frames: Frames) -> Reply {
        let endpoint = &self.target.server.endpoint;
        exchange.transcript = text::excerpt(&exchange.transcript, MAX_TRANSCRIPT_BYTES);
        for call in &mut exchange.message.tool_calls {
            call.arguments = endpoint.without_key(&call.arguments);
        }
        let content = endpoint.without_key(&exchange.message.text());
        let reasoning = endpoint.without_key(exchange.message.reasoning.as_deref().unwrap_or_default());
        Reply { question, mode, exchange, frames, content, reasoning }
    }
}

fn stall(exchange: &Exchange) -> Option<&Error> {
    exchange.error.as_ref().filter(|error| error.kind == ErrorKind::Stalled)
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
