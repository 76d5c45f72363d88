//! Follows one request for the inspector.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Instant, SystemTime},
};

use axum::http::HeaderMap;
use truetoken_codec::{Faults, Message, Role, ToolCall};
use truetoken_turn::{Event, Output, Plan, Record, Request, Route, SharedTrace, Trace};

use super::{
    Inspector,
    paged::Paged,
    turn::{ClientError, RUNNING, Summary, Times, Turn, excerpt, milliseconds, texts},
};
use crate::{access::Caller, api::Api, body::Fields, failure::Failure, session_key};

/// A turn in progress, which its request writes and the page reads. Clones share it.
#[derive(Clone)]
pub(super) struct RunningTurn(Arc<Mutex<Progress>>);

struct Progress {
    turn: Turn,
    trace: SharedTrace,
}

impl RunningTurn {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn summary(&self) -> Summary {
        let Progress { turn, trace } = &*self.lock();
        let mut summary = Summary::clone(&turn.summary);
        summary.ms = milliseconds(turn.began.elapsed());
        summary.note_trace(&trace.lock());
        summary
    }

    /// A copy of the turn as far as it has come.
    pub(super) fn snapshot(&self) -> Turn {
        let progress = self.lock();
        let mut turn = progress.turn.clone();
        turn.summary_mut().ms = milliseconds(progress.turn.began.elapsed());
        turn.adopt(progress.trace.lock().clone());
        turn
    }
}

/// The inspector's side of one request. [`Recording::end`] must be called, or the turn is listed as running for ever.
pub(crate) struct Recording {
    inspector: Arc<Inspector>,
    running: RunningTurn,
    is_model_named: bool,
    /// What the client has been streamed, once that is anything. It is kept here, so that a chunk needs no lock.
    streamed: Option<Streamed>,
}

#[derive(Default)]
struct Streamed {
    reasoning: String,
    content: String,
    calls: Vec<ToolCall>,
}

impl Recording {
    pub(crate) fn begin<A: Api>(
        inspector: &Arc<Inspector>,
        request_id: Arc<str>,
        key_name: Option<&str>,
    ) -> Self {
        let number = inspector.store.next_number();
        let summary = Summary {
            number,
            request_id,
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            api: A::NAME,
            caller: key_name.map(Into::into),
            outcome: RUNNING,
            ..Summary::default()
        };
        let turn = Turn {
            summary: Arc::new(summary),
            caller_id: None,
            began: Instant::now(),
            times: Times::default(),
            body: Paged::default(),
            read: read_request::<A>,
            prompt: Paged::default(),
            trace: Trace::default(),
            fallback: None,
            sent: None,
            delivered_attempt: None,
            repairs: Faults::default(),
            defects: Faults::default(),
            error: None,
            is_too_large: false,
        };
        let running = RunningTurn(Arc::new(Mutex::new(Progress { turn, trace: SharedTrace::default() })));
        inspector.store.begin(number, running.clone());
        Self { inspector: Arc::clone(inspector), running, is_model_named: false, streamed: None }
    }

    pub(crate) fn note_body(&self, body: &[u8]) {
        let body = body.to_vec().into();
        let turn = &mut self.running.lock().turn;
        turn.body = body;
        turn.times.read = Some(turn.began.elapsed());
    }

    /// Notes a request that has been read, and has its session's key.
    pub(crate) fn note_request(
        &self,
        request: &Request,
        headers: &HeaderMap,
        caller: Caller,
        user: Option<&str>,
    ) {
        let turn = &mut self.running.lock().turn;
        turn.caller_id = Some(caller.id());
        let summary = turn.summary_mut();
        summary.caller = summary.caller.take().or_else(|| user.map(excerpt)).filter(|name| !name.is_empty());
        summary.model = request.model.as_deref().map(excerpt).filter(|name| !name.is_empty());
        // Two callers' sessions differ, even where they open alike.
        summary.session = request.session_key.map(|key| format!("{:016x}", key ^ caller.id()));
        summary.session_name = session_key::clients_id(headers).and_then(|id| id.to_str().ok()).map(excerpt);
        summary.is_streamed = request.stream;
        summary.asked = request.conversation.messages.last().map(gist_of_question).unwrap_or_default();
    }

    /// Notes the operator's name for the model, which outranks the client's and the upstream's.
    pub(crate) fn note_model(&mut self, name: &str) {
        self.is_model_named = true;
        self.running.lock().turn.summary_mut().model = Some(name.into());
    }

    /// Has the turn traced.
    pub(crate) fn note_plan(&self, plan: &mut Plan) {
        self.note_route(plan.route());
        let mut progress = self.running.lock();
        progress.trace = plan.trace();
        if !self.is_model_named {
            progress.turn.summary_mut().model = Some(excerpt(plan.model().name()));
        }
    }

    pub(crate) fn note_route(&self, route: &Route) {
        let turn = &mut self.running.lock().turn;
        turn.summary_mut().mode = Some(route.mode().name());
        turn.fallback = match route {
            Route::Fallback(fallback) => Some(fallback.to_string()),
            Route::Tokens | Route::Chat => None,
        };
    }

    /// Notes text or a call that goes to the client's stream.
    pub(crate) fn note_streamed(&mut self, event: &Event) {
        let streamed = self.streamed.get_or_insert_with(|| {
            let turn = &mut self.running.lock().turn;
            turn.times.first_sent = Some(turn.began.elapsed());
            Streamed::default()
        });
        match (event, streamed.calls.last_mut()) {
            (Event::Reasoning(text), _) => streamed.reasoning.push_str(text),
            (Event::Content(text), _) => streamed.content.push_str(text),
            (Event::Arguments(text), Some(call)) => call.arguments.push_str(text),
            (Event::Call(call), _) => streamed.calls.push(call.clone()),
            _ => {}
        }
    }

    pub(crate) fn note_delivered(&self, record: &Record) {
        let Progress { turn, trace } = &mut *self.running.lock();
        turn.delivered_attempt = delivered_attempt(&trace.lock(), &record.output);
        turn.sent = Some(record.message.clone());
        turn.repairs = record.repairs.clone();
        turn.defects = record.defects.clone();
        let summary = turn.summary_mut();
        summary.faults.extend(record.repairs.iter().chain(&*record.defects).map(|fault| fault.kind.name()));
        summary.answered = gist_of_reply(&record.message);
        if let Some(usage) = &record.usage {
            summary.prompt_tokens = Some(usage.prompt_tokens);
            summary.cached_tokens = usage.cached_tokens();
            summary.completion_tokens = Some(usage.completion_tokens);
        }
    }

    pub(crate) fn note_failure(&self, failure: &Failure) {
        let turn = &mut self.running.lock().turn;
        let message = failure.message();
        turn.summary_mut().answered = excerpt(&message);
        turn.error = Some(ClientError { status: failure.status.as_u16(), code: failure.code, message });
    }

    /// Hands the turn to the store.
    pub(crate) fn end(self, outcome: &'static str) {
        self.inspector.store.end(self.take_turn(outcome));
    }

    fn take_turn(&self, outcome: &'static str) -> Turn {
        let progress = self.running.lock();
        let mut turn = progress.turn.clone();
        turn.adopt(std::mem::take(&mut *progress.trace.lock()));
        let elapsed = turn.began.elapsed();
        turn.times.ended = Some(elapsed);
        turn.sent = turn.sent.or_else(|| self.streamed.as_ref().map(Streamed::to_message));
        let summary = turn.summary_mut();
        summary.outcome = outcome;
        summary.ms = milliseconds(elapsed);
        turn
    }
}

impl Streamed {
    fn to_message(&self) -> Message {
        Message {
            reasoning: Some(self.reasoning.clone()).filter(|text| !text.is_empty()),
            tool_calls: self.calls.clone(),
            ..Message::new(Role::Assistant, &self.content)
        }
    }
}

fn read_request<A: Api>(fields: Fields) -> Result<Request, Failure> {
    Ok(A::read(fields)?.request)
}

/// It is the last one, unless the retries were worse than an earlier attempt.
fn delivered_attempt(trace: &Trace, delivered: &Output) -> Option<usize> {
    let is_delivered = |output: &Output| match (output, delivered) {
        (Output::Tokens(traced), Output::Tokens(delivered)) => traced.ids == delivered.ids,
        (Output::Chat(traced), Output::Chat(delivered)) => traced == delivered,
        _ => false,
    };
    let found = trace.attempts.iter().rposition(|attempt| is_delivered(&attempt.output));
    found.or(trace.attempts.len().checked_sub(1))
}

/// Agents put their own notes before the user's words, so it is the start of the last part.
fn gist_of_question(message: &Message) -> String {
    let text = excerpt(texts(message).next_back().unwrap_or_default());
    if message.role == Role::Tool { format!("Result: {text}") } else { text }
}

/// The start of a reply's first call, or else of its text.
fn gist_of_reply(message: &Message) -> String {
    match message.tool_calls.first() {
        Some(call) => excerpt(&format!("{}({})", excerpt(&call.name), excerpt(&call.arguments))),
        None => excerpt(texts(message).next().unwrap_or_default()),
    }
}
