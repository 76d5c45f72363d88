//! A turn as every API runs it: with dropped reasoning restored, fresh call ids, and its line in the log.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode},
};
use futures_util::{StreamExt, stream::BoxStream};
use rand::distr::{Alphanumeric, SampleString};
use tokio::sync::OwnedSemaphorePermit;
use truetoken_codec::{Fault, FaultKind, ToolCall};
use truetoken_turn::{Error, ErrorKind, Event, Mode, Record, Request};

use crate::{
    Gateway, MAX_TURNS,
    body::{self, Fields},
    budget::Share,
    failure::Failure,
    request_id,
};

const RESTORED: Fault =
    Fault { kind: FaultKind::ReasoningHistory, detail: "the client had dropped reasoning" };

/// The outcome of a request that has no other when it is dropped.
const CANCELLED: &str = "cancelled";

/// An id that nobody can guess, in the characters that every client accepts.
pub(crate) fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), 24))
}

/// One request's place among those in progress. It is counted when dropped, whatever became of it.
pub(crate) struct Ticket {
    gateway: Arc<Gateway>,
    /// Each line of the log names it. A span would do that at a cost to every poll of the stream.
    id: Arc<str>,
    api: &'static str,
    mode: Option<Mode>,
    outcome: &'static str,
    began: Instant,
    _place: OwnedSemaphorePermit,
    /// Until the request takes it along.
    share: Option<Share>,
}

impl Ticket {
    pub(crate) fn take(
        gateway: &Arc<Gateway>,
        api: &'static str,
        headers: &HeaderMap,
    ) -> Result<Self, Failure> {
        let id = request_id::of(headers);
        let place = Arc::clone(&gateway.turns).try_acquire_owned().map_err(|_| {
            let message = format!("the gateway already has {MAX_TURNS} turns in progress; try again shortly");
            let failure = Failure::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", message);
            failure.log(&id, Some(api));
            let labels = [("api", api), ("mode", "none"), ("outcome", "refused")];
            gateway.metrics.requests.get_or_create(&labels).inc();
            failure
        })?;
        gateway.metrics.turns_in_progress.inc();
        Ok(Self {
            gateway: Arc::clone(gateway),
            id,
            api,
            mode: None,
            outcome: CANCELLED,
            began: Instant::now(),
            _place: place,
            share: None,
        })
    }

    /// Reads the request with `translate`, and keeps its share of memory from here on.
    pub(crate) async fn read<T: Send + 'static>(
        &mut self,
        body: Body,
        translate: fn(Fields) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let read = body::read_json(&self.gateway, body, translate).await;
        let (request, share) = read.map_err(|failure| self.refuse(failure))?;
        self.share = Some(share);
        Ok(request)
    }

    /// Notes that the request is refused as it stands.
    fn refuse(&mut self, failure: Failure) -> Failure {
        self.outcome = "refused";
        failure.log(&self.id, Some(self.api));
        failure
    }

    /// Starts the turn. `caller` is whose reasoning it may be given.
    pub(crate) async fn start(mut self, mut request: Request, caller: u64) -> Result<Turn, Failure> {
        let gateway = Arc::clone(&self.gateway);
        let driver = gateway.link.driver().await.map_err(|error| self.fail(error))?;
        let mode = driver.mode_for(&request).map_err(|error| self.fail(error))?;
        self.mode = Some(mode);
        if let Some(field) = driver.beyond_token_mode(&request) {
            tracing::info!(request_id = &*self.id, field = format!("{field:.64}"), "going by chat mode");
            gateway.metrics.chat_fallbacks.inc();
        }
        let restored = self.prepare(&mut request, caller)?;
        gateway.metrics.attempts.inc();
        Ok(Turn {
            model: driver.model().or(request.model.as_deref()).unwrap_or_default().into(),
            events: driver.run(request),
            ticket: self,
            caller,
            restored,
            attempts: 1,
            call_ids: Vec::new(),
            finished: None,
        })
    }

    /// Counts the tokens of the prompt that [`Self::start`] would send.
    pub(crate) async fn count(mut self, mut request: Request, caller: u64) -> Result<usize, Failure> {
        let gateway = Arc::clone(&self.gateway);
        let driver = gateway.link.driver().await.map_err(|error| self.fail(error))?;
        self.mode = driver.mode_for(&request).ok();
        self.prepare(&mut request, caller)?;
        let count = driver.count_prompt(request).await.map_err(|error| self.fail(error))?;
        self.outcome = "counted";
        Ok(count)
    }

    /// Gives the request its id, its share of memory and the reasoning that it lacks. Returns whether it lacked any.
    fn prepare(&mut self, request: &mut Request, caller: u64) -> Result<bool, Failure> {
        let mut share = self.share.take().unwrap_or_else(|| self.gateway.budget.share());
        let restored = self.gateway.memory.restore(caller, &mut request.conversation.messages, &mut share);
        request.id = Some(Arc::clone(&self.id));
        request.tether = Some(Arc::new(share));
        restored.map_err(|failure| self.refuse(failure))
    }

    fn fail(&mut self, error: Error) -> Failure {
        self.outcome = match error.kind {
            ErrorKind::Refused | ErrorKind::ContextOverflow => "refused",
            _ => "error",
        };
        if let ErrorKind::Unrecovered(fault) = error.kind {
            self.gateway.metrics.defects.get_or_create(&[("kind", fault.kind.name())]).inc();
        }
        let cause = error.loggable();
        let (api, mode) = (self.api, self.mode.map(Mode::name));
        tracing::warn!(
            request_id = &*self.id,
            api,
            mode,
            error = error.kind.name(),
            upstream_status = error.status,
            cause,
            "turn failed"
        );
        error.into()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let metrics = &self.gateway.metrics;
        let labels =
            [("api", self.api), ("mode", self.mode.map_or("none", Mode::name)), ("outcome", self.outcome)];
        metrics.requests.get_or_create(&labels).inc();
        metrics.turns_in_progress.dec();
        if self.outcome == CANCELLED {
            let (mode, ms) = (self.mode.map(Mode::name), self.began.elapsed().as_millis() as u64);
            tracing::info!(request_id = &*self.id, api = self.api, mode, ms, "turn cancelled");
        }
    }
}

/// A turn in progress. Dropping it stops the model.
pub(crate) struct Turn {
    /// The name under which the model is asked.
    pub(crate) model: String,
    events: BoxStream<'static, Result<Event, Error>>,
    ticket: Ticket,
    caller: u64,
    restored: bool,
    attempts: u32,
    /// The ids of the calls that the client has been shown.
    call_ids: Vec<String>,
    /// The finished turn, while its calls are being shown.
    finished: Option<Box<Record>>,
}

/// What a client is shown of a turn.
pub(crate) enum Step {
    Reasoning(String),
    Content(String),
    /// A call: whole, or under `--stream-arguments` as far as it is written.
    Call(ToolCall),
    /// More of the last call's arguments.
    Arguments(String),
    /// The last step. The record's calls have the ids that the client has seen.
    Done(Box<Record>),
}

impl Turn {
    /// The next step. It is cancel safe, and must not be called after the last step or a failure.
    pub(crate) async fn next(&mut self) -> Result<Step, Failure> {
        loop {
            if let Some(record) = self.finished.take() {
                let Some(call) = record.message.tool_calls.get(self.call_ids.len()).cloned() else {
                    return Ok(Step::Done(record));
                };
                self.finished = Some(record);
                return Ok(self.show(call));
            }
            let ended = || Err(Error::new(ErrorKind::Broken, "the turn ended without a result"));
            match self.events.next().await.unwrap_or_else(ended) {
                Ok(Event::Reasoning(text)) => return Ok(Step::Reasoning(text)),
                Ok(Event::Content(text)) => return Ok(Step::Content(text)),
                Ok(Event::Done(mut record)) => {
                    self.finish(&mut record);
                    self.finished = Some(record);
                }
                Ok(Event::Call(call)) => return Ok(self.show(ToolCall { id: fresh_id("call_"), ..call })),
                Ok(Event::Arguments(text)) => return Ok(Step::Arguments(text)),
                Ok(Event::Retrying(_)) => {
                    self.attempts += 1;
                    self.ticket.gateway.metrics.attempts.inc();
                }
                Ok(_) => {}
                Err(error) => {
                    self.ticket.gateway.link.observe(Some(&error));
                    return Err(self.ticket.fail(error));
                }
            }
        }
    }

    /// The whole turn, for a client that does not stream.
    pub(crate) async fn into_record(mut self) -> Result<Record, Failure> {
        loop {
            if let Step::Done(record) = self.next().await? {
                return Ok(*record);
            }
        }
    }

    fn show(&mut self, call: ToolCall) -> Step {
        self.call_ids.push(call.id.clone());
        Step::Call(call)
    }

    fn finish(&mut self, record: &mut Record) {
        let gateway = &self.ticket.gateway;
        gateway.link.observe(None);
        record.repairs.extend(self.restored.then_some(RESTORED));
        if let Some(observer) = &gateway.settings.observer {
            observer(record);
        }
        // The model's own ids repeat across conversations, and have characters that some clients refuse.
        for (place, call) in record.message.tool_calls.iter_mut().enumerate() {
            call.id = self.call_ids.get(place).cloned().unwrap_or_else(|| fresh_id("call_"));
        }
        gateway.memory.remember(self.caller, &record.message);
        self.ticket.outcome = record.finish.name();
        self.report(record);
    }

    fn report(&self, record: &Record) {
        let metrics = &self.ticket.gateway.metrics;
        let elapsed = self.ticket.began.elapsed();
        metrics.turn_seconds.observe(elapsed.as_secs_f64());
        for (counters, faults) in [(&metrics.repairs, &record.repairs), (&metrics.defects, &record.defects)] {
            // Once a turn for each kind, so that a count divided by requests is a rate.
            for kind in faults.iter().map(|fault| fault.kind).collect::<BTreeSet<_>>() {
                counters.get_or_create(&[("kind", kind.name())]).inc();
            }
        }
        let usage = record.usage.as_ref();
        if let Some(usage) = usage {
            metrics.tokens.get_or_create(&[("kind", "prompt")]).inc_by(usage.prompt_tokens as u64);
            metrics.tokens.get_or_create(&[("kind", "completion")]).inc_by(usage.completion_tokens as u64);
        }
        tracing::info!(
            request_id = &*self.ticket.id,
            api = self.ticket.api,
            mode = self.ticket.mode.map(Mode::name),
            finish = record.finish.name(),
            attempts = self.attempts,
            prompt_tokens = usage.map(|usage| usage.prompt_tokens),
            completion_tokens = usage.map(|usage| usage.completion_tokens),
            ms = elapsed.as_millis() as u64,
            repairs = listed(&record.repairs),
            defects = listed(&record.defects),
            "turn"
        );
    }
}

fn listed(faults: &[Fault]) -> Option<String> {
    let faults: Vec<_> = faults.iter().map(|fault| format!("{}: {}", fault.kind, fault.detail)).collect();
    (!faults.is_empty()).then(|| faults.join("; "))
}
