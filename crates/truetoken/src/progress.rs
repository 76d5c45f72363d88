//! A job's progress: a bar on a terminal, and a log line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Progress {
    bar: ProgressBar,
    /// How much was done before this process started, which says nothing of its pace.
    resumed: u64,
    last_logged: Instant,
}

impl Progress {
    pub(crate) fn new(resumed: u64, total: u64) -> Self {
        Self::on(ProgressDrawTarget::stderr(), resumed, total)
    }

    /// Logs even on a terminal. Drawing waits for the terminal, which a gateway must never do.
    pub(crate) fn without_bar(resumed: u64, total: u64) -> Self {
        Self::on(ProgressDrawTarget::hidden(), resumed, total)
    }

    fn on(target: ProgressDrawTarget, resumed: u64, total: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {wide_msg}").expect("the template is valid");
        let bar = ProgressBar::with_draw_target(Some(total), target)
            .with_style(style)
            .with_position(resumed)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, resumed, last_logged: Instant::now() }
    }

    pub(crate) fn has_bar(&self) -> bool {
        !self.bar.is_hidden()
    }

    pub(crate) fn done(&self) -> u64 {
        self.bar.position()
    }

    pub(crate) fn total(&self) -> u64 {
        self.bar.length().unwrap_or_default()
    }

    pub(crate) fn set_total(&self, total: u64) {
        self.bar.set_length(total);
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.bar.elapsed()
    }

    /// At the mean pace so far.
    pub(crate) fn time_left(&self) -> HumanDuration {
        let done_here = self.done().saturating_sub(self.resumed).max(1);
        let to_do = self.total().saturating_sub(self.done());
        let seconds = self.elapsed().as_secs_f64() * to_do as f64 / done_here as f64;
        HumanDuration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    /// Moves on to `done`. `status` is called only if its text will be shown.
    pub(crate) fn show(&mut self, done: u64, status: impl FnOnce(&Self) -> String) {
        self.bar.set_position(done);
        if self.has_bar() {
            self.bar.set_message(status(self));
        } else if self.last_logged.elapsed() >= LOG_INTERVAL {
            self.last_logged = Instant::now();
            tracing::info!("{}", status(self));
        }
    }

    /// Takes the bar off the terminal while `log` writes there.
    pub(crate) fn suspend(&self, log: impl FnOnce()) {
        self.bar.suspend(log);
    }
}
