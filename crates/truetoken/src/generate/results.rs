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
        for note in &source.notes {
            tracing::warn!("in {}, {}", printable(&source.source), printable(note));
        }
        for problem in &source.problems {
            tracing::warn!("skipped {}", printable(problem));
        }
        if source.bad > source.problems.len() {
            let more = count(source.bad - source.problems.len());
            tracing::warn!("skipped {more} more bad rows of {}", printable(&source.source));
        }
    }
}

pub(super) fn print_estimate(out: &mut impl Write, estimate: &Estimate, job: &Job) -> io::Result<()> {
    print_sources(out, job.mix().counts())?;

    if let Some(example) = &estimate.example {
        writeln!(out, "\nThe first prompt:")?;
        for line in example.lines() {
            writeln!(out, "  {}", printable(line))?;
        }
    }
    let settings = job.sampling().iter().map(|(name, value)| format!("{name} {value}"));
    writeln!(out, "\nSampling: {}", settings.collect::<Vec<_>>().join(", "))?;
    if estimate.rows_done > 0 {
        writeln!(out, "Done already: {}", counted(estimate.rows_done, "row"))?;
    }
    if estimate.rejected > 0 {
        writeln!(out, "The model's template rejects {}", counted(estimate.rejected, "prompt"))?;
    }
    let requests = counted(estimate.requests, "request");
    let prompt = count(estimate.max_prompt_tokens as usize);
    let output = count(estimate.max_completion_tokens as usize);
    writeln!(out, "At most {requests}, with {prompt} prompt and {output} output tokens")?;
    match estimate.max_cost.zip(estimate.price) {
        Some((cost, price)) => {
            let prices = format!("{} and {}", dollars(price.prompt), dollars(price.completion));
            writeln!(out, "Cost ceiling: {}, at {prices} for a million of each", dollars(cost))
        }
        None => writeln!(out, "Cost ceiling: no price is listed; if the tokens are paid for, give --price"),
    }
}

fn print_sources(out: &mut impl Write, sources: &[SourceCount]) -> io::Result<()> {
    let mut total = SourceCount::default();
    total.source = "total".into();
    for source in sources {
        total.read += source.read;
        total.bad += source.bad;
        total.duplicates += source.duplicates;
        total.selected += source.selected;
        total.turns += source.turns;
    }
    let total = (sources.len() > 1).then_some(&total);
    let lines = sources.iter().chain(total).map(|source| {
        [
            source.source.clone(),
            count(source.read),
            count(source.bad),
            count(source.duplicates),
            count(source.selected),
            count(source.turns),
        ]
    });
    terminal::table(out, ["source", "read", "bad", "duplicates", "selected", "turns"], lines)
}

pub(super) fn print_report(out: &mut impl Write, report: &Report, run: &Path) -> io::Result<()> {
    let rows = counted(report.rows, "row");
    let prompts = counted(report.prompts, "prompt");
    let missing = report.expected_rows - report.rows;
    let missing = if missing > 0 { format!(", and lacks up to {}", count(missing)) } else { String::new() };
    writeln!(out, "{} has {rows} for {prompts}{missing}", run.display())?;
    writeln!(
        out,
        "New: {}, with {} generated tokens; {} cut at the limit, {} defective",
        count(report.new_rows),
        count(report.generated_tokens),
        count(report.truncated),
        count(report.defective)
    )?;
    if report.miscounted > 0 {
        let rows = counted(report.miscounted, "row");
        writeln!(out, "Defective for differing from the provider's token counts: {rows}")?;
    }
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
