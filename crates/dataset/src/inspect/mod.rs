//! Summarises a run, and checks its rows against the model's tokenizer and template.

mod verify;

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use truetoken_codec::Codec;
use xxhash_rust::xxh3::xxh3_64;

use self::verify::Verifier;
use crate::{Error, Failure, Origin, Row, Run, folder::Lines};

/// How many problems are described. All are counted.
const DESCRIBED_PROBLEMS: usize = 100;
/// The upper end of the histogram's first bar.
const SHORTEST_BAR: usize = 64;

/// What a run holds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// All rows.
    #[serde(flatten)]
    pub total: Totals,
    /// The rows of each source.
    pub sources: BTreeMap<String, Totals>,
    /// How well rebuilt ids agree with each provider's counts.
    pub providers: Providers,
    /// How many lines of `failures/` have each kind.
    pub failures: BTreeMap<String, usize>,
    /// Whether the rows were checked against the model's files, and not only for their form.
    pub verified: bool,
    /// The lines that failed a check.
    pub invalid_rows: usize,
    /// The first of them, each with the reason.
    pub problems: Vec<String>,
}

impl Summary {
    fn add_row(&mut self, row: &Row, opens_conversation: bool) {
        self.total.add(row, opens_conversation);
        self.sources.entry(row.source.clone()).or_default().add(row, opens_conversation);
        compare_counts(&mut self.providers, row);
    }

    fn add_problem(&mut self, problem: String) {
        self.invalid_rows += 1;
        if self.problems.len() < DESCRIBED_PROBLEMS {
            self.problems.push(problem);
        }
    }
}

/// Sums over some rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The rows.
    pub rows: usize,
    /// The conversations that they belong to.
    pub conversations: usize,
    /// The rows whose ids were rebuilt from text.
    pub rebuilt: usize,
    /// All tokens, prompts included.
    pub tokens: usize,
    /// The tokens that the model chose.
    pub generated_tokens: usize,
    /// Those among them that are reasoning.
    pub reasoning_tokens: usize,
    /// The tool calls.
    pub calls: usize,
    /// The rows that the token limit cut.
    pub truncated: usize,
    /// The rows with a defect.
    pub defective: usize,
    /// How many rows have each kind of defect.
    pub defects: BTreeMap<String, usize>,
    /// The rows' cost in US dollars, if any has one.
    pub cost: Option<f64>,
    /// How many rows have up to each power of two of tokens, and more than the power below.
    pub lengths: BTreeMap<usize, usize>,
}

impl Totals {
    fn add(&mut self, row: &Row, opens_conversation: bool) {
        self.rows += 1;
        self.conversations += usize::from(opens_conversation);
        self.rebuilt += usize::from(row.origin == Origin::Rebuilt);
        self.tokens += row.input_ids.len();
        self.generated_tokens += row.generated_tokens();
        self.reasoning_tokens += row.reasoning_tokens;
        self.calls += row.messages.last().and_then(|turn| turn["tool_calls"].as_array()).map_or(0, Vec::len);
        self.truncated += usize::from(row.is_cut());
        self.defective += usize::from(!row.defects.is_empty());
        for kind in row.defects.iter().map(|defect| &defect.kind).collect::<HashSet<_>>() {
            *self.defects.entry(kind.clone()).or_default() += 1;
        }
        if let Some(cost) = row.cost {
            *self.cost.get_or_insert(0.0) += cost;
        }
        *self.lengths.entry(row.input_ids.len().next_power_of_two().max(SHORTEST_BAR)).or_default() += 1;
    }
}

/// The rebuilt rows of each provider. A server that names none is `upstream`.
pub type Providers = BTreeMap<String, Agreement>;

/// How rebuilt ids compare with a provider's own counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Agreement {
    /// The rebuilt rows.
    pub rows: usize,
    /// Those for which it gave no counts.
    pub uncounted: usize,
    /// Those whose prompt it counted otherwise.
    pub prompt_differs: usize,
    /// How many outputs have each difference, ours less theirs. 0 is agreement.
    pub completion_differences: BTreeMap<i64, usize>,
}

/// Counts `row` under its provider, if its ids were rebuilt.
pub(crate) fn compare_counts(providers: &mut Providers, row: &Row) {
    if row.origin != Origin::Rebuilt {
        return;
    }
    let agreement = providers.entry(row.provider.clone().unwrap_or_else(|| "upstream".into())).or_default();
    agreement.rows += 1;
    if row.usage.is_none() {
        agreement.uncounted += 1;
        return;
    }
    let difference = row.count_difference.unwrap_or_default();
    agreement.prompt_differs += usize::from(difference.prompt != 0);
    *agreement.completion_differences.entry(difference.completion).or_default() += 1;
}

/// Reads every row once. With the model's `codec`, each row's ids must also say what its messages do.
pub fn summarize(run: &Run, codec: Option<&Codec>) -> Result<Summary, Error> {
    let mut verifier = None;
    if let Some(codec) = codec {
        run.manifest().check_tokenizer(codec)?;
        verifier = Some(Verifier::new(codec, run.manifest())?);
    }
    let mut summary = Summary { verified: verifier.is_some(), ..Summary::default() };
    let mut ids = HashSet::new();
    let mut conversations = HashSet::new();
    for row in run.rows() {
        let row = match row {
            Ok(row) => row,
            Err(damaged @ Error::Damaged { .. }) => {
                summary.add_problem(damaged.to_string());
                continue;
            }
            Err(error) => return Err(error),
        };
        let opens_conversation = conversations.insert(xxh3_64(row.conversation.as_bytes()));
        summary.add_row(&row, opens_conversation);
        if !ids.insert(xxh3_64(row.id.as_bytes())) {
            summary.add_problem(format!("row {}: an earlier row has the same id", row.id));
        } else if let Some(verifier) = &verifier
            && let Err(reason) = verifier.check(&row)
        {
            summary.add_problem(format!("row {}: {reason}", row.id));
        }
    }
    summary.failures = count_failures(run)?;
    Ok(summary)
}

fn count_failures(run: &Run) -> Result<BTreeMap<String, usize>, Error> {
    #[derive(Deserialize)]
    struct Kind {
        kind: String,
    }
    let mut counts = BTreeMap::new();
    for (_, failure) in Lines::<Kind>::new(&run.failure_files()?).flatten() {
        *counts.entry(failure.kind).or_default() += 1;
    }
    Ok(counts)
}

/// The last failure with this id or request id.
pub fn find_failure(run: &Run, id: &str) -> Result<Failure, Error> {
    let failure =
        run.last_failure(|failure| failure.id == id || failure.request_id.as_deref() == Some(id))?;
    failure.ok_or_else(|| {
        let run = run.path().display();
        Error::Refused(format!("{run} has no failure `{id}`; give a `request_id` from {run}/failures"))
    })
}

/// The row with this id or request id, or else the first whose id begins so.
pub fn find(run: &Run, id: &str) -> Result<Row, Error> {
    let mut closest = None;
    for row in run.rows() {
        match row {
            Ok(row) if row.id == id || row.request_id.as_deref() == Some(id) => return Ok(row),
            Ok(row) if closest.is_none() && row.id.starts_with(id) => closest = Some(row),
            Ok(_) | Err(Error::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    closest.ok_or_else(|| {
        let example = run.rows().find_map(Result::ok).map(|row| format!("; its first is {}", row.id));
        Error::Refused(format!("{} has no row `{id}`{}", run.path().display(), example.unwrap_or_default()))
    })
}
