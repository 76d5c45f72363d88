//! A bar on a terminal, and a log line now and then elsewhere.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use truetoken_dataset::generate::Report;

use crate::terminal::{count, counted, dollars, printable};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    /// When the job first reported, and when the last line was logged.
    times: Option<(Instant, Instant)>,
    exclusions_shown: usize,
}

impl Progress {
    pub(super) fn new() -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:24} {wide_msg}")?;
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, times: None, exclusions_shown: 0 })
    }

    pub(super) fn show(&mut self, report: &Report) {
        for provider in report.excluded_providers.iter().skip(self.exclusions_shown) {
            self.warn(&format!(
                "{} keeps losing the model's reasoning, and is excluded",
                printable(provider)
            ));
        }
        self.exclusions_shown = report.excluded_providers.len();

        let (started, logged) = self.times.get_or_insert_with(|| {
            let (prompts, done) = (counted(report.prompts, "prompt"), count(report.rows));
            tracing::info!(
                "{prompts} ask for up to {}, of which {done} are done",
                counted(report.expected_rows, "row")
            );
            (Instant::now(), Instant::now())
        });
        if !self.bar.is_hidden() {
            self.bar.set_length(report.expected_rows as u64);
            self.bar.set_position(report.rows as u64);
            self.bar.set_message(status(report, started.elapsed()));
        } else if logged.elapsed() >= LOG_INTERVAL {
            *logged = Instant::now();
            tracing::info!("{}", status(report, started.elapsed()));
        }
    }

    pub(super) fn warn(&self, message: &str) {
        self.bar.suspend(|| tracing::warn!("{message}"));
    }
}

fn status(report: &Report, elapsed: Duration) -> String {
    let mut parts = vec![format!("{}/{} rows", count(report.rows), count(report.expected_rows))];
    if report.new_rows > 0 {
        let seconds = elapsed.as_secs_f64();
        parts.push(format!("{} tokens/s", count((report.generated_tokens as f64 / seconds) as usize)));
        let left = seconds * (report.expected_rows - report.rows) as f64 / report.new_rows as f64;
        parts.push(format!("{} left", HumanDuration(Duration::try_from_secs_f64(left).unwrap_or_default())));
    }
    parts.extend(report.cost.map(dollars));
    let failed: usize = report.failures.values().map(|failures| failures.count).sum();
    parts.extend((failed > 0).then(|| format!("{} failed", count(failed))));
    if let Some((kind, _)) = report.retries.iter().max_by_key(|(_, count)| **count) {
        parts.push(format!("{} retried (mostly {kind})", count(report.retries.values().sum())));
    }
    parts.join(", ")
}
