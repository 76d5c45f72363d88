//! What `generate` says while it runs.

use truetoken_dataset::generate::Report;

use crate::{
    progress::Progress,
    terminal::{count, counted, dollars, printable},
};

/// From this many new rows on, a provider's constant offset has shown, and cannot explain their miscounts.
const ROWS_TO_JUDGE: usize = 32;

#[derive(Default)]
pub(super) struct Reporter {
    /// From the job's first report on.
    progress: Option<Progress>,
    exclusions_shown: usize,
    has_warned_of_counts: bool,
    has_warned_of_budget: bool,
}

impl Reporter {
    pub(super) fn show(&mut self, report: &Report) {
        for provider in report.excluded_providers.iter().skip(self.exclusions_shown) {
            let provider = printable(provider);
            self.warn(&format!("{provider} keeps losing the model's reasoning, and is excluded"));
        }
        self.exclusions_shown = report.excluded_providers.len();
        if !self.has_warned_of_counts
            && report.new_rows >= ROWS_TO_JUDGE
            && report.miscounted > report.new_rows / 2
        {
            self.has_warned_of_counts = true;
            self.warn(
                "most rows differ from their provider's token counts, and will not be trained on; \
                 `truetoken inspect` shows which provider's",
            );
        }
        if !self.has_warned_of_budget && report.is_budget_spent && report.stop.is_none() {
            self.has_warned_of_budget = true;
            self.warn("the budget is spent; going on with your own servers alone");
        }

        let progress = self.progress.get_or_insert_with(|| announce(report));
        progress.set_total(report.expected_rows as u64);
        progress.show(report.rows as u64, |progress| status(report, progress));
    }

    pub(super) fn warn(&self, message: &str) {
        match &self.progress {
            Some(progress) => progress.suspend(|| tracing::warn!("{message}")),
            None => tracing::warn!("{message}"),
        }
    }
}

fn announce(report: &Report) -> Progress {
    tracing::info!(
        "{} ask for up to {}, of which {} are done",
        counted(report.prompts, "prompt"),
        counted(report.expected_rows, "row"),
        count(report.rows)
    );
    let earlier_rows = report.rows - report.new_rows;
    Progress::new(earlier_rows as u64, report.expected_rows as u64)
}

fn status(report: &Report, progress: &Progress) -> String {
    let mut parts = vec![format!("{}/{} rows", count(report.rows), count(report.expected_rows))];
    if report.new_rows > 0 {
        let speed = report.generated_tokens as f64 / progress.elapsed().as_secs_f64();
        parts.push(format!("{} tokens/s", count(speed as usize)));
        parts.push(format!("{} left", progress.time_left()));
    }
    if let Some(cost) = report.cost {
        parts.push(dollars(cost));
    }
    if report.defective > 0 {
        parts.push(format!("{} defective", count(report.defective)));
    }
    let failed: usize = report.failures.values().map(|failures| failures.count).sum();
    if failed > 0 {
        parts.push(format!("{} failed", count(failed)));
    }
    if let Some((commonest, _)) = report.retries.iter().max_by_key(|(_, count)| **count) {
        parts.push(format!("{} retried (mostly {commonest})", count(report.retries.values().sum())));
    }
    parts.join(", ")
}
