//! The result of a probe, and its three forms. The types here are the JSON form, which later releases must read.

mod compare;
mod counts;
mod html;
mod prose;
mod terminal;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    Error,
    speed::{Speculation, Speed},
    stats::{Modes, Rate},
    text,
};

/// It rises only when an earlier release would misread a report. A new field is optional, and does not raise it.
const VERSION: u64 = 1;

/// What a probe found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    version: u64,
    #[serde(flatten)]
    origin: Origin,
    /// No finding, and no target whose run was interrupted.
    passed: bool,
    findings: Vec<Finding>,
    targets: Vec<TargetReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    baseline: Option<Baseline>,
}

/// When a report was made, and by which release. The first release wrote neither.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Origin {
    /// The start of the run, in RFC 3339 and UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    date: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    truetoken_version: Option<String>,
}

/// One kind of fault on one target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Finding {
    /// Its place in the report's targets.
    pub(crate) target: usize,
    pub(crate) kind: String,
    pub(crate) streaming_only: bool,
    pub(crate) symptom: String,
    /// Among the trials of `checks`.
    pub(crate) faults: Modes<Rate>,
    pub(crate) checks: Vec<String>,
    pub(crate) evidence: String,
    pub(crate) cause: String,
    pub(crate) fix: String,
    pub(crate) serve: Remedy,
    pub(crate) curl: String,
    pub(crate) exchanges: Vec<Exhibit>,
}

/// What `truetoken serve` does about a finding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Remedy {
    pub(crate) covers: Coverage,
    pub(crate) how: String,
    pub(crate) command: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Coverage {
    Yes,
    Partly,
    No,
}

/// A request that failed, and the raw answer, less the key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Exhibit {
    pub(crate) check: String,
    pub(crate) streamed: bool,
    pub(crate) evidence: String,
    pub(crate) url: String,
    pub(crate) request: String,
    pub(crate) status: Option<u16>,
    pub(crate) response: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TargetReport {
    url: String,
    model: String,
    server: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    server_version: Option<String>,
    /// Those that bear on the output, under the server's own names.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    settings: Map<String, Value>,
    family: String,
    reasoning_field: Option<String>,
    requests: usize,
    cost: Option<f64>,
    /// Why the run ended early.
    interrupted: Option<String>,
    speed: Speed,
    speculation: Option<Speculation>,
    /// Only for the user's own requests.
    tool_calls: Option<CallScores>,
    checks: Vec<CheckReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct CheckReport {
    name: String,
    about: String,
    result: CheckResult,
    /// The kinds of its faults, what the model did instead, or why it does not apply.
    note: String,
    #[serde(flatten)]
    counts: Modes<TrialCounts>,
    /// Whether the counts show that one mode passes more often than the other.
    modes_differ: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum CheckResult {
    Pass,
    /// No fault, but in some trial the model chose otherwise.
    Otherwise,
    Fault,
    NotApplicable,
}

/// A check's trials in one mode.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct TrialCounts {
    passed: Rate,
    faults: u32,
    otherwise: u32,
    /// The turns that finished with `tool_calls`.
    called: u32,
}

/// The measures of Moonshot's K2 Vendor Verifier.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct CallScores {
    /// Of the turns that finished with `tool_calls`, those whose calls all fit a declared tool's schema.
    schema_accuracy: Modes<Rate>,
    /// Of "finished with `tool_calls`", taking the reference as the truth.
    f1: Modes<Option<f64>>,
    is_reference: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Baseline {
    #[serde(flatten)]
    origin: Origin,
    changes: Vec<Change>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    changed_settings: Vec<SettingChange>,
    targets: Vec<TargetReport>,
}

/// A setting, or `version`, that a server and its counterpart in the baseline both show, and that differs.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct SettingChange {
    target: usize,
    name: String,
    before: Value,
    after: Value,
}

/// A difference between a target and its counterpart in the baseline.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Change {
    target: usize,
    change: Direction,
    /// A finding's kind, or a check's name.
    subject: String,
    /// Of the finding's faults, or of the check's passes.
    before: Option<Rate>,
    after: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Fixed,
    New,
    Remains,
    /// A finding is absent, but the trials are too few to call it fixed.
    Unseen,
    Better,
    Worse,
}

impl Report {
    pub(crate) fn new(started: Timestamp, results: Vec<(TargetReport, Vec<Finding>)>) -> Self {
        let mut targets = Vec::new();
        let mut findings = Vec::new();
        for (target, (report, found)) in results.into_iter().enumerate() {
            targets.push(report);
            findings.extend(found.into_iter().map(|finding| Finding { target, ..finding }));
        }
        let passed = findings.is_empty() && targets.iter().all(|target| target.interrupted.is_none());
        let origin = Origin {
            date: Some(format!("{started:.0}")),
            truetoken_version: Some(env!("CARGO_PKG_VERSION").into()),
        };
        Self { version: VERSION, origin, passed, findings, targets, baseline: None }
    }

    /// Whether every check ran, and none found a fault.
    pub fn passed(&self) -> bool {
        self.passed
    }

    /// Reads what [`Report::to_json`] wrote.
    pub fn from_json(json: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let json = json.trim_start_matches('\u{feff}');
        let Versioned { version } = serde_json::from_str(json).map_err(not_a_report)?;
        if version > VERSION {
            return Err(Error::new("a later truetoken wrote it; upgrade this one"));
        }
        serde_json::from_str(json).map_err(not_a_report)
    }

    /// The report for machines. It is as safe to print as [`Report::to_terminal`].
    pub fn to_json(&self) -> String {
        let json = serde_json::to_string_pretty(self).expect("a report is plain data");
        json.split('\n').map(text::inert).collect::<Vec<_>>().join("\n")
    }

    /// A column for each target, the baseline's last.
    fn columns(&self) -> Vec<Column<'_>> {
        let mut columns = Vec::new();
        for (index, target) in self.targets.iter().enumerate() {
            columns.push(Column { label: prose::letter(index), target });
        }
        if let Some(baseline) = &self.baseline {
            for (index, target) in baseline.targets.iter().enumerate() {
                columns.push(Column { label: format!("{} before", prose::letter(index)), target });
            }
        }
        columns
    }

    /// A row for each check of the first target.
    fn rows(&self) -> Vec<Row<'_>> {
        let Some(first) = self.targets.first() else { return Vec::new() };
        let columns: Vec<_> =
            self.columns().iter().map(|column| column.target.checks_by_identity()).collect();
        let mut rows = Vec::new();
        for check in &first.checks {
            let cells = columns.iter().map(|column| column.get(&check.identity()).copied()).collect();
            rows.push(Row { name: &check.name, about: &check.about, cells });
        }
        rows
    }
}

/// One target in the table of checks.
struct Column<'a> {
    label: String,
    target: &'a TargetReport,
}

/// One check in the table of checks.
struct Row<'a> {
    name: &'a str,
    about: &'a str,
    /// For each column, the check as that target ran it, if it did.
    cells: Vec<Option<&'a CheckReport>>,
}

fn not_a_report(error: serde_json::Error) -> Error {
    Error::new(format!("it is not what `truetoken probe --json` writes: {error}"))
}
