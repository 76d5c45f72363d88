//! The loop of one turn: generate, check, and recover until there is something to deliver.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use truetoken_codec::{Fault, ToolCall};

use super::{
    Attempt, AttemptSettings, Attempts, Ending, Prepared, Remedy,
    check::{Problem, Sent, Verdict, check},
    deliver::{Delivery, Judged},
    events::SharedLog,
    recover::{self, Situation},
    repetition::LoopDetector,
    sent::SentOutput,
    stop::StopStringMatcher,
    trace::{SharedTrace, Tracer},
};
use crate::{
    AttemptLog, Error, ErrorKind, Event, Format, Model, Output, Policy, Session, tokens::PlaceInSession,
    usage::Charges,
};

/// All that a turn runs with, whatever its mode.
pub(super) struct Context {
    pub(super) turn: Arc<Prepared>,
    pub(super) model: Arc<Model>,
    pub(super) policy: Arc<Policy>,
    pub(super) session: Option<Session>,
    /// In token mode, where the turn's ids belong in its session.
    pub(super) place: Option<PlaceInSession>,
    pub(super) log: SharedLog,
    pub(super) trace: Option<SharedTrace>,
}

/// A turn's attempts, and what they have shown.
struct Run<M: Attempts> {
    context: Context,
    mode: M,
    prefill: PrefillText,
    sent: SentOutput,
    /// Whether an attempt has begun and is not yet in the log.
    is_attempting: bool,
    /// The problem of each attempt that was tried again.
    problems: Vec<Problem>,
    charges: Charges,
    reasoning_closed: bool,
    /// The latest attempt that had a problem, but is better than an error.
    last_resort: Option<Judged>,
    tracer: Option<Tracer>,
}

enum Next {
    Retry(Remedy, AttemptSettings),
    Deliver(Box<Judged>),
}

pub(super) fn run<M: Attempts>(context: Context, mode: M) -> BoxStream<'static, Result<Event, Error>> {
    Box::pin(try_stream! {
        let stop_strings = context.turn.request.stop.clone();
        let mut run = Run::new(context, mode);
        let chosen = loop {
            let mut stops = StopStringMatcher::new(&stop_strings);
            let mut loops = LoopDetector::default();
            let ending = loop {
                let ending = run.mode.advance().await?;
                if let Some(tracer) = &mut run.tracer {
                    tracer.note_progress(&run.mode);
                }
                if let Some(ending) = run.watch(&mut stops, &mut loops)?.or(ending) {
                    break ending;
                }
                for event in run.show_progress(&mut stops) {
                    yield event;
                }
            };
            let judged = run.conclude(ending, stops, loops).await?;
            match run.decide(judged)? {
                Next::Deliver(chosen) => break chosen,
                Next::Retry(remedy, settings) => run.retry(remedy, settings)?,
            }
        };
        for event in run.into_delivery().deliver(*chosen)? {
            yield event;
        }
    })
}

impl<M: Attempts> Run<M> {
    fn new(context: Context, mode: M) -> Self {
        Self {
            tracer: context.trace.clone().map(|trace| Tracer::new(trace, &mode)),
            mode,
            prefill: PrefillText::of(&context.turn),
            sent: SentOutput::new(context.session.is_some()),
            is_attempting: true,
            problems: Vec::new(),
            charges: Charges::default(),
            reasoning_closed: false,
            last_resort: None,
            context,
        }
    }

    /// Looks at the attempt so far for a reason of our own to end it.
    fn watch(
        &self,
        stops: &mut StopStringMatcher<'_>,
        loops: &mut LoopDetector,
    ) -> Result<Option<Ending>, Error> {
        self.context.model.check_is_current()?;
        let reading = self.mode.reading();
        if let Some(found) = loops.find(&reading.reasoning) {
            return Ok(Some(Ending::ReasoningLoop(found)));
        }
        stops.text_before_stop(self.prefill.new_content(&reading.content), false);
        Ok(stops.found().map(|_| Ending::StopString))
    }

    /// What a streaming caller can be shown of the attempt so far. A retry may be thrown away, so it shows nothing.
    fn show_progress(&mut self, stops: &mut StopStringMatcher<'_>) -> impl Iterator<Item = Event> + use<M> {
        let request = &self.context.turn.request;
        let shows_unchecked = self.context.policy.stream_arguments;
        let mut reasoning = None;
        let mut content = None;
        let mut calls = Vec::new();
        if request.stream && self.problems.is_empty() {
            let reading = self.mode.reading();
            reasoning = self.sent.follow_reasoning(self.prefill.new_reasoning(&reading.reasoning));
            // Text must not come between the parts of a call, nor outlive a call that is sampled again.
            let is_after_call =
                if shows_unchecked { !self.sent.calls.is_empty() } else { !reading.calls.is_empty() };
            // Words that are sent bind every retry, so they wait where the turn may be rejected for them.
            let is_free_prose = request.format == Format::Text && !self.context.turn.requires_call();
            if !is_after_call && (shows_unchecked || is_free_prose) {
                let text = stops.text_before_stop(self.prefill.new_content(&reading.content), false);
                content = self.sent.follow_content(text);
            }
            if shows_unchecked {
                calls = self.sent.follow_calls(deliverable(self.mode.calls(), &self.context.turn));
            }
        }
        reasoning.into_iter().chain(content).chain(calls)
    }

    /// Ends the attempt, judges it, and logs it.
    async fn conclude(
        &mut self,
        ending: Ending,
        mut stops: StopStringMatcher<'_>,
        mut loops: LoopDetector,
    ) -> Result<Judged, Error> {
        let tokens = self.mode.tokens_spent();
        let traced_output = self.tracer.is_some().then(|| self.mode.output());
        let mut attempt = self.mode.conclude(ending);
        // The end of the output releases what the parser was holding.
        if !matches!(ending, Ending::ReasoningLoop(_))
            && let Some(found) = loops.find(&attempt.reading.reasoning)
        {
            attempt.ending = Ending::ReasoningLoop(found);
        }
        let content =
            stops.text_before_stop(self.prefill.new_content(&attempt.reading.content), true).to_owned();
        if stops.found().is_some() && !matches!(attempt.ending, Ending::ReasoningLoop(_)) {
            attempt.ending = Ending::StopString;
        }
        if let (Some(tracer), Some(output)) = (&mut self.tracer, traced_output) {
            tracer.note_end(output, &attempt.reading, Some(attempt.ending));
        }

        for usage in attempt.discarded.iter().chain(&attempt.usage) {
            self.charges.add(usage);
        }
        // In token mode, a retry's reasoning was closed by us.
        let wrote_own_reasoning = self.problems.is_empty() || matches!(attempt.output, Output::Chat(_));
        self.reasoning_closed |= wrote_own_reasoning && !attempt.reading.in_reasoning;

        let sent = Sent {
            other_words: !self.sent.is_continued_by(&content),
            arguments: !self.sent.calls.is_empty(),
        };
        let (attempt, verdict) = judge(Arc::clone(&self.context.turn), attempt, sent).await?;
        self.log_attempt(AttemptLog { fault: verdict.problem.as_ref().map(Problem::fault), tokens });
        Ok(Judged {
            reasoning: self.prefill.new_reasoning(&attempt.reading.reasoning).into(),
            content,
            stop_string: stops.found().map(Into::into),
            attempt,
            verdict,
        })
    }

    /// An earlier attempt whose calls only broke their schema. The bare server would have delivered them, so they are
    /// better than a retry that is cut.
    fn take_whole_calls(&mut self) -> Option<Box<Judged>> {
        self.last_resort.take_if(|judged| !judged.verdict.calls.is_empty()).map(Box::new)
    }

    fn decide(&mut self, judged: Judged) -> Result<Next, Error> {
        if judged.attempt.ending == Ending::Length
            && let Some(earlier) = self.take_whole_calls()
        {
            return Ok(Next::Deliver(earlier));
        }
        let Context { turn, policy, log, .. } = &self.context;
        let Some(problem) = judged.verdict.problem.clone().filter(|_| policy.recover) else {
            return Ok(Next::Deliver(judged.into()));
        };

        let sampled: Vec<_> = log.lock().attempts.iter().map(|attempt| attempt.tokens.completion).collect();
        let may_loop = self.problems.iter().chain([&problem]).any(Problem::is_repetition);
        let settings = AttemptSettings::for_retry(&turn.request, &sampled, may_loop);
        let attempts = self.problems.len() as u32 + 1;
        let can_retry = settings.max_tokens != Some(0) && self.sent.calls.is_empty();
        let situation = Situation {
            turn,
            reasoning: &judged.attempt.reading.reasoning,
            earlier: &self.problems,
            attempts_left: if can_retry { policy.attempts.get() - attempts } else { 0 },
            reasoning_closed: self.reasoning_closed,
            has_sent_content: !self.sent.content.is_empty(),
        };
        let remedy = recover::remedy(&problem, situation);
        if recover::is_deliverable(&problem, situation) {
            self.last_resort = Some(judged);
        } else if problem == Problem::OnlyCalls {
            // The reasoning led to a forbidden call, and is no answer.
            self.last_resort = None;
        }

        if let Some(remedy) = remedy {
            self.problems.push(problem);
            return Ok(Next::Retry(remedy, settings));
        }
        if let Some(judged) = self.last_resort.take() {
            return Ok(Next::Deliver(judged.into()));
        }
        // A retry that took another way is not what broke the turn.
        let cause = self.problems.first().filter(|_| problem == Problem::Diverged).unwrap_or(&problem);
        Err(unrecovered(cause.fault(), attempts))
    }

    fn retry(&mut self, remedy: Remedy, settings: AttemptSettings) -> Result<(), Error> {
        self.mode.retry(remedy.clone(), settings)?;
        if let Some(tracer) = &mut self.tracer {
            tracer.note_retry(&self.mode, &remedy);
        }
        self.is_attempting = true;
        Ok(())
    }

    fn log_attempt(&mut self, attempt: AttemptLog) {
        self.is_attempting = false;
        if let Some(tracer) = &self.tracer {
            tracer.note_fault(attempt.fault);
        }
        let mut log = self.context.log.lock();
        log.attempts.push(attempt);
        log.resumes = self.mode.resumes();
    }

    fn into_delivery(mut self) -> Delivery {
        Delivery {
            turn: Arc::clone(&self.context.turn),
            model_name: self.context.model.name().into(),
            policy: Arc::clone(&self.context.policy),
            session: self.context.session.take(),
            place: self.context.place,
            sent: std::mem::replace(&mut self.sent, SentOutput::new(false)),
            problems: std::mem::take(&mut self.problems),
            charges: std::mem::take(&mut self.charges),
        }
    }
}

/// An attempt that fails or is cancelled goes in the log too.
impl<M: Attempts> Drop for Run<M> {
    fn drop(&mut self) {
        if self.is_attempting {
            if let Some(tracer) = &mut self.tracer {
                tracer.note_end(self.mode.output(), self.mode.reading(), None);
            }
            self.log_attempt(AttemptLog { fault: None, tokens: self.mode.tokens_spent() });
        }
    }
}

/// The calls that will be delivered if they turn out sound.
fn deliverable<'a>(
    calls: impl Iterator<Item = &'a ToolCall>,
    turn: &'a Prepared,
) -> impl Iterator<Item = &'a ToolCall> {
    let request = &turn.request;
    let most = if request.single_call { 1 } else { usize::MAX };
    // A server may send a name in parts, so one that is not declared waits for the end of the turn.
    let declared = calls.take_while(|call| turn.tool(&call.name).is_some());
    declared.filter(|call| request.tool_choice.allows(&call.name)).take(most)
}

/// Checks against a schema run on a thread of their own, where a costly one holds up no stream.
async fn judge(turn: Arc<Prepared>, attempt: Attempt, sent: Sent) -> Result<(Attempt, Verdict), Error> {
    if attempt.reading.calls.is_empty() && turn.request.format == Format::Text {
        let verdict = check(&turn, &attempt, sent);
        return Ok((attempt, verdict));
    }
    let judged = tokio::task::spawn_blocking(move || {
        let verdict = check(&turn, &attempt, sent);
        (attempt, verdict)
    });
    judged.await.map_err(|_| Error::misconfigured("checking the turn failed; see the log"))
}

fn unrecovered(fault: Fault, attempts: u32) -> Error {
    let tries = if attempts == 1 { "1 attempt".into() } else { format!("{attempts} attempts") };
    let Fault { kind, detail } = fault;
    let message = format!(
        "the model's turn was still broken after {tries}: {detail} ({kind}); try again, or run `truetoken probe` on \
         the upstream"
    );
    Error::new(ErrorKind::Unrecovered(fault), message)
}

/// The caller's own start of the turn. The parser reads it with the output, but it is not sent back.
struct PrefillText {
    reasoning: String,
    content: String,
}

impl PrefillText {
    fn of(turn: &Prepared) -> Self {
        let prefill = turn.prefill.clone().unwrap_or_default();
        Self { content: prefill.text(), reasoning: prefill.reasoning.unwrap_or_default() }
    }

    fn new_reasoning<'a>(&self, reasoning: &'a str) -> &'a str {
        after(reasoning, &self.reasoning)
    }

    fn new_content<'a>(&self, content: &'a str) -> &'a str {
        after(content, &self.content)
    }
}

/// What `text` has after `prefill`. The parser may drop whitespace before it, and hold back its end.
fn after<'a>(text: &'a str, prefill: &str) -> &'a str {
    if prefill.is_empty() {
        return text;
    }
    let text = text.trim_start();
    let prefill = prefill.trim_start();
    if prefill.starts_with(text) {
        return "";
    }
    text.strip_prefix(prefill).or_else(|| text.strip_prefix(prefill.trim_end())).unwrap_or(text)
}
