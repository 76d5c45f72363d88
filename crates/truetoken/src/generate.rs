//! `truetoken generate`: prompts in, token-exact rows out.

mod args;
mod progress;
mod results;
mod upstreams;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};
use truetoken_dataset::{
    generate::{Job, Report, Stop},
    prompts::{Mix, Source},
};

#[cfg(feature = "trainer")]
pub(crate) use self::args::FieldArgs;
use self::progress::Reporter;
pub(crate) use self::{
    args::{Args, within},
    results::warn_of_bad_rows,
};
use crate::{
    environment,
    hub::Dataset,
    terminal::{counted, print_json, printable},
};

/// How long requests in flight may take to finish after Ctrl-C. Slurm and Kubernetes kill after 30 seconds.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) async fn run(args: Args) -> Result<()> {
    // A wrong URL shows before any prompt is read.
    for url in &args.upstream {
        args.model.endpoint(url)?;
    }
    if args.upstream.is_empty() {
        environment::warn_of_unread_upstream();
    }
    let mut sources = find_sources(&args.prompts).await?;
    args.apply_caps(&mut sources)?;
    let mix = tokio::task::block_in_place(|| Mix::read(&sources, &args.selection())).map_err(plain)?;
    warn_of_bad_rows(mix.counts());

    let (model, upstreams) = upstreams::connect(&args).await?;
    let job = Job::new(mix, model, upstreams, args.settings())?;
    if args.dry_run {
        let estimate = tokio::task::block_in_place(|| job.estimate(&args.out))?;
        if args.json {
            return print_json(&results::with_job(&estimate, &job));
        }
        return Ok(results::print_estimate(&mut io::stdout(), &estimate, &job)?);
    }

    let report = run_until_signalled(&job, &args.out).await?;
    if args.json {
        print_json(&results::with_job(&report, &job))?;
    } else {
        results::print_report(&mut io::stdout(), &report, &args.out)?;
    }
    outcome(&report, &args.out)
}

/// Files and folders first, then the hub's datasets, which are fetched only once every path is known to be sound.
pub(crate) async fn find_sources(prompts: &[PathBuf]) -> Result<Vec<Source>> {
    let mut paths = Vec::new();
    let mut datasets = Vec::new();
    for path in prompts {
        match path.to_str().filter(|_| !path.exists()).and_then(Dataset::named) {
            Some(dataset) => datasets.push(dataset),
            None => paths.push(path.clone()),
        }
    }
    let mut sources = Source::find(&paths)?;
    for dataset in datasets {
        sources.extend(Source::named(dataset.fetch().await?));
    }
    Ok(sources)
}

/// The first SIGINT or SIGTERM gives the requests in flight a while to finish, and the second ends that.
async fn run_until_signalled(job: &Job, out: &Path) -> Result<Report> {
    let mut signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let mut progress = Reporter::default();
    let mut grace = None;
    let report = job.run(out, |report| {
        progress.show(report);
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        if signals.iter_mut().any(|signal| signal.poll_recv(&mut context).is_ready()) {
            grace = Some(if grace.is_none() { GRACE } else { Duration::ZERO });
            progress.warn(&format!("stopping within {:?}; press Ctrl-C again to stop now", grace?));
        }
        grace
    });
    Ok(report.await?)
}

/// Succeeds if the run holds all that was asked for, which a budget may limit.
fn outcome(report: &Report, out: &Path) -> Result<()> {
    const RESUME: &str = "The same command goes on from here";
    match &report.stop {
        None => {}
        Some(Stop::Budget) => tracing::warn!("stopped at the budget; raise --budget to go on from here"),
        Some(Stop::OutOfCredit(message)) => {
            bail!("the account is out of credit: {}. {RESUME}", printable(message))
        }
        Some(Stop::Failed(reason)) => bail!("stopped early: {}. {RESUME}", printable(reason)),
        Some(_) => bail!("interrupted. {RESUME}"),
    }
    let failed = report.failures.values().map(|failures| failures.count).sum();
    let log = out.join("failures");
    ensure!(
        failed == 0,
        "{} failed; see {}. The same command tries again",
        counted(failed, "turn"),
        log.display()
    );
    Ok(())
}

/// For an error that quotes a file or a server.
fn plain(error: impl ToString) -> anyhow::Error {
    anyhow!(printable(&error.to_string()))
}
