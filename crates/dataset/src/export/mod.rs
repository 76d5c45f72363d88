//! Writes runs as the one file of `input_ids` and `loss_mask` that trainers read.
//!
//! A first pass decides what becomes of each row and keeps only an index; a second writes.

mod output;
mod parquet;
mod plan;

use std::path::{Path, PathBuf};

use serde::Serialize;

use self::{output::Output, plan::Plan};
use crate::{Error, Origin, Row, Run};

/// The lengths past which trainers cut a row unless told otherwise, and the settings that tell them.
const TRAINER_LENGTHS: [(&str, usize, &str); 2] =
    [("SpecForge", 2048, "data.max_length"), ("speculators", 8192, "--seq-length")];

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
    /// The furthest that a rebuilt output may be from the server's count of it.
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
    fn reason_to_drop(&self, row: &Row) -> Option<&'static str> {
        let length = row.input_ids.len();
        let difference = row.count_difference.map_or(0, |difference| difference.completion.unsigned_abs());
        let reasons = [
            (!row.defects.is_empty() && !self.keep_defective, "defective"),
            (!row.loss_mask.contains(&1), "without output"),
            (row.is_cut() && self.drop_cut, "cut"),
            (length < self.min_length, "too short"),
            (self.max_length.is_some_and(|most| length > most), "too long"),
            (self.origin.is_some_and(|origin| origin != row.origin), "of another origin"),
            (self.max_count_difference.is_some_and(|most| difference > most), "miscounted"),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }
}

/// Writes the rows of `runs` to `out`, which ends in `.jsonl` or `.parquet`, and any validation rows beside it
/// as `NAME.validation.EXT`. Each file appears whole or not at all.
pub fn export(runs: &[Run], out: &Path, options: &Options) -> Result<Report, Error> {
    let mut report = Report { warnings: compare_runs(runs, out)?, ..Report::default() };
    // Captured traffic is other people's text, and stays private.
    let is_private = runs.iter().any(|run| run.manifest().is_captured());
    let mut outputs = vec![Output::create(out, options.with_messages, is_private)?];
    if options.validation > 0.0 {
        let extension = out.extension().unwrap_or_default().to_string_lossy();
        let path = out.with_extension(format!("validation.{extension}"));
        outputs.push(Output::create(&path, options.with_messages, is_private)?);
    }

    let plan = Plan::make(runs, options, &mut report)?;
    let mut over_long = [0; TRAINER_LENGTHS.len()];
    for planned in plan.rows(runs) {
        let (row, is_held_out) = planned?;
        for (count, (_, length, _)) in over_long.iter_mut().zip(TRAINER_LENGTHS) {
            *count += usize::from(row.input_ids.len() > length);
        }
        outputs[usize::from(is_held_out)].push(row)?;
    }
    report.files = outputs.into_iter().map(Output::finish).collect::<Result<_, _>>()?;
    for (count, (trainer, length, setting)) in
        over_long.into_iter().zip(TRAINER_LENGTHS).filter(|(count, _)| *count > 0)
    {
        report.warnings.push(format!(
            "rows longer than {length} tokens, where {trainer} cuts them by default: {count}; raise its `{setting}`, \
             or export with --max-length {length}"
        ));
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
        let (first, this) = (runs[0].manifest(), run.manifest());
        let both = format!("{} and {}", runs[0].path().display(), run.path().display());
        if this.tokenizer_sha256 != first.tokenizer_sha256 {
            return Err(Error::Refused(format!(
                "{both} have different tokenizers; export them to separate files"
            )));
        } else if !this.model.eq_ignore_ascii_case(&first.model) {
            warnings.push(format!("{both} come from different models, {} and {}", first.model, this.model));
        } else if this.template_sha256 != first.template_sha256 {
            warnings.push(format!("{both} were rendered with different chat templates"));
        }
    }
    Ok(warnings)
}
