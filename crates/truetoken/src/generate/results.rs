//! What `generate` prints, before a run and after it.

use std::{
    io::{self, Write},
    path::Path,
};

use serde::Serialize;
use serde_json::{Map, Value};
use truetoken_dataset::{
    generate::{Estimate, Job, Report},
    prompts::SourceCount,
};

use crate::terminal::{self, count, counted, dollars, printable};

/// A result with the job's sources and settings beside its own fields.
pub(super) fn with_job<'a>(result: &'a impl Serialize, job: &'a Job) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct WithJob<'a, T> {
        #[serde(flatten)]
        result: &'a T,
        sources: &'a [SourceCount],
        sampling: &'a Map<String, Value>,
    }
    WithJob { result, sources: job.mix().counts(), sampling: job.sampling() }
}

pub(crate) fn warn_of_bad_rows(counts: &[SourceCount]) {
    for source in counts {
        source.problems.iter().for_each(|problem| tracing::warn!("skipped {}", printable(problem)));
        if source.bad > source.problems.len() {
            let more = count(source.bad - source.problems.len());
            tracing::warn!("skipped {more} more bad rows of {}", printable(&source.source));
        }
    }
}

pub(super) fn print_estimate(out: &mut impl Write, estimate: &Estimate, job: &Job) -> io::Result<()> {
    let counts = job.mix().counts();
    let figures =
        |source: &SourceCount| [source.read, source.bad, source.duplicates, source.selected, source.turns];
    let line = |name: &str, figures: [usize; 5]| {
        std::array::from_fn(|column| column.checked_sub(1).map_or(name.into(), |at| count(figures[at])))
    };
    let total = std::array::from_fn(|at| counts.iter().map(|source| figures(source)[at]).sum());
    let lines = counts.iter().map(|source| line(&source.source, figures(source)));
    let lines = lines.chain((counts.len() > 1).then(|| line("total", total)));
    terminal::table(out, ["source", "read", "bad", "duplicates", "selected", "turns"], lines)?;

    if let Some(example) = &estimate.example {
        writeln!(out, "\nThe first prompt:")?;
        example.lines().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
    }
    let settings = job.sampling().iter().map(|(name, value)| format!("{name} {value}"));
    writeln!(out, "\nSampling: {}", settings.collect::<Vec<_>>().join(", "))?;
    if estimate.rows_done > 0 {
        writeln!(out, "Done already: {}", counted(estimate.rows_done, "row"))?;
    }
    if estimate.rejected > 0 {
        writeln!(out, "The model's template rejects {}", counted(estimate.rejected, "prompt"))?;
    }
    let [prompt, output] =
        [estimate.max_prompt_tokens, estimate.max_completion_tokens].map(|tokens| count(tokens as usize));
    writeln!(
        out,
        "At most {}, with {prompt} prompt and {output} output tokens",
        counted(estimate.requests, "request")
    )?;
    match estimate.max_cost.zip(estimate.price) {
        Some((cost, price)) => {
            let [cost, prompt, output] = [cost, price.prompt, price.completion].map(dollars);
            writeln!(out, "Cost ceiling: {cost}, at {prompt} and {output} for a million of each")
        }
        None => writeln!(out, "Cost ceiling: no price is listed; if the tokens are paid for, give --price"),
    }
}

pub(super) fn print_report(out: &mut impl Write, report: &Report, run: &Path) -> io::Result<()> {
    let (rows, prompts) = (counted(report.rows, "row"), counted(report.prompts, "prompt"));
    let missing = report.expected_rows - report.rows;
    let missing = if missing > 0 { format!(", and lacks up to {}", count(missing)) } else { String::new() };
    writeln!(out, "{} has {rows} for {prompts}{missing}", run.display())?;
    let [new, tokens, truncated, defective] =
        [report.new_rows, report.generated_tokens, report.truncated, report.defective].map(count);
    writeln!(
        out,
        "New: {new}, with {tokens} generated tokens; {truncated} cut at the limit, {defective} defective"
    )?;
    if let Some(cost) = report.cost {
        writeln!(out, "Cost of the run: {}", dollars(cost))?;
    }
    for (reason, conversations) in &report.ended_early {
        writeln!(out, "Ended early, as {reason}: {}", counted(*conversations, "conversation"))?;
    }
    if !report.retries.is_empty() {
        let retries = report.retries.iter().map(|(kind, times)| format!("{} {kind}", count(*times)));
        writeln!(out, "Retried: {}", retries.collect::<Vec<_>>().join(", "))?;
    }
    for (kind, failures) in &report.failures {
        writeln!(
            out,
            "Failed: {} {kind}, the first with: {}",
            count(failures.count),
            printable(&failures.example)
        )?;
    }
    if !report.excluded_providers.is_empty() {
        let names = printable(&report.excluded_providers.join(", "));
        writeln!(out, "Excluded for losing reasoning: {names}; name them in --provider-ignore next time")?;
    }
    terminal::provider_table(out, &report.providers)
}
