//! What the gateway counts. Every label is one of our own words, so their number is bounded.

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

type Counters<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) requests: Counters<3>,
    pub(crate) repairs: Counters<1>,
    pub(crate) defects: Counters<1>,
    pub(crate) tokens: Counters<1>,
    pub(crate) attempts: Counter,
    pub(crate) chat_fallbacks: Counter,
    pub(crate) turns_in_progress: Gauge,
    pub(crate) upstream_up: Gauge,
    pub(crate) turn_seconds: Histogram,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("truetoken");
        let all = &mut registry;
        let seconds = Histogram::new(exponential_buckets(0.125, 2.0, 14));
        Self {
            requests: add(
                all,
                "requests",
                "Requests for a turn, by API, mode and outcome",
                Family::default(),
            ),
            repairs: add(all, "repairs", "Faults that were put right, by kind", Family::default()),
            defects: add(all, "defects", "Faults that no attempt put right, by kind", Family::default()),
            tokens: add(all, "tokens", "Tokens of delivered turns, prompt or completion", Family::default()),
            attempts: add(all, "attempts", "Tries at a turn, the first included", Counter::default()),
            chat_fallbacks: add(
                all,
                "chat_fallbacks",
                "Requests that token mode left to chat mode",
                Counter::default(),
            ),
            turns_in_progress: add(all, "turns_in_progress", "Turns being generated", Gauge::default()),
            upstream_up: add(
                all,
                "upstream_up",
                "Whether the upstream answered when last asked",
                Gauge::default(),
            ),
            turn_seconds: add(all, "turn_seconds", "Time from a request to the end of its turn", seconds),
            registry,
        }
    }

    /// The OpenMetrics text, which Prometheus reads.
    pub(crate) fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}
