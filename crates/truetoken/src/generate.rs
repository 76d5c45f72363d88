//! `truetoken generate`: prompts in, token-exact rows out.

mod args;
mod progress;
mod results;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use truetoken_dataset::{
    Model,
    generate::{Job, Report, Stop},
    prompts::{Mix, Source},
};
use truetoken_turn::{Driver, Endpoint, Error, ErrorKind, Policy};

use self::progress::Reporter;
pub(crate) use self::{
    args::{Args, within},
    results::warn_of_bad_rows,
};
use crate::{
    connect::{self, Connector},
    environment,
    hub::Dataset,
    terminal::{counted, print_json, printable},
};

/// How long requests in flight may take to finish after Ctrl-C. Slurm and Kubernetes kill after 30 seconds.
const GRACE: Duration = Duration::from_secs(10);
const CONNECT_RETRY: Duration = Duration::from_secs(1);

pub(crate) async fn run(args: Args) -> Result<()> {
    let endpoints: Vec<_> = args.upstream.iter().map(|url| connect::endpoint(url)).collect::<Result<_>>()?;
    if endpoints.is_empty() {
        environment::warn_of_unread_upstream();
    }
    let mut sources = find_sources(&args.prompts).await?;
    args.apply_caps(&mut sources)?;
    let mix = tokio::task::block_in_place(|| Mix::read(&sources, &args.selection())).map_err(plain)?;
    warn_of_bad_rows(mix.counts());

    let (model, drivers) = connect(&args, endpoints).await?;
    let job = Job::new(mix, model, drivers, args.settings())?;
    if args.dry_run {
        let estimate = tokio::task::block_in_place(|| job.estimate(&args.out))?;
        return match args.json {
            true => print_json(&results::with_job(&estimate, &job)),
            false => Ok(results::print_estimate(&mut io::stdout(), &estimate, &job)?),
        };
    }

    let report = run_until_signalled(&job, &args.out).await?;
    match args.json {
        true => print_json(&results::with_job(&report, &job))?,
        false => results::print_report(&mut io::stdout(), &report, &args.out)?,
    }
    outcome(&report, &args.out)
}

/// Files and folders first, then the hub's datasets, which are fetched only once every path is known to be sound.
pub(crate) async fn find_sources(prompts: &[PathBuf]) -> Result<Vec<Source>> {
    let (mut paths, mut datasets) = (Vec::new(), Vec::new());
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

/// The model, and a driver for each replica that answers. A dry run makes do without any.
async fn connect(args: &Args, endpoints: Vec<Endpoint>) -> Result<(Model, Vec<Driver>)> {
    let mut policy = Policy::default();
    policy.recover = false;
    if endpoints.is_empty() && args.dry_run {
        return Ok((args.model.offline_model().await?, Vec::new()));
    } else if endpoints.is_empty() {
        let driver = args.model.embed(policy).await?;
        return Ok((args.model.embedded_model(&driver)?, vec![driver]));
    }

    let connector = args.model.connector(policy).await?;
    let (mut drivers, mut absent) = (Vec::<Driver>::new(), Vec::new());
    for outcome in
        join_all(endpoints.into_iter().map(|endpoint| reach(&connector, endpoint, args.retries))).await
    {
        match outcome {
            Ok(driver) => drivers.push(driver),
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Stalled) => {
                absent.push(error)
            }
            Err(error) => return Err(plain(error)),
        }
    }
    if drivers.is_empty() && !(args.dry_run && connector.has_model()) {
        return Err(plain(absent.remove(0)));
    }
    absent
        .iter()
        .for_each(|error| tracing::warn!("going on without a server: {}", printable(&error.message)));
    let Some(first) = drivers.first() else { return Ok((args.model.offline_model().await?, drivers)) };
    if let Some(other) = drivers.iter().find(|driver| driver.model() != first.model()) {
        let [one, other] = [first, other].map(|driver| driver.model().unwrap_or_default());
        bail!("the upstreams serve different models, {one:?} and {other:?}; give replicas of one");
    }
    Ok((connector.model_behind(first).await?, drivers))
}

/// Tries again while the server is there but busy or loading. An address where nobody listens fails at once.
async fn reach(connector: &Connector, endpoint: Endpoint, retries: u32) -> Result<Driver, Error> {
    for _ in 0..retries {
        let error = match connector.connect(endpoint.clone()).await {
            Err(error) if matches!(error.kind, ErrorKind::Overloaded | ErrorKind::Broken) => error,
            Err(error) if error.status == Some(503) => error,
            outcome => return outcome,
        };
        tracing::warn!("waiting for {endpoint}: {}", printable(&error.message));
        tokio::time::sleep(error.retry_after.unwrap_or(CONNECT_RETRY)).await;
    }
    connector.connect(endpoint).await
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
