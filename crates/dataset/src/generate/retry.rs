//! Decides, each time that a turn's request goes wrong, whether to ask again, give the turn up or stop the job.

use std::time::Duration;

use truetoken_turn::{self as turn, ErrorKind};

use super::{
    Session, Stop,
    request::{Slot, Turn},
};
use crate::{Error, Failure, Row, recording::REASONING_LOST};

/// The first waits after one request broke, and after the server as a whole turned it away. Each doubles.
const REQUEST_BACKOFF: Duration = Duration::from_millis(50);
const OUTAGE_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How many turns in a row may fail before the job stops, rather than fail every prompt that is left.
const MAX_FAILURES_IN_A_ROW: usize = 32;
const MAX_OUTAGES_IN_A_ROW: usize = 3;
/// How many replies without their reasoning are bought for one turn, not counting those of excluded providers.
const MAX_LOSSES_PER_TURN: usize = 3;
const REASONING_LOST_KIND: &str = "reasoning_lost";

#[derive(PartialEq, Eq)]
pub(super) enum Next {
    Retry,
    /// Leave the turn to a later invocation.
    GiveUp,
}

/// The run of failed turns that one more counts toward.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Streak {
    None,
    Failures,
    /// Outages are failures too, but fewer of them stop the job.
    Outages,
}

/// What has gone wrong with one turn so far.
pub(super) struct Retries<'a> {
    session: &'a Session<'a>,
    turn: &'a Turn<'a>,
    failures: u32,
    /// How many rows the job had written at the last outage.
    rows_at_last_outage: usize,
    /// The provider of each reply that lacked its reasoning.
    lost_by: Vec<Option<String>>,
    /// Whether the router might have another provider than those.
    may_have_others: bool,
    /// The providers that were excluded when the last request was sent.
    excluded: Vec<String>,
}

impl<'a> Retries<'a> {
    pub(super) fn new(session: &'a Session<'a>, turn: &'a Turn<'a>) -> Self {
        let may_have_others = session.upstreams.can_reroute();
        Self {
            session,
            turn,
            failures: 0,
            rows_at_last_outage: 0,
            lost_by: Vec::new(),
            may_have_others,
            excluded: Vec::new(),
        }
    }

    pub(super) fn losses(&self) -> usize {
        self.lost_by.len()
    }

    /// For the request that is about to be sent: the excluded ones, and those that have failed this turn.
    pub(super) fn providers_to_avoid(&mut self) -> Vec<String> {
        self.excluded.clone_from(&self.session.state().report.excluded_providers);
        let mut avoided = self.excluded.clone();
        if self.may_have_others {
            let failed = self.lost_by.iter().flatten();
            avoided.extend(failed.filter(|name| !self.excluded.contains(name)).cloned());
        }
        avoided
    }

    /// Throws away a reply that lacks its reasoning.
    pub(super) fn on_lost_reasoning(&mut self, row: &Row) -> Result<Next, Error> {
        self.log(REASONING_LOST_KIND, REASONING_LOST.detail, Some(row))?;
        let provider = &row.provider;
        let is_first_loss = !self.lost_by.contains(provider);
        let keeps_losing = is_first_loss && self.session.state().reasoning_losses.count_lost(provider);
        self.lost_by.push(provider.clone());

        // A router that answers with a provider which it was told to ignore has no other.
        let was_excluded = provider.as_ref().is_some_and(|name| self.excluded.contains(name));
        let is_replaceable = provider.is_some() && self.session.upstreams.can_reroute();
        if was_excluded || (keeps_losing && !is_replaceable) {
            self.session.stop(no_provider_keeps_reasoning(provider.as_deref().unwrap_or("the upstream")));
            return Ok(Next::GiveUp);
        }
        if keeps_losing && let Some(name) = provider {
            self.exclude(name);
        }
        if self.losses_by_allowed_providers() >= MAX_LOSSES_PER_TURN {
            return self.give_up(REASONING_LOST_KIND, REASONING_LOST.detail, Streak::Failures);
        }
        self.count_retry(REASONING_LOST_KIND);
        Ok(Next::Retry)
    }

    /// Keeps every later request of the job from `provider`.
    fn exclude(&self, provider: &String) {
        let excluded = &mut self.session.state().report.excluded_providers;
        if !excluded.contains(provider) {
            excluded.push(provider.clone());
        }
    }

    fn losses_by_allowed_providers(&self) -> usize {
        let excluded = &self.session.state().report.excluded_providers;
        let by_excluded = self.lost_by.iter().flatten().filter(|name| excluded.contains(name)).count();
        self.lost_by.len() - by_excluded
    }

    /// The router has no provider but those that the request avoided.
    pub(super) fn on_no_provider(&mut self, error: &turn::Error) -> Result<Next, Error> {
        if std::mem::take(&mut self.may_have_others) && !self.lost_by.is_empty() {
            return Ok(Next::Retry);
        }
        // With tools, it may only be that none of the other providers takes them.
        if self.turn.conversation.tools.is_empty() {
            self.session.stop(no_provider_keeps_reasoning(&self.excluded.join(" and ")));
            return Ok(Next::GiveUp);
        }
        self.give_up(error.kind.name(), &error.message, Streak::Failures)
    }

    /// Sorts a failed request by its kind, and backs off before one that is worth sending again.
    pub(super) async fn on_error(&mut self, error: &turn::Error, slot: Slot<'_>) -> Result<Next, Error> {
        let session = self.session;
        let kind = error.kind;
        let message = &error.message;
        match kind {
            ErrorKind::OutOfCredit => session.stop(Stop::OutOfCredit(message.clone())),
            ErrorKind::Unauthorized | ErrorKind::Misconfigured => session.stop(Stop::Failed(message.clone())),
            // Any number of long prompts in a row says nothing against the server.
            ErrorKind::ContextOverflow => return self.give_up(kind.name(), message, Streak::None),
            ErrorKind::Refused => return self.give_up(kind.name(), message, Streak::Failures),
            _ => {}
        }
        let stopping = session.stopping.notified();
        if session.is_stopping() {
            return Ok(Next::GiveUp);
        }
        let is_outage = matches!(kind, ErrorKind::Overloaded | ErrorKind::Unavailable);
        if is_outage {
            self.forget_failures_if_others_succeed();
        }
        if self.failures >= session.job.settings.retries {
            let streak = if is_outage { Streak::Outages } else { Streak::Failures };
            return self.give_up(kind.name(), message, streak);
        }
        let first_wait = if is_outage { OUTAGE_BACKOFF } else { REQUEST_BACKOFF };
        let wait = backoff(first_wait, self.failures).max(error.retry_after.unwrap_or_default());
        self.failures += 1;
        self.count_retry(kind.name());

        // The turn keeps its slot at an overloaded server, or another request would be sent in its place.
        if kind != ErrorKind::Overloaded {
            drop(slot);
        }
        _ = tokio::time::timeout(wait, stopping).await;
        Ok(Next::Retry)
    }

    /// While other turns succeed, a busy server is no reason to give this one up.
    fn forget_failures_if_others_succeed(&mut self) {
        let rows = self.session.state().report.new_rows;
        if rows > self.rows_at_last_outage {
            self.failures = 0;
        }
        self.rows_at_last_outage = rows;
    }

    fn count_retry(&self, kind: &'static str) {
        *self.session.state().report.retries.entry(kind).or_default() += 1;
    }

    /// Records the turn as failed. Also stops the job, if that makes its `streak` too long.
    fn give_up(&self, kind: &'static str, message: &str, streak: Streak) -> Result<Next, Error> {
        self.log(kind, message, None)?;
        let mut state = self.session.state();
        let failures = state.report.failures.entry(kind).or_default();
        if failures.count == 0 {
            failures.example = message.into();
        }
        failures.count += 1;
        state.failures_in_a_row += usize::from(streak != Streak::None);
        state.outages_in_a_row += usize::from(streak == Streak::Outages);
        let count = state.failures_in_a_row;
        let is_too_long = count >= MAX_FAILURES_IN_A_ROW || state.outages_in_a_row >= MAX_OUTAGES_IN_A_ROW;
        drop(state);
        if is_too_long {
            self.session
                .stop(Stop::Failed(format!("{count} turns failed in a row; the last time, {message}")));
        }
        Ok(Next::GiveUp)
    }

    fn log(&self, kind: &str, message: &str, reply: Option<&Row>) -> Result<(), Error> {
        let label = self.turn.label();
        self.session.state().writer.failures.append(&Failure {
            conversation: label.conversation,
            turn: label.turn,
            source: label.source,
            kind: kind.into(),
            message: message.into(),
            provider: reply.and_then(|row| row.provider.clone()),
            cost: reply.and_then(|row| row.cost),
            ..Failure::default()
        })
    }
}

fn no_provider_keeps_reasoning(provider: &str) -> Stop {
    Stop::Failed(format!(
        "{provider} keeps answering without the model's reasoning, so the model's tokens cannot be rebuilt, and \
         there is no other provider to ask; use another upstream, or a new run with --thinking off"
    ))
}

/// Exponential, with jitter.
fn backoff(first_wait: Duration, failures: u32) -> Duration {
    let doubled = first_wait.saturating_mul(2_u32.saturating_pow(failures));
    doubled.min(MAX_BACKOFF).mul_f64(rand::random_range(0.5..1.0))
}
