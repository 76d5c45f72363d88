//! All that a turn's attempts wrote, and when, for someone who asks afterwards why it went as it did.
//!
//! Unlike a [`TurnLog`](crate::TurnLog), a trace holds the caller's text. A turn has none unless it is asked for.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use serde_json::Value;
use truetoken_codec::{Family, Fault, Faults, Reading};

use super::{Attempts, Ending, Prepared, Remedy};
use crate::{
    Dialect, Error, Mode, Model, Output, Policy, Request, ServedModel, Session,
    chat::ChatAttempt,
    history::attachments,
    route::{self, Ways},
};

/// How often the output of an attempt in progress is copied to its trace.
const COPY_INTERVAL: Duration = Duration::from_millis(500);

/// A turn as far as it has come.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The rendered conversation, in token mode.
    pub prompt: Option<Vec<u32>>,
    /// What was put right in the request and its history.
    pub request_repairs: Faults,
    /// Every attempt that has begun.
    pub attempts: Vec<TracedAttempt>,
    setting: Option<Setting>,
}

/// What a request was made ready with.
#[derive(Clone)]
pub(super) struct Setting {
    pub(super) model: Arc<Model>,
    pub(super) policy: Arc<Policy>,
    pub(super) session: Option<Session>,
    pub(super) ways: Ways,
}

/// One try at a turn, as far as it has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TracedAttempt {
    /// What recovery did to begin it. The first has none.
    pub recovery: Option<&'static str>,
    /// In token mode, how many ids at its start are those of the attempt before.
    pub kept_ids: usize,
    /// What the model wrote. Ids come without their prompt, which the trace has once.
    pub output: Output,
    /// What the parser made of that.
    pub reading: Reading,
    /// What ended it, unless it is still running, failed or was cancelled.
    pub ending: Option<&'static str>,
    /// What was wrong with its output.
    pub fault: Option<Fault>,
    /// When each of its steps came.
    pub times: AttemptTimes,
}

/// When an attempt's steps came.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttemptTimes {
    /// Its request was ready to be sent.
    pub began: Instant,
    /// The model's first output arrived.
    pub first_output: Option<Instant>,
    /// The output had left the reasoning, or was seen to have none.
    pub past_reasoning: Option<Instant>,
    /// It went on after its server had broken off.
    pub resumed: Vec<Instant>,
    /// It ended, in whatever way.
    pub ended: Option<Instant>,
}

impl Trace {
    /// The model that the turn ran on, if it came so far.
    pub fn model(&self) -> Option<&Model> {
        self.setting.as_ref().map(|setting| &*setting.model)
    }

    /// The turn's `request` as a chat request for its server, with the operator's defaults and the history repaired.
    /// If the turn never reached a model, it has neither, and is for any server.
    pub fn chat_body(&self, mut request: Request) -> Result<Value, Error> {
        let Some(Setting { model, policy, session, ways }) = &self.setting else {
            let listed = ServedModel::named(request.model.as_deref().unwrap_or_default());
            let attempt = ChatAttempt::first(Prepared::as_given(request, Family::PLAIN), listed.into());
            return Ok(Dialect::GENERIC.0.chat_body(&attempt));
        };
        policy.defaults.fill(&mut request);
        request.prefill = route::is_prefill(&request, ways);
        attachments::replace_with_notes(
            &mut request.conversation.messages,
            ways.attachments,
            &mut request.repairs,
        );
        let turn = Prepared::new(request, model, Mode::Chat, session.as_ref())?;
        let dialect = model.server().map_or(Dialect::GENERIC, |server| server.dialect);
        Ok(dialect.0.chat_body(&ChatAttempt::first(turn, Arc::clone(&model.listed))))
    }
}

/// A [`Trace`] that a turn writes and its caller reads. Clones share it.
#[derive(Clone, Default)]
pub struct SharedTrace(Arc<Mutex<Trace>>);

impl SharedTrace {
    /// The trace so far. The turn waits while it is held.
    pub fn lock(&self) -> MutexGuard<'_, Trace> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_request(&self, setting: Setting, turn: &Prepared) {
        let mut trace = self.lock();
        trace.setting = Some(setting);
        trace.request_repairs = turn.request.repairs.clone();
        trace.prompt = None;
    }
}

/// Writes a turn's attempts to its trace.
pub(super) struct Tracer {
    trace: SharedTrace,
    /// Of the latest attempt. They are kept here, so that most chunks need no lock.
    times: AttemptTimes,
    copied_at: Instant,
    resumes: u32,
}

impl Tracer {
    /// Notes the attempt that `mode` has begun with.
    pub(super) fn new(trace: SharedTrace, mode: &impl Attempts) -> Self {
        let now = Instant::now();
        // Nothing else makes a turn begin twice.
        let is_second_run = !trace.lock().attempts.is_empty();
        let recovery = is_second_run.then_some("asked again without the attachments, which were refused");
        let mut tracer = Self { trace, times: AttemptTimes::new(now), copied_at: now, resumes: 0 };
        tracer.begin(mode, recovery);
        tracer
    }

    /// Notes the attempt that `mode` has begun for `remedy`.
    pub(super) fn note_retry(&mut self, mode: &impl Attempts, remedy: &Remedy) {
        let is_token_mode = self.trace.lock().prompt.is_some();
        let recovery = match remedy {
            _ if is_token_mode => remedy.description(),
            Remedy::Answer { or_force_call: true } => "asked again, for a call",
            Remedy::HideTools | Remedy::AnswerWithoutCalls => Remedy::HideTools.description(),
            _ => "asked again",
        };
        self.begin(mode, Some(recovery));
    }

    fn begin(&mut self, mode: &impl Attempts, recovery: Option<&'static str>) {
        self.times = AttemptTimes::new(Instant::now());
        let output = mode.output();
        let mut trace = self.trace.lock();
        let kept_ids = trace.attempts.last().map_or(0, |before| shared_ids(&before.output, &output));
        trace.attempts.push(TracedAttempt {
            recovery,
            kept_ids,
            output,
            reading: Reading::default(),
            ending: None,
            fault: None,
            times: self.times.clone(),
        });
    }

    /// Notes that the attempt has advanced.
    pub(super) fn note_progress(&mut self, mode: &impl Attempts) {
        let now = Instant::now();
        let reading = mode.reading();
        let mut is_news = now.duration_since(self.copied_at) >= COPY_INTERVAL;
        if mode.resumes() > self.resumes {
            self.resumes = mode.resumes();
            self.times.resumed.push(now);
            is_news = true;
        }
        if self.times.first_output.is_none() && has_output(mode) {
            self.times.first_output = Some(now);
            is_news = true;
        }
        if self.times.past_reasoning.is_none() && self.times.first_output.is_some() {
            // A chat server sends reasoning in a field of its own, which no marker opens or closes.
            let has_answered = !reading.content.is_empty() || mode.calls().next().is_some();
            let has_closed = reading.saw_reasoning_marker && !reading.in_reasoning;
            self.times.past_reasoning = (has_answered || has_closed).then_some(now);
        }
        if is_news {
            self.copied_at = now;
            self.copy(mode.output(), reading);
        }
    }

    /// Notes that the attempt has ended: with an `ending`, or else by a failure or because its caller left.
    pub(super) fn note_end(&mut self, output: Output, reading: &Reading, ending: Option<Ending>) {
        if self.times.ended.is_some() {
            return;
        }
        self.times.ended = Some(Instant::now());
        self.copy(output, reading);
        self.edit(|attempt| attempt.ending = ending.map(Ending::name));
    }

    pub(super) fn note_fault(&self, fault: Option<Fault>) {
        self.edit(|attempt| attempt.fault = fault);
    }

    fn copy(&self, output: Output, reading: &Reading) {
        self.edit(|attempt| {
            attempt.output = output;
            attempt.reading = reading.clone();
            attempt.times = self.times.clone();
        });
    }

    /// The caller may have taken the trace already.
    fn edit(&self, change: impl FnOnce(&mut TracedAttempt)) {
        if let Some(latest) = self.trace.lock().attempts.last_mut() {
            change(latest);
        }
    }
}

impl AttemptTimes {
    fn new(began: Instant) -> Self {
        Self { began, first_output: None, past_reasoning: None, resumed: Vec::new(), ended: None }
    }
}

/// Chat servers count tokens only at the end, and in token mode a retry's reading begins with what was kept.
fn has_output(mode: &impl Attempts) -> bool {
    let spent = mode.tokens_spent();
    if spent.prompt > 0 {
        return spent.completion > 0;
    }
    let reading = mode.reading();
    !reading.reasoning.is_empty() || !reading.content.is_empty() || mode.calls().next().is_some()
}

/// How many ids two attempts begin with alike. One that we put in is not the model's, even if it is the same id.
fn shared_ids(before: &Output, after: &Output) -> usize {
    let (Output::Tokens(before), Output::Tokens(after)) = (before, after) else { return 0 };
    let before = before.ids.iter().zip(&before.chosen);
    let after = after.ids.iter().zip(&after.chosen);
    before.zip(after).take_while(|(before, after)| before == after).count()
}
