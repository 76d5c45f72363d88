//! Keeps spending within a limit, although a turn's cost is known only when it has ended.

use super::{Job, history::History};

/// After this many turns, the highest cost among them predicts the next better than the token limit does.
const ENOUGH_TURNS: usize = 32;

pub(super) struct Budget {
    limit: Option<f64>,
    pub(super) spent: Option<f64>,
    /// What an output of the greatest length would cost, if there is a price.
    max_output_cost: Option<f64>,
    /// The highest cost of one reply so far.
    highest_cost: Option<f64>,
    turns_charged: usize,
}

/// Whether another request may be sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admission {
    Go,
    /// Not until the requests in flight have shown what they cost.
    Wait,
    Spent,
}

impl Budget {
    pub(super) fn new(job: &Job, history: &History) -> Self {
        Self {
            limit: job.settings.budget.map(|budget| budget / job.mix.shard.count as f64),
            spent: history.spent,
            max_output_cost: job.template.price.map(|price| price.of(0, job.template.max_tokens as u64)),
            highest_cost: history.highest_cost,
            turns_charged: 0,
        }
    }

    /// Whether another request fits in the budget beside those in flight.
    pub(super) fn admit(&self, in_flight: usize) -> Admission {
        let Some(limit) = self.limit else { return Admission::Go };
        let left = limit - self.spent.unwrap_or(0.0);
        if in_flight == 0 {
            let affords_a_turn = left > 0.0 && left >= self.highest_cost.unwrap_or(0.0);
            return if affords_a_turn { Admission::Go } else { Admission::Spent };
        }
        match self.reserve_per_request() {
            Some(reserve) if reserve * (in_flight + 1) as f64 <= left => Admission::Go,
            _ => Admission::Wait,
        }
    }

    /// What a request in flight is assumed to cost.
    fn reserve_per_request(&self) -> Option<f64> {
        match self.max_output_cost {
            Some(cost) if self.turns_charged < ENOUGH_TURNS => {
                Some(cost.max(self.highest_cost.unwrap_or(0.0)))
            }
            _ => self.highest_cost,
        }
    }

    pub(super) fn charge(&mut self, cost: f64) {
        *self.spent.get_or_insert(0.0) += cost;
        self.highest_cost = Some(cost.max(self.highest_cost.unwrap_or(0.0)));
        self.turns_charged += 1;
    }

    pub(super) fn has_limit(&self) -> bool {
        self.limit.is_some()
    }
}
