//! What operators see of each request for a turn: its metrics, its lines in the log, and the [`Observer`]'s call.
//!
//! [`Observer`]: crate::Observer

mod metrics;

use std::{sync::Arc, time::Instant};

use axum::http::HeaderMap;
use tokio::sync::OwnedSemaphorePermit;
use truetoken_codec::Fault;
use truetoken_turn::{Error, ErrorKind, Mode, Record};

pub(crate) use self::metrics::Metrics;
use crate::{Gateway, MAX_TURNS, failure::Failure, request_id};

/// The outcome of a request that has no other when it is dropped.
const CANCELLED: &str = "cancelled";
const REFUSED: &str = "refused";

/// Follows one request from its admission. It counts the request when dropped, whatever became of it.
pub(crate) struct RequestTracker {
    gateway: Arc<Gateway>,
    /// Each line of the log names it. A span would do that at a cost to every poll of the stream.
    request_id: Arc<str>,
    api: &'static str,
    mode: Option<Mode>,
    outcome: &'static str,
    attempts: u32,
    began: Instant,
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
            gateway.metrics.count_request(api, None, REFUSED);
            return Err(failure);
        };
        gateway.metrics.turns_in_progress.inc();
        Ok(Self {
            gateway: Arc::clone(gateway),
            request_id,
            api,
            mode: None,
            outcome: CANCELLED,
            attempts: 0,
            began: Instant::now(),
            _turn_slot: turn_slot,
        })
    }

    pub(crate) fn request_id(&self) -> Arc<str> {
        Arc::clone(&self.request_id)
    }

    pub(crate) fn set_mode(&mut self, mode: Option<Mode>) {
        self.mode = mode;
    }

    /// Notes that token mode cannot honour the request's `field`.
    pub(crate) fn note_chat_fallback(&self, field: &str) {
        tracing::info!(request_id = &*self.request_id, field = format!("{field:.64}"), "going by chat mode");
        self.gateway.metrics.chat_fallbacks.inc();
    }

    pub(crate) fn note_attempt(&mut self) {
        self.attempts += 1;
        self.gateway.metrics.attempts.inc();
    }

    /// Notes that the request got the length of its prompt, which is all that it asked for.
    pub(crate) fn note_counted(&mut self) {
        self.outcome = "counted";
    }

    pub(crate) fn note_delivered(&mut self, record: &Record) {
        if let Some(observer) = &self.gateway.settings.observer {
            observer(record);
        }
        self.outcome = record.finish.name();
        let elapsed = self.began.elapsed();
        self.gateway.metrics.count_turn(record, elapsed);
        let usage = record.usage.as_ref();
        tracing::info!(
            request_id = &*self.request_id,
            api = self.api,
            mode = self.mode.map(Mode::name),
            finish = record.finish.name(),
            attempts = self.attempts,
            prompt_tokens = usage.map(|usage| usage.prompt_tokens),
            completion_tokens = usage.map(|usage| usage.completion_tokens),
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
        failure
    }

    /// Notes that the driver gave no turn, and returns what the client is told.
    pub(crate) fn fail(&mut self, error: Error) -> Failure {
        self.outcome = match error.kind {
            ErrorKind::Refused | ErrorKind::ContextOverflow => REFUSED,
            _ => "error",
        };
        if let ErrorKind::Unrecovered(fault) = error.kind {
            self.gateway.metrics.count_defects(&[fault]);
        }
        tracing::warn!(
            request_id = &*self.request_id,
            api = self.api,
            mode = self.mode.map(Mode::name),
            error = error.kind.name(),
            upstream_status = error.status,
            cause = error.loggable(),
            "turn failed"
        );
        error.into()
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        self.gateway.metrics.count_request(self.api, self.mode, self.outcome);
        self.gateway.metrics.turns_in_progress.dec();
        if self.outcome == CANCELLED {
            tracing::info!(
                request_id = &*self.request_id,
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
