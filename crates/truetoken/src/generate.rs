//! `truetoken generate`: prompts in, token-exact rows out.

mod args;
mod progress;
mod results;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use truetoken_dataset::{
    Model,
    generate::{Job, Replicas, Report, Stop},
    prompts::{Mix, Source},
};
use truetoken_turn::{Connection, Connector, Endpoint, Error, ErrorKind, Replica, retry_while};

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
    let endpoints: Vec<_> =
        args.upstream.iter().map(|url| args.model.endpoint(url)).collect::<Result<_>>()?;
    if endpoints.is_empty() {
        environment::warn_of_unread_upstream();
    }
    let mut sources = find_sources(&args.prompts).await?;
    args.apply_caps(&mut sources)?;
    let mix = tokio::task::block_in_place(|| Mix::read(&sources, &args.selection())).map_err(plain)?;
    warn_of_bad_rows(mix.counts());

    let (model, replicas) = connect(&args, endpoints).await?;
    let job = Job::new(mix, model, replicas, args.settings())?;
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

/// The model, and its replicas. A dry run makes do without any.
async fn connect(args: &Args, endpoints: Vec<Endpoint>) -> Result<(Model, Option<Replicas>)> {
    if endpoints.is_empty() && args.dry_run {
        return Ok((args.model.offline_model().await?, None));
    }
    if endpoints.is_empty() {
        let connected = Arc::new(args.model.embed().await?);
        let model = args.model.embedded_model(&connected)?;
        return Ok((model, Some(Replicas { all: vec![Replica::fixed(Arc::clone(&connected))], connected })));
    }

    let connector = Arc::new(args.model.connector().await?);
    let outcomes = join_all(endpoints.iter().map(|endpoint| reach(&connector, endpoint, args.retries))).await;
    let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    if let Some(error) =
        errors.iter().find(|error| !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Stalled))
    {
        return Err(plain(error));
    }
    let connected = outcomes.iter().flatten().next().cloned();
    if connected.is_none() && !(args.dry_run && connector.files.is_some()) {
        return Err(plain(errors[0]));
    }
    for error in errors {
        tracing::warn!("going on without a server until it is up: {}", printable(&error.message));
    }
    let Some(connected) = connected else { return Ok((args.model.offline_model().await?, None)) };

    let mut all = Vec::new();
    for (endpoint, outcome) in endpoints.into_iter().zip(outcomes) {
        let replica = replica_of(Arc::clone(&connected), Arc::clone(&connector), endpoint);
        all.push(match outcome {
            Ok(connection) => replica.starting_with(same_model(connection, &connected)?),
            Err(_) => replica,
        });
    }
    let model = args.model.upstream_model(&connector, &connected).await?;
    Ok((model, Some(Replicas { all, connected })))
}

/// Tries again while the server is there but busy or loading. An address where nobody listens fails at once.
async fn reach(connector: &Connector, endpoint: &Endpoint, retries: u32) -> Result<Arc<Connection>, Error> {
    let mut tries = 0;
    let connection = retry_while(
        || connector.connect(endpoint.clone()),
        |error| {
            tries += 1;
            let is_there =
                matches!(error.kind, ErrorKind::Overloaded | ErrorKind::Broken) || error.status == Some(503);
            let waits = is_there && tries <= retries;
            if waits {
                tracing::warn!("waiting for {endpoint}: {}", printable(&error.message));
            }
            waits
        },
    );
    connection.await.map(Arc::new)
}

/// A server that is taken up whenever it answers, as long as it serves what `first` does.
fn replica_of(first: Arc<Connection>, connector: Arc<Connector>, endpoint: Endpoint) -> Replica {
    Replica::new(move || {
        let first = Arc::clone(&first);
        let connector = Arc::clone(&connector);
        let endpoint = endpoint.clone();
        async move { same_model(Arc::new(connector.connect(endpoint).await?), &first) }
    })
}

fn same_model(connection: Arc<Connection>, first: &Connection) -> Result<Arc<Connection>, Error> {
    let one = first.model().map(|model| model.name()).unwrap_or_default();
    let other = connection.model().map(|model| model.name()).unwrap_or_default();
    if one != other {
        let message =
            format!("the upstreams serve different models, {one:?} and {other:?}; give replicas of one");
        return Err(Error::new(ErrorKind::Misconfigured, message));
    }
    Ok(connection)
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
