//! The loop of one turn: generate, check, and recover until there is something to deliver.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use truetoken_codec::{Family, FaultKind, Faults, Message, Role, ToolCall};

use super::{
    Allowance, Attempt, Attempts, Ending, Remedy,
    check::{Problem, Sent, Verdict, check},
    outlet::Outlet,
    recover::{self, Situation},
    stop::StopWatch,
};
use crate::{Error, ErrorKind, Event, Finish, Policy, Record, Request, Usage};

pub(super) struct Turn {
    request: Arc<Request>,
    model: String,
    family: Family,
    policy: Policy,
    outlet: Outlet,
    attempts: u32,
    usage: Option<Usage>,
    repairs: Faults,
    reasoning_closed: bool,
    stop_string: Option<String>,
    /// The latest attempt that had a problem, but is better than an error.
    last_resort: Option<Judged>,
}

struct Judged {
    attempt: Attempt,
    verdict: Verdict,
    /// Whether its text goes on from what was streamed.
    continues: bool,
}

enum Next {
    Retry(Problem, Remedy, Allowance),
    Deliver(Box<Judged>),
}

impl Turn {
    pub(super) fn new(
        request: Arc<Request>,
        model: String,
        family: Family,
        policy: Policy,
        repairs: Faults,
    ) -> Self {
        let outlet = Outlet::default();
        Self {
            request,
            model,
            family,
            policy,
            outlet,
            attempts: 0,
            usage: None,
            repairs,
            reasoning_closed: false,
            stop_string: None,
            last_resort: None,
        }
    }

    pub(super) fn run<M: Attempts>(mut self, mut mode: M) -> BoxStream<'static, Result<Event, Error>> {
        Box::pin(try_stream! {
            let request = Arc::clone(&self.request);
            let chosen = 'attempts: loop {
                self.attempts += 1;
                let is_first = self.attempts == 1;
                let mut stops = StopWatch::new(&request.stop);
                let ending = loop {
                    let ending = match mode.advance().await {
                        Ok(ending) => ending,
                        Err(error) => break 'attempts self.fall_back(error)?,
                    };
                    let content = stops.clear_part(&mode.reading().content, false);
                    if let Some(ending) = stops.found().map(|_| Ending::StopString).or(ending) {
                        break ending;
                    }
                    // A retry may be thrown away, so only the first attempt is shown as it is written.
                    if is_first && request.stream {
                        // Text must not come between the parts of a call.
                        let content = if self.outlet.has_begun_calls() { "" } else { content };
                        let text = self.outlet.follow(&mode.reading().reasoning, content);
                        for event in text.chain(self.follow_calls(mode.calls())) {
                            yield event;
                        }
                    }
                };
                let mut attempt = mode.conclude(ending);
                let length = stops.clear_part(&attempt.reading.content, true).len();
                attempt.reading.content.truncate(length);
                self.stop_string = stops.found().map(Into::into);
                if self.stop_string.is_some() {
                    attempt.ending = Ending::StopString;
                }
                let judged = self.judge(attempt, is_first || M::CONTINUES).await?;
                match self.decide(judged)? {
                    Next::Deliver(chosen) => break chosen,
                    Next::Retry(problem, remedy, allowance) => {
                        yield Event::Retrying(problem.fault());
                        mode.retry(remedy, allowance)?;
                    }
                }
            };
            drop((mode, request));
            for event in self.deliver(*chosen)? {
                yield event;
            }
        })
    }

    /// Shows the calls that will be delivered if they turn out sound.
    fn follow_calls<'a>(&mut self, calls: impl Iterator<Item = &'a ToolCall>) -> Vec<Event> {
        let request = &self.request;
        let most = match (self.policy.stream_arguments, request.single_call) {
            (false, _) => 0,
            (true, true) => 1,
            (true, false) => usize::MAX,
        };
        let declared = calls.take_while(|call| request.tool(&call.name).is_some());
        self.outlet.follow_calls(declared.filter(|call| request.allows_call_to(&call.name)).take(most))
    }

    async fn judge(&mut self, mut attempt: Attempt, continues: bool) -> Result<Judged, Error> {
        if let Some(usage) = attempt.usage.take() {
            self.usage.get_or_insert_default().add(usage);
        }
        self.reasoning_closed |= !attempt.reading.in_reasoning;
        let sent = Sent {
            other_answer: !continues && !self.outlet.content.is_empty(),
            arguments: self.outlet.has_begun_calls(),
        };
        let (request, has_calls) = (Arc::clone(&self.request), !attempt.reading.calls.is_empty());
        let judge = move || Judged { verdict: check(&request, &attempt, sent), attempt, continues };
        if !has_calls {
            return Ok(judge());
        }
        let judged = tokio::task::spawn_blocking(judge).await;
        judged.map_err(|_| Error::new(ErrorKind::Misconfigured, "checking the calls failed; see the log"))
    }

    /// A server that will not take a retry has not broken the attempt before it.
    fn fall_back(&mut self, error: Error) -> Result<Box<Judged>, Error> {
        let is_declined = matches!(error.kind, ErrorKind::Refused | ErrorKind::Overloaded);
        self.last_resort.take().filter(|_| is_declined).map(Box::new).ok_or(error)
    }

    fn decide(&mut self, judged: Judged) -> Result<Next, Error> {
        let Some(problem) = judged.verdict.problem.clone().filter(|_| self.policy.recover) else {
            return Ok(Next::Deliver(judged.into()));
        };

        let spent = self.usage.as_ref().map_or(0, |usage| usage.completion_tokens);
        let allowance = Allowance::next(&self.request, self.attempts, spent);
        let can_retry = allowance.tokens != Some(0) && !self.outlet.has_begun_calls();
        let situation = Situation {
            request: &self.request,
            reasoning: &judged.attempt.reading.reasoning,
            attempts_left: if can_retry { self.policy.attempts.get() - self.attempts } else { 0 },
            reasoning_closed: self.reasoning_closed,
            has_sent_text: self.outlet.has_sent_text(),
        };
        let remedy = recover::remedy(&problem, situation);
        if recover::is_deliverable(&problem) {
            self.last_resort = Some(judged);
        }
        let fault = problem.fault();
        if let Some(remedy) = remedy {
            self.repairs.extend([fault]);
            return Ok(Next::Retry(problem, remedy, allowance));
        }
        self.last_resort.take().map(|judged| Next::Deliver(judged.into())).ok_or_else(|| {
            let tries = if self.attempts == 1 { "1 attempt".into() } else { format!("{} attempts", self.attempts) };
            let message = format!(
                "the model's turn was still broken after {tries}: {} ({}); try again, or run `truetoken probe` on \
                 the upstream",
                fault.detail, fault.kind
            );
            Error::new(ErrorKind::Unrecovered(fault), message)
        })
    }

    /// The rest of the turn's text, then its record.
    fn deliver(mut self, chosen: Judged) -> Result<impl Iterator<Item = Event>, Error> {
        let Judged { attempt, verdict, continues } = chosen;
        let Attempt { mut reading, ending, mut defects, .. } = attempt;
        defects.extend(verdict.problem.as_ref().map(Problem::fault));
        // A fault that is delivered after all was not repaired.
        let found = [&self.repairs, &attempt.repairs, &reading.repairs, &verdict.repairs];
        let mut repairs = Faults::default();
        repairs.extend(
            found
                .into_iter()
                .flat_map(|faults| faults.iter().copied())
                .filter(|fault| !defects.contains(fault)),
        );

        let may_flush = match ending {
            Ending::Stop => self.policy.flush_reasoning.on_stop,
            Ending::Length => self.policy.flush_reasoning.on_length,
            _ => false,
        };
        let shows_nothing =
            verdict.calls.is_empty() && reading.content.is_empty() && self.outlet.content.is_empty();
        if self.policy.recover && may_flush && shows_nothing && !reading.reasoning.is_empty() {
            reading.content = StopWatch::new(&self.request.stop).clear_part(&reading.reasoning, true).into();
            repairs.note(FaultKind::ReasoningOnly, "the reasoning became the content");
        }

        let text = self.outlet.close(&reading.reasoning, &reading.content, continues);
        if continues && self.outlet.reasoning.len() < reading.reasoning.len() {
            repairs.note(
                FaultKind::ThinkingMode,
                "reasoning that followed the answer was left out of the stream",
            );
        }
        let arguments =
            if ending == Ending::Stop { self.outlet.close_calls(&verdict.calls)? } else { Vec::new() };
        let record = Record {
            finish: match ending {
                Ending::Stop if !verdict.calls.is_empty() => Finish::ToolCalls,
                Ending::Stop | Ending::StopString => Finish::Stop,
                Ending::Length | Ending::Runaway => Finish::Length,
                Ending::Filtered => Finish::ContentFilter,
            },
            message: Message {
                reasoning: Some(self.outlet.reasoning).filter(|text| !text.is_empty()),
                tool_calls: verdict.calls,
                ..Message::new(Role::Assistant, self.outlet.content)
            },
            stop_string: self.stop_string,
            model: self.model,
            family: self.family,
            conversation: Arc::unwrap_or_clone(self.request).conversation,
            attempts: self.attempts,
            usage: self.usage,
            output: attempt.output,
            extras: attempt.extras,
            repairs,
            defects,
        };
        Ok(arguments.into_iter().chain(text).chain([Event::Done(record.into())]))
    }
}
