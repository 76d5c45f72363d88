//! What the gateway counts. Every label is one of our own words, so their number is bounded.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Mutex, PoisonError},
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
use truetoken_turn::{Mode, Record, TokenCounts};

/// One counter for each set of values of `LABELS` labels.
type Counters<const LABELS: usize> = Family<[(&'static str, &'static str); LABELS], Counter>;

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
    requests: Counters<3>,
    repairs: Counters<1>,
    defects: Counters<1>,
    tokens: Counters<1>,
    retry_tokens: Counters<1>,
    ignored_fields: Counter,
    logged_fields: Mutex<HashSet<String>>,
    turn_seconds: Histogram,
    pub(super) attempts: Counter,
    pub(super) chat_fallbacks: Counter,
    pub(super) turns_in_progress: Gauge,
    upstream_up: Gauge,
    outside: Vec<(OutsideCounter, Counter)>,
}

impl Metrics {
    pub(crate) fn new(outside_counters: Vec<OutsideCounter>) -> Self {
        let mut registry = Registry::with_prefix("truetoken");
        let requests = register(&mut registry, "requests", "Requests for a turn, by API, mode and outcome");
        let repairs = register(&mut registry, "repairs", "Faults that were put right, by kind");
        let defects = register(&mut registry, "defects", "Faults that no attempt put right, by kind");
        let tokens = register(&mut registry, "tokens", "Tokens of delivered turns, prompt or completion");
        let retry_tokens =
            register(&mut registry, "retry_tokens", "Tokens that retried turns took beyond those delivered");
        let ignored_fields =
            register(&mut registry, "ignored_fields", "Requests with a field that token mode does not know");
        let attempts = register(&mut registry, "attempts", "Tries at a turn, the first included");
        let chat_fallbacks =
            register(&mut registry, "chat_fallbacks", "Requests that token mode left to chat mode");
        let turns_in_progress = register(&mut registry, "turns_in_progress", "Turns being generated");
        let upstream_up =
            register(&mut registry, "upstream_up", "Whether the upstream answered when last asked");
        let turn_seconds = Histogram::new(exponential_buckets(0.125, 2.0, 14));
        registry.register("turn_seconds", "Time from a request to the end of its turn", turn_seconds.clone());
        let mut outside = Vec::new();
        for source in outside_counters {
            let counter = register(&mut registry, source.name, source.help);
            outside.push((source, counter));
        }
        Self {
            registry,
            retry_tokens,
            ignored_fields,
            logged_fields: Mutex::default(),
            outside,
            requests,
            repairs,
            defects,
            tokens,
            turn_seconds,
            attempts,
            chat_fallbacks,
            turns_in_progress,
            upstream_up,
        }
    }

    /// The OpenMetrics text, which Prometheus reads.
    pub(crate) fn text(&self, is_upstream_up: bool) -> String {
        self.upstream_up.set(is_upstream_up.into());
        for (source, counter) in &self.outside {
            counter.inner().store((source.read)(), std::sync::atomic::Ordering::Relaxed);
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }

    pub(super) fn count_request(&self, api: &'static str, mode: Option<Mode>, outcome: &'static str) {
        let mode = mode.map_or("none", Mode::name);
        self.requests.get_or_create(&[("api", api), ("mode", mode), ("outcome", outcome)]).inc();
    }

    pub(super) fn count_turn(&self, record: &Record, elapsed: Duration) {
        self.turn_seconds.observe(elapsed.as_secs_f64());
        count_kinds(&self.repairs, &record.repairs);
        self.count_defects(&record.defects);
        if let Some(usage) = &record.usage {
            count_tokens(&self.tokens, usage.counts());
        }
    }

    pub(super) fn count_retry_tokens(&self, tokens: TokenCounts) {
        count_tokens(&self.retry_tokens, tokens);
    }

    /// Counts a request that has these fields, if any. Returns the names that are new, to be logged once.
    pub(super) fn count_ignored_fields(&self, fields: &[&str]) -> Vec<String> {
        if fields.is_empty() {
            return Vec::new();
        }
        self.ignored_fields.inc();
        let mut logged = self.logged_fields.lock().unwrap_or_else(PoisonError::into_inner);
        let names = fields.iter().map(|field| format!("{field:.64}"));
        names.filter(|name| logged.len() < MAX_LOGGED_FIELDS && logged.insert(name.clone())).collect()
    }

    pub(super) fn count_defects(&self, defects: &[Fault]) {
        count_kinds(&self.defects, defects);
    }
}

fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Counts each kind once a turn, so that a count divided by requests is a rate.
fn count_kinds(counters: &Counters<1>, faults: &[Fault]) {
    let kinds: BTreeSet<_> = faults.iter().map(|fault| fault.kind).collect();
    for kind in kinds {
        counters.get_or_create(&[("kind", kind.name())]).inc();
    }
}

fn count_tokens(counters: &Counters<1>, tokens: TokenCounts) {
    counters.get_or_create(&[("kind", "prompt")]).inc_by(tokens.prompt as u64);
    counters.get_or_create(&[("kind", "completion")]).inc_by(tokens.completion as u64);
}
