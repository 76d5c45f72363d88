//! Keeps spending within a limit, although a turn's cost is known only when it has ended.

use super::{Job, history::History};

/// After this many turns, the dearest of them says more about the next than the token limit does.
const ENOUGH_TURNS: usize = 32;

pub(super) struct Budget {
    limit: Option<f64>,
    pub(super) spent: Option<f64>,
    /// What an output of the greatest length would cost, if there is a price.
    ceiling: Option<f64>,
    dearest: Option<f64>,
    turns: usize,
}

#[derive(PartialEq, Eq)]
pub(super) enum Verdict {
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
            ceiling: job.template.price.map(|price| price.of(0, job.template.max_tokens as u64)),
            dearest: history.dearest,
            turns: 0,
        }
    }

    /// Whether another request fits beside those in flight, if each is as dear as the dearest so far.
    pub(super) fn admit(&self, in_flight: usize) -> Verdict {
        let Some(limit) = self.limit else { return Verdict::Go };
        let left = limit - self.spent.unwrap_or(0.0);
        if in_flight == 0 {
            return if left > 0.0 && left >= self.dearest.unwrap_or(0.0) {
                Verdict::Go
            } else {
                Verdict::Spent
            };
        }
        let ceiling = self.ceiling.filter(|_| self.turns < ENOUGH_TURNS);
        let reserve = self.dearest.into_iter().chain(ceiling).reduce(f64::max);
        if reserve.is_some_and(|each| each * (in_flight + 1) as f64 <= left) {
            Verdict::Go
        } else {
            Verdict::Wait
        }
    }

    pub(super) fn charge(&mut self, cost: f64) {
        *self.spent.get_or_insert(0.0) += cost;
        self.dearest = Some(cost.max(self.dearest.unwrap_or(0.0)));
        self.turns += 1;
    }

    /// Whether there is a limit, and no reply has yet said what counts against it.
    pub(super) fn is_blind(&self) -> bool {
        self.limit.is_some() && self.turns == 0
    }
}
