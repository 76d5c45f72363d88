//! What the gateway counts. Every label is one of our own words or a name from the operator, so their number is bounded.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Mutex, PoisonError, atomic::Ordering},
    time::Duration,
};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use truetoken_codec::Fault;
use truetoken_turn::{Mode, Record, TokenCounts, TurnLog};

use crate::Served;

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram>;

/// The most names of unknown fields that are logged. Callers choose them.
const MAX_LOGGED_FIELDS: usize = 256;

/// A count that is kept outside the gateway.
pub struct OutsideCounter {
    /// The metric's name, without `truetoken_` and `_total`.
    pub name: &'static str,
    /// What it counts.
    pub help: &'static str,
    /// Gives the count so far.
    pub read: Box<dyn Fn() -> u64 + Send + Sync>,
}

pub(crate) struct Metrics {
    registry: Registry,
    requests: Counters,
    attempts: Counters,
    resumes: Counters,
    repairs: Counters,
    defects: Counters,
    chat_fallbacks: Counters,
    ignored_fields: Counters,
    continuations: Counters,
    tokens: Counters,
    cached_tokens: Counters,
    retry_tokens: Counters,
    key_requests: Counters,
    key_tokens: Counters,
    turn_seconds: Histograms,
    first_token_seconds: Histograms,
    output_speed: Histograms,
    upstream_up: Family<Labels, Gauge>,
    pub(super) turns_in_progress: Gauge,
    outside: Vec<(OutsideCounter, Counter)>,
    logged_fields: Mutex<HashSet<String>>,
}

/// The metrics of one model. They have a `model` label where the operator has named it.
pub(super) struct ModelMetrics<'a> {
    all: &'a Metrics,
    model: Option<&'a str>,
}

impl Metrics {
    pub(crate) fn new(models: &[Served], outside_counters: Vec<OutsideCounter>) -> Self {
        let mut registry = Registry::with_prefix("truetoken");
        let mut outside = Vec::new();
        for source in outside_counters {
            let counter = register(&mut registry, source.name, source.help);
            outside.push((source, counter));
        }
        let into = &mut registry;
        let metrics = Self {
            requests: register(into, "requests", "Requests for a turn, by API, mode and outcome"),
            attempts: register(into, "attempts", "Tries at a turn, the first included"),
            resumes: register(into, "resumes", "Times that a turn went on after its upstream broke off"),
            repairs: register(into, "repairs", "Faults that were put right, by kind"),
            defects: register(into, "defects", "Faults that no attempt put right, by kind"),
            chat_fallbacks: register(into, "chat_fallbacks", "Requests that token mode left to chat mode"),
            ignored_fields: register(
                into,
                "ignored_fields",
                "Requests with a field that token mode does not know",
            ),
            continuations: register(
                into,
                "continuations",
                "Later turns, by whether they extended the last one's ids",
            ),
            tokens: register(into, "tokens", "Tokens of delivered turns, prompt or completion"),
            cached_tokens: register(into, "cached_tokens", "Prompt tokens that the upstream had cached"),
            retry_tokens: register(
                into,
                "retry_tokens",
                "Tokens that retried turns took beyond those delivered",
            ),
            key_requests: register(
                into,
                "key_requests",
                "Requests to any /v1 route, by the name of their key",
            ),
            key_tokens: register(into, "key_tokens", "Tokens of delivered turns, by the name of their key"),
            turn_seconds: register_histogram(
                into,
                "turn_seconds",
                "Time from a request to the end of its turn",
                || Histogram::new(exponential_buckets(0.125, 2.0, 14)),
            ),
            first_token_seconds: register_histogram(
                into,
                "first_token_seconds",
                "Time to a stream's first text",
                || Histogram::new(exponential_buckets(0.03125, 2.0, 14)),
            ),
            output_speed: register_histogram(
                into,
                "output_tokens_per_second",
                "Speed of a stream after its first text",
                || Histogram::new(exponential_buckets(2.0, 1.5, 16)),
            ),
            upstream_up: register(into, "upstream_up", "Whether the upstream answered when last asked"),
            turns_in_progress: register(into, "turns_in_progress", "Turns being generated"),
            registry,
            outside,
            logged_fields: Mutex::default(),
        };
        for model in models {
            metrics.of(model.name()).start_at_zero();
        }
        metrics
    }

    /// The OpenMetrics text, which Prometheus reads.
    pub(crate) fn text(&self, models: &[Served]) -> String {
        for model in models {
            let labels = self.of(model.name()).labels(&[]);
            self.upstream_up.get_or_create(&labels).set(model.driver.pool().is_up().into());
        }
        for (source, counter) in &self.outside {
            counter.inner().store((source.read)(), Ordering::Relaxed);
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }

    pub(super) fn of<'a>(&'a self, model: Option<&'a str>) -> ModelMetrics<'a> {
        ModelMetrics { all: self, model }
    }

    pub(crate) fn count_key_request(&self, key_name: &str) {
        self.key_requests.get_or_create(&vec![("key", key_name.into())]).inc();
    }

    /// The names among `fields` that have not been logged before.
    pub(super) fn newly_ignored(&self, fields: &[&str]) -> Vec<String> {
        let mut logged = self.logged_fields.lock().unwrap_or_else(PoisonError::into_inner);
        let names = fields.iter().map(|field| format!("{field:.64}"));
        names.filter(|name| logged.len() < MAX_LOGGED_FIELDS && logged.insert(name.clone())).collect()
    }
}

impl ModelMetrics<'_> {
    pub(super) fn count_request(&self, api: &str, mode: Option<Mode>, outcome: &str) {
        let mode = mode.map_or("none", Mode::name);
        self.add(&self.all.requests, &[("api", api), ("mode", mode), ("outcome", outcome)], 1);
    }

    pub(super) fn count_attempts(&self, attempts: usize) {
        self.add(&self.all.attempts, &[], attempts as u64);
    }

    pub(super) fn count_fallback(&self) {
        self.add(&self.all.chat_fallbacks, &[], 1);
    }

    pub(super) fn count_ignored_fields(&self) {
        self.add(&self.all.ignored_fields, &[], 1);
    }

    /// Counts how the turn stood to its session's stream, and the breaks that it went on after.
    pub(super) fn count_continuity(&self, log: &TurnLog) {
        self.add(&self.all.resumes, &[], log.resumes.into());
        if let Some(extends_stream) = log.extends_stream {
            let stream = if extends_stream { "extended" } else { "changed" };
            self.add(&self.all.continuations, &[("stream", stream)], 1);
        }
    }

    pub(super) fn count_turn(&self, record: &Record, elapsed: Duration, key_name: Option<&str>) {
        self.observe(&self.all.turn_seconds, elapsed.as_secs_f64());
        self.count_kinds(&self.all.repairs, &record.repairs);
        self.count_defects(&record.defects);
        let Some(usage) = &record.usage else { return };
        self.count_tokens(&self.all.tokens, &[], usage.counts());
        self.add(&self.all.cached_tokens, &[], usage.cached_tokens().unwrap_or(0));
        if let Some(name) = key_name {
            self.count_tokens(&self.all.key_tokens, &[("key", name)], usage.counts());
        }
    }

    pub(super) fn count_retry_tokens(&self, tokens: TokenCounts) {
        self.count_tokens(&self.all.retry_tokens, &[], tokens);
    }

    pub(super) fn count_defects(&self, defects: &[Fault]) {
        self.count_kinds(&self.all.defects, defects);
    }

    pub(super) fn time_first_token(&self, waited: Duration) {
        self.observe(&self.all.first_token_seconds, waited.as_secs_f64());
    }

    pub(super) fn time_output(&self, tokens: usize, since_first_token: Duration) {
        if tokens > 1 && !since_first_token.is_zero() {
            self.observe(&self.all.output_speed, (tokens - 1) as f64 / since_first_token.as_secs_f64());
        }
    }

    /// Prometheus sees no increase in a series that first appears with a value.
    fn start_at_zero(&self) {
        let all = self.all;
        for counters in
            [&all.attempts, &all.resumes, &all.chat_fallbacks, &all.ignored_fields, &all.cached_tokens]
        {
            self.add(counters, &[], 0);
        }
        for histograms in [&all.turn_seconds, &all.first_token_seconds, &all.output_speed] {
            drop(histograms.get_or_create(&self.labels(&[])));
        }
    }

    /// Counts each kind once a turn, so that a count divided by requests is a rate.
    fn count_kinds(&self, counters: &Counters, faults: &[Fault]) {
        let kinds: BTreeSet<_> = faults.iter().map(|fault| fault.kind).collect();
        for kind in kinds {
            self.add(counters, &[("kind", kind.name())], 1);
        }
    }

    fn count_tokens(&self, counters: &Counters, labels: &[(&'static str, &str)], tokens: TokenCounts) {
        for (kind, count) in [("prompt", tokens.prompt), ("completion", tokens.completion)] {
            self.add(counters, &[labels, &[("kind", kind)]].concat(), count as u64);
        }
    }

    fn add(&self, counters: &Counters, labels: &[(&'static str, &str)], count: u64) {
        counters.get_or_create(&self.labels(labels)).inc_by(count);
    }

    fn observe(&self, histograms: &Histograms, value: f64) {
        histograms.get_or_create(&self.labels(&[])).observe(value);
    }

    fn labels(&self, own: &[(&'static str, &str)]) -> Labels {
        let model = self.model.map(|name| ("model", name));
        own.iter().copied().chain(model).map(|(label, value)| (label, value.into())).collect()
    }
}

fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn register_histogram(registry: &mut Registry, name: &str, help: &str, new: fn() -> Histogram) -> Histograms {
    let histograms = Family::new_with_constructor(new);
    registry.register(name, help, histograms.clone());
    histograms
}
