//! Asks for one turn until it is a row, or is given up.

use std::sync::atomic::Ordering;

use truetoken_codec::Conversation;
use truetoken_turn::{self as turn, Affinity, Lease, Record, Request};

use super::{
    Session, Stop,
    budget::Admission,
    retry::{Next, Retries},
    settings::RequestTemplate,
};
use crate::{
    Error, Row, Usage,
    counts::Comparison,
    folder::RecentLines,
    inspect,
    prompts::Prompt,
    recording::{Label, REASONING_LOST},
};

/// Rows that repeat less of an earlier one are stored whole, which any program can read.
pub(super) const MIN_EXTENDED_TOKENS: usize = 4096;

/// A turn to generate.
pub(super) struct Turn<'a> {
    pub(super) prompt: &'a Prompt,
    pub(super) number: usize,
    pub(super) conversation: Conversation,
}

impl Turn<'_> {
    pub(super) fn label(&self) -> Label {
        let conversation = format!("{:016x}", self.prompt.id);
        let id = format!("{conversation}-{}", self.number);
        Label { id, conversation, turn: self.number, source: self.prompt.source.clone() }
    }
}

/// A place in a replica's window, given back when dropped.
pub(super) struct Slot<'a> {
    session: &'a Session<'a>,
    lease: Lease,
    template: &'a RequestTemplate,
    /// Whether its request counts against the budget.
    is_paid: bool,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.session.paid_in_flight.fetch_sub(self.is_paid.into(), Ordering::Relaxed);
        // Those who wait share this task, so they run only once the lease is gone too.
        self.session.room.notify_waiters();
    }
}

impl Session<'_> {
    /// Stores the turn's row and returns it, or `None` if the turn failed or the job is stopping.
    pub(super) async fn generate(
        &self,
        turn: Turn<'_>,
        affinity: &mut Affinity,
        earlier_rows: &mut RecentLines,
    ) -> Result<Option<Row>, Error> {
        let job = self.job;
        let mut retries = Retries::new(self, &turn);
        while let Some(slot) = self.acquire_slot(*affinity).await {
            let avoided = retries.providers_to_avoid();
            // A reply that was thrown away must not be sampled again, so each loss changes the seed.
            let sample = format!("{} {}", turn.label().id, retries.losses());
            let request = slot.template.request(&turn.conversation, &sample, &avoided);
            let reply = self.complete(request, &slot).await;
            *affinity = Affinity::Avoid(slot.lease.index());
            let next = match reply.and_then(|record| Ok(job.model.row(record, turn.label())?)) {
                Ok(mut row) => {
                    self.charge(&mut row, &slot);
                    if !lacks_reasoning(&row) {
                        *affinity = Affinity::Prefer(slot.lease.index());
                        self.store(&mut row, earlier_rows)?;
                        return Ok(Some(row));
                    }
                    retries.on_lost_reasoning(&row)?
                }
                // OpenRouter answers 404 when the request's routing leaves it no provider.
                Err(error)
                    if error.status == Some(404) && slot.template.is_routed() && !avoided.is_empty() =>
                {
                    retries.on_no_provider(&error)?
                }
                Err(error) => retries.on_error(&error, slot).await?,
            };
            if next == Next::GiveUp {
                break;
            }
        }
        Ok(None)
    }

    async fn complete(&self, request: Request, slot: &Slot<'_>) -> Result<Record, turn::Error> {
        let driver = &self.upstreams.driver;
        let plan = driver.plan_on(slot.lease.clone(), request).await?;
        driver.run(plan, None).into_record().await
    }

    /// Waits for room at a server, and in the budget if that server charges. `None` if the job is stopping.
    async fn acquire_slot(&self, affinity: Affinity) -> Option<Slot<'_>> {
        loop {
            let room = self.room.notified();
            if self.is_stopping() {
                return None;
            }
            let admission = self.state().budget.admit(self.paid_in_flight.load(Ordering::Relaxed));
            if admission == Admission::Spent {
                self.state().report.is_budget_spent = true;
                if !self.upstreams.has_free_server() {
                    self.stop(Stop::Budget);
                    return None;
                }
            }
            if let Some(slot) = self.take_slot(affinity, admission) {
                return Some(slot);
            }
            room.await;
        }
    }

    fn take_slot(&self, affinity: Affinity, admission: Admission) -> Option<Slot<'_>> {
        let upstreams = self.upstreams;
        let lease = upstreams.driver.pool().lease(affinity, |index| {
            upstreams.template(index).is_some() && (admission == Admission::Go || upstreams.is_free(index))
        })?;
        let template = upstreams.template(lease.index())?;
        let is_paid = !upstreams.is_free(lease.index());
        self.paid_in_flight.fetch_add(is_paid.into(), Ordering::Relaxed);
        Some(Slot { session: self, lease, template, is_paid })
    }

    /// Counts a reply against the budget, whether or not it becomes a row.
    fn charge(&self, row: &mut Row, slot: &Slot<'_>) {
        if !slot.is_paid {
            return;
        }
        if row.cost.is_none()
            && let Some(price) = slot.template.price
        {
            let usage = billed_usage(row);
            row.cost = Some(price.of(usage.prompt_tokens, usage.completion_tokens));
        }
        let gives_costs = self.upstreams.note_charge(slot.lease.index(), row.cost.is_some());
        let mut state = self.state();
        if let Some(cost) = row.cost {
            state.budget.charge(cost);
            state.report.cost = state.budget.spent;
        } else if state.budget.has_limit() && !gives_costs {
            drop(state);
            self.stop(Stop::Failed("the upstream reports no cost, so --budget needs --price".into()));
        }
    }

    fn store(&self, row: &mut Row, earlier_rows: &mut RecentLines) -> Result<(), Error> {
        let state = &mut *self.state();
        state.count_offsets.admit(row);
        if row.input_ids.len() < MIN_EXTENDED_TOKENS {
            state.writer.rows.append(row)?;
        } else {
            let encoded = state.writer.rows.encode(row.clone(), earlier_rows)?;
            state.writer.rows.append_line(&encoded.line)?;
            earlier_rows.remember(encoded);
        }

        if let Some(comparison) = Comparison::of(row).filter(|_| !row.is_broken()) {
            *state.compared_rows.entry(comparison).or_default() += 1;
        }
        state.reasoning_losses.count_kept(&row.provider);
        state.failures_in_a_row = 0;
        state.outages_in_a_row = 0;
        let report = &mut state.report;
        report.rows += 1;
        report.new_rows += 1;
        report.generated_tokens += row.generated_tokens();
        report.truncated += usize::from(row.is_cut());
        report.defective += usize::from(row.is_broken());
        inspect::compare_counts(&mut report.providers, row);
        Ok(())
    }
}

fn lacks_reasoning(row: &Row) -> bool {
    row.defects.iter().any(|defect| defect.kind == REASONING_LOST.kind.name())
}

/// The server's token counts, or else the row's own.
fn billed_usage(row: &Row) -> Usage {
    row.usage.unwrap_or_else(|| {
        let completion_tokens = row.generated_tokens() as u64;
        Usage { prompt_tokens: row.input_ids.len() as u64 - completion_tokens, completion_tokens }
    })
}
