//! What the gateway counts. Every label is one of our own words, so their number is bounded.

use std::{collections::BTreeSet, time::Duration};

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
use truetoken_turn::{Mode, Record};

/// One counter for each set of values of `LABELS` labels.
type Counters<const LABELS: usize> = Family<[(&'static str, &'static str); LABELS], Counter>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: Counters<3>,
    repairs: Counters<1>,
    defects: Counters<1>,
    tokens: Counters<1>,
    turn_seconds: Histogram,
    pub(super) attempts: Counter,
    pub(super) chat_fallbacks: Counter,
    pub(super) turns_in_progress: Gauge,
    pub(crate) upstream_up: Gauge,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut registry = Registry::with_prefix("truetoken");
        let requests = register(&mut registry, "requests", "Requests for a turn, by API, mode and outcome");
        let repairs = register(&mut registry, "repairs", "Faults that were put right, by kind");
        let defects = register(&mut registry, "defects", "Faults that no attempt put right, by kind");
        let tokens = register(&mut registry, "tokens", "Tokens of delivered turns, prompt or completion");
        let attempts = register(&mut registry, "attempts", "Tries at a turn, the first included");
        let chat_fallbacks =
            register(&mut registry, "chat_fallbacks", "Requests that token mode left to chat mode");
        let turns_in_progress = register(&mut registry, "turns_in_progress", "Turns being generated");
        let upstream_up =
            register(&mut registry, "upstream_up", "Whether the upstream answered when last asked");
        let turn_seconds = Histogram::new(exponential_buckets(0.125, 2.0, 14));
        registry.register("turn_seconds", "Time from a request to the end of its turn", turn_seconds.clone());
        Self {
            registry,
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
    pub(crate) fn text(&self) -> String {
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
            self.tokens.get_or_create(&[("kind", "prompt")]).inc_by(usage.prompt_tokens as u64);
            self.tokens.get_or_create(&[("kind", "completion")]).inc_by(usage.completion_tokens as u64);
        }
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
