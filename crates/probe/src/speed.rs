//! How fast the server answers, and what its speculative decoding gains.

use std::time::Duration;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use truetoken_turn::{Exchange, Server};

use crate::stats::{median, rounded};

/// Fewer tokens than this say nothing of a rate.
const MIN_TOKENS: usize = 8;
const METRICS_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_METRICS_BYTES: usize = 16 << 20;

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

/// The counters of speculation in `/metrics`: `vllm:spec_decode_num_*_total` in vLLM 0.32, and the same names
/// after `llamacpp:` in newer builds of llama.cpp (commit f5e6915c2).
#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    drafts: f64,
    drafted: f64,
    accepted: f64,
}

impl Counters {
    pub(crate) async fn read(server: &Server) -> Option<Self> {
        if !matches!(server.dialect.name(), "vllm" | "llama.cpp") {
            return None;
        }
        let metrics = tokio::time::timeout(METRICS_TIMEOUT, metrics(server)).await.ok()??;
        Some(Self {
            drafts: sum_counter(&metrics, "drafts")?,
            drafted: sum_counter(&metrics, "draft_tokens")?,
            accepted: sum_counter(&metrics, "accepted_tokens")?,
        })
    }
}

/// The sum of a counter over all its labels, if Prometheus's text has it.
fn sum_counter(metrics: &str, counter: &str) -> Option<f64> {
    metrics.lines().filter_map(|line| sample(line, counter)).reduce(|sum, sample| sum + sample)
}

/// The value in a line such as `vllm:spec_decode_num_drafts_total{engine="0"} 12`, if it is of this counter.
fn sample(line: &str, counter: &str) -> Option<f64> {
    if line.starts_with('#') {
        return None;
    }
    let (_, name) = line.split_once(":spec_decode_num_")?;
    let after_name = name.strip_prefix(counter)?.strip_prefix("_total")?;
    let after_labels = after_name.rsplit('}').next()?;
    after_labels.split_whitespace().next()?.parse().ok()
}

/// What the server says of its speculation: since `before` where it has counters, and else since it started.
pub(crate) async fn speculation(server: &Server, before: Option<Counters>) -> Option<Speculation> {
    if server.dialect.name() == "sglang" {
        let info = match server.endpoint.get("/server_info").await {
            Ok(info) => info,
            Err(_) => server.endpoint.get("/get_server_info").await.ok()?,
        };
        return Some(Speculation {
            algorithm: Some(info["speculative_algorithm"].as_str()?.into()),
            acceptance_length: info["internal_states"][0]["avg_spec_accept_length"].as_f64().map(rounded),
            acceptance_rate: None,
        });
    }
    let before = before.unwrap_or_default();
    let after = Counters::read(server).await?;
    let accepted = after.accepted - before.accepted;
    Some(Speculation {
        algorithm: None,
        acceptance_length: Some(rounded(1.0 + ratio(accepted, after.drafts - before.drafts)?)),
        acceptance_rate: ratio(accepted, after.drafted - before.drafted),
    })
}

async fn metrics(server: &Server) -> Option<String> {
    let mut response = server.endpoint.send(server.endpoint.request(Method::GET, "/metrics")).await.ok()?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.ok()?
        && body.len() < MAX_METRICS_BYTES
    {
        body.extend_from_slice(&chunk);
    }
    String::from_utf8(body).ok()
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| rounded(part / whole))
}
