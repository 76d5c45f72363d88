//! Writes runs as the one file of `input_ids` and `loss_mask` that trainers read.
//!
//! A first pass decides what becomes of each row and keeps only an index; a second writes.

mod output;
mod parquet;
mod plan;

use std::path::{Path, PathBuf};

use serde::Serialize;

use self::{output::Output, plan::Plan};
use crate::{Defect, Error, Origin, Row, Run, counts::Comparison};

/// The length past which a trainer cuts a row unless told otherwise, and the setting that tells it.
struct TrainerLimit {
    trainer: &'static str,
    length: usize,
    setting: &'static str,
}

const TRAINER_LIMITS: [TrainerLimit; 2] = [
    TrainerLimit { trainer: "SpecForge", length: 2048, setting: "data.max_length" },
    TrainerLimit { trainer: "speculators", length: 8192, setting: "--seq-length" },
];

/// Which rows to export, and how. The default leaves out only defective rows.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Keep rows that have defects.
    pub keep_defective: bool,
    /// Leave out rows that the token limit cut.
    pub drop_cut: bool,
    /// The fewest tokens in a row.
    pub min_length: usize,
    /// The most tokens in a row. Longer rows are left out, never shortened.
    pub max_length: Option<usize>,
    /// Keep only rows of this origin.
    pub origin: Option<Origin>,
    /// Keep a rebuilt row if its prompt and output are each at most this far from the provider's counts, and no other.
    pub max_count_difference: Option<u64>,
    /// Keep every turn as a row of its own, even where the next turn's row begins with it.
    pub keep_turns_apart: bool,
    /// Add `messages` and `tools`, as JSON text so that every row has the same types.
    pub with_messages: bool,
    /// The share of conversations, below 1, that go to a second file.
    pub validation: f64,
    /// Decides which conversations those are.
    pub seed: u64,
}

/// What an export did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The rows in the runs.
    pub read: usize,
    /// How many rows were left out, by reason.
    pub dropped: std::collections::BTreeMap<&'static str, usize>,
    /// The rows that live on inside a later turn's row.
    pub merged: usize,
    /// The training file, then the validation file if there is one.
    pub files: Vec<Written>,
    /// What the user should know before training.
    pub warnings: Vec<String>,
}

/// One exported file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Written {
    /// Where it is.
    pub path: PathBuf,
    /// Its rows.
    pub rows: usize,
    /// Their tokens.
    pub tokens: usize,
    /// The tokens whose mask is 1.
    pub generated_tokens: usize,
}

impl Options {
    /// Why these filters leave the row out, if they do.
    pub fn reason_to_drop(&self, row: &Row) -> Option<&'static str> {
        let length = row.input_ids.len();
        if row.is_broken() && !self.keep_defective {
            Some("defective")
        } else if self.drops_for_counts(row) {
            Some(Defect::MISCOUNTED)
        } else if !row.loss_mask.contains(&1) {
            Some("without output")
        } else if row.is_cut() && self.drop_cut {
            Some("cut")
        } else if length < self.min_length {
            Some("too short")
        } else if self.max_length.is_some_and(|max| length > max) {
            Some("too long")
        } else if self.origin.is_some_and(|origin| origin != row.origin) {
            Some("of another origin")
        } else {
            None
        }
    }

    fn drops_for_counts(&self, row: &Row) -> bool {
        match self.max_count_difference {
            Some(max) => Comparison::of(row).is_some_and(|comparison| comparison.distance() > max),
            None => !self.keep_defective && row.defects.iter().any(Defect::is_miscount),
        }
    }
}

/// Writes the rows of `runs` to `out`, which ends in `.jsonl` or `.parquet`, and any validation rows beside it
/// as `NAME.validation.EXT`. Each file appears whole or not at all.
pub fn export(runs: &[Run], out: &Path, options: &Options) -> Result<Report, Error> {
    let mut report = Report { warnings: compare_runs(runs, out)?, ..Report::default() };
    // Captured traffic is other people's text, and stays private.
    let is_private = runs.iter().any(|run| run.manifest().is_captured());
    let mut training = Output::create(out, options.with_messages, is_private)?;
    let mut validation = None;
    if options.validation > 0.0 {
        let extension = out.extension().unwrap_or_default().to_string_lossy();
        let path = out.with_extension(format!("validation.{extension}"));
        validation = Some(Output::create(&path, options.with_messages, is_private)?);
    }

    let plan = Plan::make(runs, options, &mut report)?;
    let mut rows_over_limit = [0; TRAINER_LIMITS.len()];
    for entry in plan.entries() {
        let row = entry.read(runs)?;
        for (count, limit) in rows_over_limit.iter_mut().zip(TRAINER_LIMITS) {
            *count += usize::from(row.input_ids.len() > limit.length);
        }
        match &mut validation {
            Some(validation) if plan.holds_out(entry) => validation.push(row)?,
            _ => training.push(row)?,
        }
    }
    report.files.push(training.finish()?);
    if let Some(validation) = validation {
        report.files.push(validation.finish()?);
    }
    for (count, TrainerLimit { trainer, length, setting }) in rows_over_limit.into_iter().zip(TRAINER_LIMITS)
    {
        if count > 0 {
            report.warnings.push(format!(
                "rows longer than {length} tokens, where {trainer} cuts them by default: {count}; raise its \
                 `{setting}`, or export with --max-length {length}"
            ));
        }
    }
    Ok(report)
}

/// Fails if the runs cannot share a file, and returns warnings if they perhaps should not.
fn compare_runs(runs: &[Run], out: &Path) -> Result<Vec<String>, Error> {
    let mut warnings = Vec::new();
    for run in runs {
        if run.would_read(out) {
            return Err(Error::Refused(format!(
                "{} would lie among a run's rows; choose another --out",
                out.display()
            )));
        }
        let first = runs[0].manifest();
        let this = run.manifest();
        let both = format!("{} and {}", runs[0].path().display(), run.path().display());
        if this.tokenizer_sha256 != first.tokenizer_sha256 {
            return Err(Error::Refused(format!(
                "{both} have different tokenizers; export them to separate files"
            )));
        } else if !this.has_model_of(first) {
            warnings.push(format!("{both} come from different models, {} and {}", first.model, this.model));
        } else if this.template_sha256 != first.template_sha256 {
            warnings.push(format!("{both} were rendered with different chat templates"));
        }
    }
    Ok(warnings)
}
