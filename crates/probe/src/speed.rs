//! How fast the server answers, and what its speculative decoding gains.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use truetoken_turn::{DraftCounts, Exchange, Server};

use crate::stats::{median, rounded};

/// Fewer tokens than this say nothing of a rate.
const MIN_TOKENS: usize = 8;
const METRICS_TIMEOUT: Duration = Duration::from_secs(10);

/// What the replies say of speed.
#[derive(Default)]
pub(crate) struct Timings {
    first_token_seconds: Vec<f64>,
    tokens_per_second: Vec<f64>,
    /// The sums of `timings.draft_n` and `timings.draft_n_accepted`, which llama.cpp puts in a reply's last event.
    drafted: f64,
    accepted: f64,
}

/// Medians over the streamed replies.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Speed {
    pub(crate) first_token_seconds: Option<f64>,
    /// For one request, while the others run beside it.
    pub(crate) tokens_per_second: Option<f64>,
    pub(crate) concurrency: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Speculation {
    pub(crate) algorithm: Option<String>,
    /// Tokens for each step of the model: one, and the drafted tokens that it accepted.
    pub(crate) acceptance_length: Option<f64>,
    /// The share of drafted tokens that it accepted.
    pub(crate) acceptance_rate: Option<f64>,
}

impl Timings {
    pub(crate) fn add(&mut self, exchange: &Exchange) {
        let timings = exchange.events.last().map_or(&Value::Null, |event| &event["timings"]);
        self.drafted += timings["draft_n"].as_f64().unwrap_or(0.0);
        self.accepted += timings["draft_n_accepted"].as_f64().unwrap_or(0.0);
        if !exchange.is_stream || exchange.error.is_some() {
            return;
        }
        let Some(first) = exchange.first_text else { return };
        self.first_token_seconds.push(first.as_secs_f64());
        let tokens = exchange.usage.as_ref().map_or(0, |usage| usage.completion_tokens);
        if tokens >= MIN_TOKENS && exchange.elapsed > first {
            let decoding = exchange.elapsed - first;
            self.tokens_per_second.push((tokens - 1) as f64 / decoding.as_secs_f64());
        }
    }

    pub(crate) fn speed(&self, concurrency: usize) -> Speed {
        Speed {
            first_token_seconds: median(self.first_token_seconds.clone()).map(rounded),
            tokens_per_second: median(self.tokens_per_second.clone()).map(rounded),
            concurrency,
        }
    }

    /// For a llama.cpp that has no counters.
    pub(crate) fn speculation(&self) -> Option<Speculation> {
        let acceptance_rate = Some(ratio(self.accepted, self.drafted)?);
        Some(Speculation { acceptance_rate, ..Speculation::default() })
    }
}

/// The server's counts of drafts so far, if it has any and is quick to give them.
pub(crate) async fn draft_counters(server: &Server) -> Option<DraftCounts> {
    let answer = tokio::time::timeout(METRICS_TIMEOUT, server.draft_counters()).await.ok()?;
    answer.ok()?
}

/// What the server says of its speculation: since `before` where it has counters, and else since it started.
pub(crate) async fn speculation(server: &Server, before: Option<DraftCounts>) -> Option<Speculation> {
    if let Some(summary) = server.draft_summary().await {
        return Some(Speculation {
            algorithm: Some(summary.algorithm),
            acceptance_length: summary.acceptance_length.map(rounded),
            acceptance_rate: None,
        });
    }
    let counts = draft_counters(server).await?.since(&before.unwrap_or_default())?;
    (counts.passes > 0).then(|| Speculation {
        algorithm: None,
        acceptance_length: Some(rounded(counts.acceptance_length())),
        acceptance_rate: ratio(counts.accepted as f64, counts.drafted as f64),
    })
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| rounded(part / whole))
}
