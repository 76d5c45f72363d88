//! Decides, each time that a turn's request goes wrong, whether to ask again, give the turn up or stop the job.

use std::time::Duration;

use truetoken_turn::{self as turn, ErrorKind};

use super::{
    Session, Stop,
    history::Failure,
    request::{Slot, Turn},
};
use crate::{Error, Row, recording::REASONING_LOST};

/// The first waits after one request broke, and after the server as a whole turned it away. Each doubles.
const BROKEN_WAIT: Duration = Duration::from_millis(50);
const OUTAGE_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How many turns in a row may fail before the job stops, rather than fail every prompt that is left.
const FAILURES_IN_A_ROW: usize = 32;
const OUTAGES_IN_A_ROW: usize = 3;
/// How many replies without their reasoning are bought for one turn, not counting those of excluded providers.
const LOSSES_OF_ONE_TURN: usize = 3;
const LOST: &str = "reasoning_lost";

#[derive(PartialEq, Eq)]
pub(super) enum Next {
    AskAgain,
    /// Leave the turn to a later sitting.
    Leave,
}

/// What has gone wrong with one turn so far.
pub(super) struct Setbacks<'a> {
    session: &'a Session<'a>,
    turn: &'a Turn<'a>,
    failures: u32,
    /// How many rows the job had written at the last outage.
    rows_seen: usize,
    /// The provider of each reply that lacked its reasoning.
    losers: Vec<Option<String>>,
    /// Whether the router might have another provider than those.
    may_have_others: bool,
    /// The providers that were excluded when the last request was sent.
    excluded: Vec<String>,
}

impl<'a> Setbacks<'a> {
    pub(super) fn new(session: &'a Session<'a>, turn: &'a Turn<'a>) -> Self {
        let may_have_others = session.job.template.can_reroute();
        Self {
            session,
            turn,
            failures: 0,
            rows_seen: 0,
            losers: Vec::new(),
            may_have_others,
            excluded: Vec::new(),
        }
    }

    pub(super) fn losses(&self) -> usize {
        self.losers.len()
    }

    /// For the request that is about to be sent: the excluded ones, and those that have failed this turn.
    pub(super) fn providers_to_avoid(&mut self) -> Vec<String> {
        self.excluded.clone_from(&self.session.state().report.excluded_providers);
        let losers =
            self.losers.iter().flatten().filter(|name| self.may_have_others && !self.excluded.contains(name));
        self.excluded.iter().chain(losers).cloned().collect()
    }

    /// Throws away a reply that lacks its reasoning.
    pub(super) fn lost_reasoning(&mut self, row: &Row) -> Result<Next, Error> {
        self.log(LOST, REASONING_LOST.detail, Some(row))?;
        let provider = &row.provider;
        let is_hopeless =
            !self.losers.contains(provider) && self.session.state().providers.lost_reasoning(provider);
        self.losers.push(provider.clone());

        // A router that answers with a provider which it was told to ignore has no other.
        let was_excluded = provider.as_ref().is_some_and(|name| self.excluded.contains(name));
        let replaceable = provider.as_ref().filter(|_| self.session.job.template.can_reroute());
        if was_excluded || (is_hopeless && replaceable.is_none()) {
            self.session.stop(keeps_losing(provider.as_deref().unwrap_or("the upstream")));
            return Ok(Next::Leave);
        }
        let mut state = self.session.state();
        let excluded = &mut state.report.excluded_providers;
        excluded.extend(replaceable.filter(|name| is_hopeless && !excluded.contains(name)).cloned());
        let counts = |loser: &&Option<String>| loser.as_ref().is_none_or(|name| !excluded.contains(name));
        if self.losers.iter().filter(counts).count() >= LOSSES_OF_ONE_TURN {
            drop(state);
            return self.give_up(LOST, REASONING_LOST.detail, FAILURES_IN_A_ROW);
        }
        *state.report.retries.entry(LOST).or_default() += 1;
        Ok(Next::AskAgain)
    }

    /// The router has no provider but those that the request avoided.
    pub(super) fn found_no_provider(&mut self, error: &turn::Error) -> Result<Next, Error> {
        if std::mem::take(&mut self.may_have_others) && !self.losers.is_empty() {
            return Ok(Next::AskAgain);
        }
        // With tools, it may only be that none of the other providers takes them.
        if self.turn.conversation.tools.is_empty() {
            self.session.stop(keeps_losing(&self.excluded.join(" and ")));
            return Ok(Next::Leave);
        }
        self.give_up(error.kind.name(), &error.message, FAILURES_IN_A_ROW)
    }

    /// Waits for as long as the failure asks.
    pub(super) async fn failed(&mut self, error: &turn::Error, slot: Slot<'_>) -> Result<Next, Error> {
        let (session, kind, message) = (self.session, error.kind, &error.message);
        match kind {
            ErrorKind::OutOfCredit => session.stop(Stop::OutOfCredit(message.clone())),
            ErrorKind::Unauthorized | ErrorKind::Misconfigured => session.stop(Stop::Failed(message.clone())),
            ErrorKind::ContextOverflow => return self.give_up(kind.name(), message, usize::MAX),
            ErrorKind::Refused => return self.give_up(kind.name(), message, FAILURES_IN_A_ROW),
            ErrorKind::Overloaded => session.state().replicas.overloaded(slot.replica),
            ErrorKind::Unavailable | ErrorKind::Stalled => session.state().replicas.found_down(slot.replica),
            _ => {}
        }
        let stopping = session.stopping.notified();
        if session.state().report.stop.is_some() {
            return Ok(Next::Leave);
        }
        let is_outage = matches!(kind, ErrorKind::Overloaded | ErrorKind::Unavailable);
        // While other turns succeed, a busy server is no reason to give this one up.
        let rows = session.state().report.new_rows;
        if is_outage && rows > std::mem::replace(&mut self.rows_seen, rows) {
            self.failures = 0;
        }
        if self.failures >= session.job.settings.retries {
            return self.give_up(
                kind.name(),
                message,
                if is_outage { OUTAGES_IN_A_ROW } else { FAILURES_IN_A_ROW },
            );
        }
        let first = if is_outage { OUTAGE_WAIT } else { BROKEN_WAIT };
        let backoff = first.saturating_mul(2_u32.saturating_pow(self.failures)).min(LONGEST_WAIT);
        let wait = backoff.mul_f64(rand::random_range(0.5..1.0)).max(error.retry_after.unwrap_or_default());
        self.failures += 1;
        *session.state().report.retries.entry(kind.name()).or_default() += 1;

        // It keeps its place at an overloaded server, or another request would be sent in its stead.
        let _kept = (kind == ErrorKind::Overloaded).then_some(slot);
        _ = tokio::time::timeout(wait, stopping).await;
        Ok(Next::AskAgain)
    }

    /// Also stops the job, if this is the `most` failures in a row.
    fn give_up(&self, kind: &'static str, message: &str, most: usize) -> Result<Next, Error> {
        self.log(kind, message, None)?;
        let mut state = self.session.state();
        let failures = state.report.failures.entry(kind).or_default();
        if failures.count == 0 {
            failures.example = message.into();
        }
        failures.count += 1;
        state.failures_in_a_row += 1;
        let count = state.failures_in_a_row;
        drop(state);
        if count >= most {
            self.session
                .stop(Stop::Failed(format!("{count} turns failed in a row; the last time, {message}")));
        }
        Ok(Next::Leave)
    }

    fn log(&self, kind: &str, message: &str, reply: Option<&Row>) -> Result<(), Error> {
        let label = self.turn.label();
        self.session.state().writer.failures.append(&Failure {
            conversation: &label.conversation,
            turn: label.turn,
            source: &label.source,
            kind,
            message,
            provider: reply.and_then(|row| row.provider.as_deref()),
            cost: reply.and_then(|row| row.cost),
        })
    }
}

fn keeps_losing(provider: &str) -> Stop {
    Stop::Failed(format!(
        "{provider} keeps answering without the model's reasoning, so the model's tokens cannot be rebuilt, and \
         there is no other provider to ask; use another upstream, or a new run with --thinking off"
    ))
}
