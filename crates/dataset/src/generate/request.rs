//! Asks for one turn until it is a row, or is given up.

use truetoken_codec::Conversation;

use super::{
    Price, Session, Stop,
    budget::Verdict,
    replicas::Affinity,
    setbacks::{Next, Setbacks},
};
use crate::{
    Error, Row, inspect,
    prompts::Prompt,
    recording::{Label, REASONING_LOST},
};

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
    pub(super) replica: usize,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.session.state().replicas.give_back(self.replica);
        self.session.room.notify_waiters();
    }
}

impl Session<'_> {
    /// Stores the turn's row and returns it, or `None` if the turn failed or the job is stopping.
    pub(super) async fn generate(
        &self,
        turn: Turn<'_>,
        affinity: &mut Affinity,
    ) -> Result<Option<Row>, Error> {
        let job = self.job;
        let mut setbacks = Setbacks::new(self, &turn);
        while let Some(slot) = self.slot(*affinity).await {
            let avoided = setbacks.providers_to_avoid();
            let sample = format!("{} {}", turn.label().id, setbacks.losses());
            let request = job.template.request(&turn.conversation, &sample, &avoided);
            let reply = job.drivers[slot.replica].complete(request).await;
            *affinity = Affinity::Avoid(slot.replica);
            let next = match reply.and_then(|record| Ok(job.model.row(record, turn.label())?)) {
                Ok(mut row) => {
                    self.settle(&mut row, slot.replica);
                    if row.defects.iter().all(|defect| defect.detail != REASONING_LOST.detail) {
                        *affinity = Affinity::Prefer(slot.replica);
                        return self.store(&row).map(|()| Some(row));
                    }
                    setbacks.lost_reasoning(&row)?
                }
                Err(error) if error.status == Some(404) && !avoided.is_empty() => {
                    setbacks.found_no_provider(&error)?
                }
                Err(error) => setbacks.failed(&error, slot).await?,
            };
            if next == Next::Leave {
                break;
            }
        }
        Ok(None)
    }

    /// Waits for room at a replica and in the budget. `None` if the job is stopping.
    async fn slot(&self, affinity: Affinity) -> Option<Slot<'_>> {
        loop {
            let room = self.room.notified();
            let verdict = {
                let state = &mut *self.state();
                if state.report.stop.is_some() {
                    return None;
                }
                let verdict = state.budget.admit(state.replicas.taken());
                if verdict == Verdict::Go
                    && let Some(replica) = state.replicas.take(affinity)
                {
                    return Some(Slot { session: self, replica });
                }
                verdict
            };
            if verdict == Verdict::Spent {
                self.stop(Stop::Budget);
            }
            room.await;
        }
    }

    /// Books a reply, whatever becomes of it.
    fn settle(&self, row: &mut Row, replica: usize) {
        let at_price = |price: Price| {
            let generated = row.generated_tokens() as u64;
            let ours = (row.input_ids.len() as u64 - generated, generated);
            let (prompt, completion) =
                row.usage.map_or(ours, |usage| (usage.prompt_tokens, usage.completion_tokens));
            price.of(prompt, completion)
        };
        row.cost = row.cost.or_else(|| self.job.template.price.map(at_price));
        let mut state = self.state();
        state.replicas.answered(replica);
        if let Some(cost) = row.cost {
            state.budget.charge(cost);
            state.report.cost = state.budget.spent;
        } else if state.budget.is_blind() {
            drop(state);
            self.stop(Stop::Failed("the upstream reports no cost, so --budget needs --price".into()));
        }
    }

    fn store(&self, row: &Row) -> Result<(), Error> {
        let state = &mut *self.state();
        state.writer.rows.append(row)?;
        state.providers.kept_reasoning(&row.provider);
        state.failures_in_a_row = 0;
        let report = &mut state.report;
        report.rows += 1;
        report.new_rows += 1;
        report.generated_tokens += row.generated_tokens();
        report.truncated += usize::from(row.is_cut());
        report.defective += usize::from(!row.defects.is_empty());
        inspect::compare_counts(&mut report.providers, row);
        Ok(())
    }
}
