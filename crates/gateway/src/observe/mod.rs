//! What operators see of each request for a turn: its metrics, its lines in the log, the [`Observer`]'s call, and
//! its page in the inspector.
//!
//! [`Observer`]: crate::Observer

mod metrics;
mod turn;

use std::{sync::Arc, time::Instant};

use axum::http::HeaderMap;
use tokio::sync::OwnedSemaphorePermit;
use truetoken_codec::{Conversation, Fault};
use truetoken_turn::{Error, ErrorKind, Event, Mode, Plan, Record, Route, TokenCounts, TurnLog};

use self::metrics::ModelMetrics;
pub use self::metrics::OutsideCounter;
pub(crate) use self::{metrics::Metrics, turn::ObservedTurn};
use crate::{
    EndedTurn, Gateway, MAX_TURNS, Served, access, api::Api, failure::Failure, inspector::Recording,
    request_id,
};

/// The outcome of a request that has no other when it is dropped.
const CANCELLED: &str = "cancelled";
const REFUSED: &str = "refused";

/// Follows one request from its admission. It counts the request when dropped, whatever became of it.
pub(crate) struct RequestTracker {
    gateway: Arc<Gateway>,
    /// Each line of the log names it. A span would do that at a cost to every poll of the stream.
    request_id: Arc<str>,
    key_name: Option<Arc<str>>,
    api: &'static str,
    /// Its place among the gateway's models, once that is known.
    model: Option<usize>,
    /// What was asked, if the model has an observer to tell.
    conversation: Option<Conversation>,
    mode: Option<Mode>,
    outcome: &'static str,
    attempts: usize,
    /// What the attempts took beyond the turn that was delivered.
    retry_tokens: Option<TokenCounts>,
    resumes: u32,
    is_streamed: bool,
    began: Instant,
    first_text_at: Option<Instant>,
    recording: Option<Recording>,
    _turn_slot: OwnedSemaphorePermit,
}

impl RequestTracker {
    /// Takes one of the slots for turns in progress, or refuses the request if none is free.
    pub(crate) fn admit(
        gateway: &Arc<Gateway>,
        api: &'static str,
        headers: &HeaderMap,
    ) -> Result<Self, Failure> {
        let request_id = request_id::of(headers);
        let Ok(turn_slot) = Arc::clone(&gateway.turn_slots).try_acquire_owned() else {
            let failure = Failure::overloaded(format!(
                "the gateway already has {MAX_TURNS} turns in progress; try again shortly"
            ));
            log_refusal(&failure, &request_id, Some(api));
            gateway.metrics.of(None).count_request(api, None, REFUSED);
            return Err(failure);
        };
        gateway.metrics.turns_in_progress.inc();
        Ok(Self {
            gateway: Arc::clone(gateway),
            request_id,
            key_name: access::key_name(gateway, headers),
            api,
            model: None,
            conversation: None,
            mode: None,
            outcome: CANCELLED,
            attempts: 0,
            retry_tokens: None,
            resumes: 0,
            is_streamed: false,
            began: Instant::now(),
            first_text_at: None,
            recording: None,
            _turn_slot: turn_slot,
        })
    }

    /// Has the inspector follow the request, if there is one.
    pub(crate) fn begin_recording<A: Api>(&mut self) {
        if let Some(inspector) = &self.gateway.inspector {
            self.recording =
                Some(Recording::begin::<A>(inspector, self.request_id(), self.key_name.as_deref()));
        }
    }

    /// Tells the inspector something, if it follows the request.
    pub(crate) fn record(&mut self, note: impl FnOnce(&mut Recording)) {
        if let Some(recording) = &mut self.recording {
            note(recording);
        }
    }

    pub(crate) fn request_id(&self) -> Arc<str> {
        Arc::clone(&self.request_id)
    }

    pub(crate) fn note_model(&mut self, model: usize) {
        self.model = Some(model);
        if let (Some(recording), Some(name)) = (&mut self.recording, self.gateway.models[model].name()) {
            recording.note_model(name);
        }
    }

    /// Keeps a copy for the model's observer, since a turn that fails leaves no record.
    pub(crate) fn note_conversation(&mut self, conversation: &Conversation) {
        if self.served().is_some_and(|served| served.observer.is_some()) {
            self.conversation = Some(conversation.clone());
        }
    }

    fn tell_observer(&mut self, outcome: Result<&Record, &Error>) {
        if let Some(conversation) = self.conversation.take()
            && let Some(observer) = self.served().and_then(|served| served.observer.as_ref())
        {
            let key_name = self.key_name.as_deref();
            observer(EndedTurn { request_id: &self.request_id, key_name, conversation, outcome });
        }
    }

    fn served(&self) -> Option<&Served> {
        self.gateway.models.get(self.model?)
    }

    fn model_name(&self) -> Option<&str> {
        self.served()?.name()
    }

    fn metrics(&self) -> ModelMetrics<'_> {
        self.gateway.metrics.of(self.model_name())
    }

    /// Notes the route that the request takes, and the fields that have no effect on it.
    pub(crate) fn note_plan(&mut self, plan: &Plan) {
        self.mode = Some(plan.route().mode());
        self.is_streamed = plan.request().stream;
        let ignored = plan.ignored_fields();
        if ignored.is_empty() {
            return;
        }
        self.metrics().count_ignored_fields();
        for field in self.gateway.metrics.newly_ignored(&ignored) {
            tracing::info!(
                request_id = &*self.request_id,
                field,
                "ignoring a field that token mode does not know"
            );
        }
    }

    /// Notes that the turn has given text or a call.
    fn note_output(&mut self, event: &Event) {
        if self.is_streamed {
            self.record(|recording| recording.note_streamed(event));
        }
        if self.is_streamed && self.first_text_at.is_none() {
            self.first_text_at = Some(Instant::now());
            self.metrics().time_first_token(self.began.elapsed());
        }
    }

    /// Notes how the turn went, once it has ended in whatever way.
    fn note_attempts(&mut self, log: &TurnLog, delivered: Option<&Record>) {
        self.mode = Some(log.route.mode());
        self.record(|recording| recording.note_route(&log.route));
        if let Route::Fallback(fallback) = &log.route {
            let request_id = &*self.request_id;
            tracing::info!(
                request_id,
                field = fallback.field,
                reason = fallback.reason,
                "going by chat mode"
            );
            self.metrics().count_fallback();
        }
        self.metrics().count_continuity(log);
        self.resumes = log.resumes;
        self.attempts = log.attempts.len();
        if self.attempts > 1 {
            // The first was counted when it began.
            self.metrics().count_attempts(self.attempts - 1);
            let usage = delivered.and_then(|record| record.usage.as_ref());
            let retry_tokens = log.tokens_spent().less(usage.map(|usage| usage.counts()).unwrap_or_default());
            self.metrics().count_retry_tokens(retry_tokens);
            self.retry_tokens = Some(retry_tokens);
        }
    }

    /// Notes that the request got the length of its prompt, which is all that it asked for.
    pub(crate) fn note_counted(&mut self) {
        self.outcome = "counted";
    }

    fn note_delivered(&mut self, record: &Record) {
        self.tell_observer(Ok(record));
        self.record(|recording| recording.note_delivered(record));
        self.outcome = record.finish.name();
        let elapsed = self.began.elapsed();
        self.metrics().count_turn(record, elapsed, self.key_name.as_deref());
        let usage = record.usage.as_ref();
        // A turn of calls alone is held until it ends, and so shows no speed.
        let has_text = record.message.reasoning.is_some() || !record.message.content.is_empty();
        if let (Some(usage), Some(first_text_at), true) = (usage, self.first_text_at, has_text) {
            self.metrics().time_output(usage.completion_tokens, first_text_at.elapsed());
        }
        tracing::info!(
            request_id = &*self.request_id,
            key = self.key_name.as_deref(),
            model = self.model_name(),
            api = self.api,
            mode = self.mode.map(Mode::name),
            finish = record.finish.name(),
            attempts = self.attempts,
            resumes = (self.resumes > 0).then_some(self.resumes),
            prompt_tokens = usage.map(|usage| usage.prompt_tokens),
            completion_tokens = usage.map(|usage| usage.completion_tokens),
            retry_prompt_tokens = self.retry_tokens.map(|tokens| tokens.prompt),
            retry_completion_tokens = self.retry_tokens.map(|tokens| tokens.completion),
            ms = elapsed.as_millis() as u64,
            repairs = describe(&record.repairs),
            defects = describe(&record.defects),
            "turn"
        );
    }

    /// Notes that the gateway itself refuses the request.
    pub(crate) fn refuse(&mut self, failure: Failure) -> Failure {
        self.outcome = REFUSED;
        log_refusal(&failure, &self.request_id, Some(self.api));
        self.record(|recording| recording.note_failure(&failure));
        failure
    }

    /// Notes that the driver gave no turn, and returns what the client is told.
    pub(crate) fn fail(&mut self, error: Error) -> Failure {
        self.tell_observer(Err(&error));
        self.outcome = match error.kind {
            ErrorKind::Refused | ErrorKind::ContextOverflow => REFUSED,
            _ => "error",
        };
        if let ErrorKind::Unrecovered(fault) = error.kind {
            self.metrics().count_defects(&[fault]);
        }
        tracing::warn!(
            request_id = &*self.request_id,
            key = self.key_name.as_deref(),
            model = self.model_name(),
            api = self.api,
            mode = self.mode.map(Mode::name),
            error = error.kind.name(),
            upstream_status = error.status,
            attempts = self.attempts,
            retry_prompt_tokens = self.retry_tokens.map(|tokens| tokens.prompt),
            retry_completion_tokens = self.retry_tokens.map(|tokens| tokens.completion),
            cause = error.loggable(),
            "turn failed"
        );
        let failure = error.into();
        self.record(|recording| recording.note_failure(&failure));
        failure
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        self.metrics().count_request(self.api, self.mode, self.outcome);
        self.gateway.metrics.turns_in_progress.dec();
        if let Some(recording) = self.recording.take() {
            recording.end(self.outcome);
        }
        if self.outcome == CANCELLED {
            tracing::info!(
                request_id = &*self.request_id,
                key = self.key_name.as_deref(),
                model = self.model_name(),
                api = self.api,
                mode = self.mode.map(Mode::name),
                ms = self.began.elapsed().as_millis() as u64,
                "turn cancelled"
            );
        }
    }
}

/// Logs a refusal without its message, which may quote the request.
pub(crate) fn log_refusal(failure: &Failure, request_id: &str, api: Option<&str>) {
    tracing::info!(request_id, api, status = failure.status.as_u16(), code = failure.code, "request refused");
}

fn describe(faults: &[Fault]) -> Option<String> {
    if faults.is_empty() {
        return None;
    }
    let lines: Vec<_> = faults.iter().map(|fault| format!("{}: {}", fault.kind, fault.detail)).collect();
    Some(lines.join("; "))
}
