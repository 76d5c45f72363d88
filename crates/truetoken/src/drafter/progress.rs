//! A bar on a terminal, and a log line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    unit: &'static str,
    total: u64,
    /// How much was done before this process started.
    resumed: u64,
    started: Instant,
    logged: Instant,
}

impl Progress {
    pub(super) fn new(unit: &'static str, resumed: u64, total: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {wide_msg}").expect("the template is valid");
        let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar, unit, total, resumed, started: Instant::now(), logged: Instant::now() }
    }

    pub(super) fn show(&mut self, done: u64, detail: &str) {
        let pace = self.started.elapsed().div_f64((done - self.resumed).max(1) as f64);
        let left = HumanDuration(pace.mul_f64((self.total - done) as f64));
        let status =
            format!("{}/{} {}, {detail}{left} left", HumanCount(done), HumanCount(self.total), self.unit);
        if !self.bar.is_hidden() {
            self.bar.set_position(done);
            self.bar.set_message(status);
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            tracing::info!("{status}");
        }
    }

    pub(super) fn log(&self, message: &str) {
        self.bar.suspend(|| tracing::info!("{message}"));
    }
}
