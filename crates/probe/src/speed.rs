//! How fast the server answers, and what its speculative decoding gains.

use std::time::Duration;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use truetoken_turn::{Dialect, Exchange, Server};

use crate::stats::{median, rounded};

/// Fewer tokens than this say nothing of a rate.
const FEWEST_TOKENS: usize = 8;
const METRICS_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_METRICS_BYTES: usize = 16 << 20;

/// What the replies say of speed.
#[derive(Default)]
pub(crate) struct Timings {
    first_token_seconds: Vec<f64>,
    tokens_per_second: Vec<f64>,
    /// llama.cpp's counts of drafted and accepted tokens.
    drafts: (f64, f64),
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
        self.drafts.0 += timings["draft_n"].as_f64().unwrap_or(0.0);
        self.drafts.1 += timings["draft_n_accepted"].as_f64().unwrap_or(0.0);
        let Some(first) = exchange.first_text.filter(|_| exchange.is_stream && exchange.error.is_none())
        else {
            return;
        };
        self.first_token_seconds.push(first.as_secs_f64());
        let tokens = exchange.usage.as_ref().map_or(0, |usage| usage.completion_tokens);
        if tokens >= FEWEST_TOKENS && exchange.elapsed > first {
            self.tokens_per_second.push((tokens - 1) as f64 / (exchange.elapsed - first).as_secs_f64());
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
        let acceptance_rate = Some(ratio(self.drafts.1, self.drafts.0)?);
        Some(Speculation { acceptance_rate, ..Speculation::default() })
    }
}

/// The counters of speculation that vLLM has, and newer builds of llama.cpp under their own prefix.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    drafts: f64,
    drafted: f64,
    accepted: f64,
}

impl Counters {
    pub(crate) async fn read(server: &Server) -> Option<Self> {
        if !matches!(server.dialect, Dialect::Vllm | Dialect::LlamaCpp) {
            return None;
        }
        let metrics = tokio::time::timeout(METRICS_TIMEOUT, metrics(server)).await.ok()??;
        let sum = |counter: &str| {
            let samples = metrics.lines().filter_map(|line| {
                let rest = line.split_once(":spec_decode_num_").filter(|_| !line.starts_with('#'))?.1;
                let rest = rest.strip_prefix(counter)?.strip_prefix("_total")?;
                rest.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok()
            });
            samples.reduce(|sum, sample| sum + sample)
        };
        Some(Self {
            drafts: sum("drafts")?,
            drafted: sum("draft_tokens")?,
            accepted: sum("accepted_tokens")?,
        })
    }
}

/// What the server says of its speculation: since `before` where it has counters, and else since it started.
pub(crate) async fn speculation(server: &Server, before: Option<Counters>) -> Option<Speculation> {
    if server.dialect == Dialect::Sglang {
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
    let (before, after) = (before.unwrap_or_default(), Counters::read(server).await?);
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
    while let Some(chunk) = response.chunk().await.ok()?.filter(|_| body.len() < MAX_METRICS_BYTES) {
        body.extend_from_slice(&chunk);
    }
    String::from_utf8(body).ok()
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| rounded(part / whole))
}
