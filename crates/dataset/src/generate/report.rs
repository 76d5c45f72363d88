//! How far a job has come.

use std::collections::BTreeMap;

use serde::Serialize;

use super::history::History;
use crate::{Error, inspect::Providers, prompts::Mix};

/// A job's progress, and at its end its result. Unless a field says otherwise, it counts this invocation alone.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The conversations in the mix.
    pub prompts: usize,
    /// The rows that the folder has for them, from any invocation.
    pub rows: usize,
    /// What `rows` will be at the end. It falls when a conversation ends early.
    pub expected_rows: usize,
    /// The rows written.
    pub new_rows: usize,
    /// The tokens that the model chose in them.
    pub generated_tokens: usize,
    /// Those of them that the token limit cut.
    pub truncated: usize,
    /// Those of them with a defect.
    pub defective: usize,
    /// Those among them whose only defect is that their ids are more or fewer than the provider counted.
    pub miscounted: usize,
    /// Whether the budget is spent, so that only the user's own servers are asked.
    pub is_budget_spent: bool,
    /// US dollars spent in all invocations, replies that were thrown away included.
    pub cost: Option<f64>,
    /// How many conversations could not be followed to their end, by reason.
    pub ended_early: BTreeMap<&'static str, usize>,
    /// How many requests were sent again, by the kind of their failure.
    pub retries: BTreeMap<&'static str, usize>,
    /// The turns that were given up, by kind. The next invocation tries them again.
    pub failures: BTreeMap<&'static str, Failures>,
    /// How well rebuilt ids agree with each provider's counts.
    pub providers: Providers,
    /// The providers that kept losing the model's reasoning, and are no longer asked.
    pub excluded_providers: Vec<String>,
    /// Why the job ended before it had tried every prompt.
    pub stop: Option<Stop>,
}

/// The failures of one kind.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Failures {
    /// How many turns failed so.
    pub count: usize,
    /// The first one's message, which may quote the server.
    pub example: String,
}

/// Why a job ended early. The same job goes on from there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "reason", content = "message", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stop {
    /// The caller asked.
    Interrupted,
    /// Another turn might pass the budget.
    Budget,
    /// The account has run out of money, in the server's words.
    OutOfCredit(String),
    /// Going on is of no use, for this reason.
    Failed(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Report {
    pub(super) fn starting(mix: &Mix, history: &History) -> Self {
        Self {
            prompts: mix.picks.len(),
            rows: mix.picks.iter().map(|pick| history.turns_done(pick)).sum(),
            expected_rows: mix.counts().iter().map(|count| count.turns).sum(),
            cost: history.spent,
            ..Self::default()
        }
    }
}
