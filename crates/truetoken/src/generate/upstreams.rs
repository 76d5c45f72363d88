//! Connects `generate` to its servers: the user's own, a hosted service, or both.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use truetoken_dataset::{Model, generate::Upstream};
use truetoken_turn::{Connection, Connector, Dialect, Endpoint, Error, ErrorKind, Hosting, Replica, Server};

use super::{Args, plain};
use crate::{
    connect::{self, key_in},
    hub,
    terminal::printable,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// One `--upstream`, with its key.
#[derive(Clone)]
struct Target {
    connector: Arc<Connector>,
    endpoint: Endpoint,
    /// Whether `--served-model` may be meant for a service beside it.
    is_beside_service: bool,
}

type Outcome = Result<Arc<Connection>, Error>;

/// The model, and its servers. A dry run makes do without any.
pub(super) async fn connect(args: &Args) -> Result<(Model, Vec<Upstream>)> {
    if args.upstream.is_empty() && args.dry_run {
        return Ok((args.model.offline_model().await?, Vec::new()));
    }
    if args.upstream.is_empty() {
        let connection = Arc::new(args.model.embed().await?);
        let model = args.model.embedded_model(&connection)?;
        let replica = Replica::fixed(Arc::clone(&connection));
        return Ok((model, vec![Upstream { replica, connection: Some(connection) }]));
    }

    let connector = Arc::new(args.model.connector().await?);
    let targets = targets(args, &connector).await?;
    let outcomes = wait_for_any(&targets, if args.dry_run { Duration::ZERO } else { args.wait }).await?;
    let connected: Arc<[_]> = outcomes.iter().flatten().cloned().collect();
    for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        if connected.is_empty() && !args.dry_run {
            return Err(plain(format!("{error}. If it is still starting, --wait=SECONDS waits longer")));
        } else if connected.is_empty() && connector.files.is_none() {
            return Err(plain(error));
        }
        tracing::warn!("going on without a server until it is up: {}", printable(&error.message));
    }
    // An own server can show whether the tokenizer is its model's.
    let Some(first) = connected.iter().min_by_key(|connection| is_service(connection)) else {
        return Ok((args.model.offline_model().await?, Vec::new()));
    };

    let mut upstreams = Vec::new();
    for (target, outcome) in targets.into_iter().zip(outcomes) {
        let mut replica = target.into_replica(Arc::clone(&connected));
        if let Ok(connection) = &outcome {
            check_same_model(connection, &connected).map_err(plain)?;
            replica = replica.starting_with(Arc::clone(connection));
        }
        upstreams.push(Upstream { replica, connection: outcome.ok() });
    }
    let model = args.model.upstream_model(&connector, first).await?;
    Ok((model.with_aliases(connected.iter().flat_map(|connection| names_of(connection))), upstreams))
}

/// The Nth upstream's key is in `TRUETOKEN_UPSTREAM_KEY_N`. Those without one share `TRUETOKEN_UPSTREAM_KEY`, unless
/// one of them is a service, whose key must reach nobody else.
async fn targets(args: &Args, connector: &Arc<Connector>) -> Result<Vec<Target>> {
    let are_services = find_services(&args.upstream).await?;
    let variables: Vec<_> = (0..are_services.len()).map(key_variable).collect();
    let lacks_key = |index: usize| key_in(&variables[index]).is_none();
    let sole_owner = (0..variables.len()).find(|&index| are_services[index] && lacks_key(index));

    let mut targets = Vec::new();
    for (index, url) in args.upstream.iter().enumerate() {
        let endpoint = if lacks_key(index) && sole_owner.is_none_or(|owner| owner == index) {
            connect::endpoint(url)?
        } else {
            Endpoint::new(url, key_in(&variables[index]).as_deref())?.with_key_variable(&variables[index])
        };
        targets.push(Target {
            connector: Arc::clone(connector),
            endpoint: args.model.with_timeouts(endpoint),
            is_beside_service: !are_services[index] && are_services.contains(&true),
        });
    }
    Ok(targets)
}

fn key_variable(index: usize) -> String {
    format!("{}_{}", Endpoint::KEY_VARIABLE, index + 1)
}

/// Which of several upstreams are hosted services. Behind a proxy, a service is known only by its list of models.
async fn find_services(urls: &[String]) -> Result<Vec<bool>> {
    if urls.len() == 1 {
        return Ok(vec![false]);
    }
    let keyless: Vec<_> = urls.iter().map(|url| Endpoint::new(url, None)).collect::<Result<_, _>>()?;
    let mut dialects = join_all(keyless.into_iter().map(dialect_of)).await;
    if !dialects.iter().flatten().any(is_hosted) {
        // As things stand, the shared key would go to these anyway.
        for (index, dialect) in dialects.iter_mut().enumerate() {
            if dialect.as_ref().is_err_and(|error| error.kind == ErrorKind::Unauthorized) {
                let key = key_in(&key_variable(index)).or(key_in(Endpoint::KEY_VARIABLE));
                *dialect = dialect_of(Endpoint::new(&urls[index], key.as_deref())?).await;
            }
        }
    }
    Ok(dialects.iter().map(|dialect| dialect.as_ref().is_ok_and(is_hosted)).collect())
}

async fn dialect_of(endpoint: Endpoint) -> Result<Dialect, Error> {
    let by_host = Dialect::of_host(&endpoint.host().unwrap_or_default());
    if is_hosted(&by_host) {
        return Ok(by_host);
    }
    Ok(Server::detect(endpoint, None).await?.dialect)
}

fn is_hosted(dialect: &Dialect) -> bool {
    dialect.capabilities().hosting == Hosting::Service
}

/// Tries all of them until one is up, or `patience` has run out.
async fn wait_for_any(targets: &[Target], patience: Duration) -> Result<Vec<Outcome>> {
    let deadline = Instant::now() + patience;
    let mut has_waited = false;
    loop {
        let outcomes = join_all(targets.iter().map(Target::connect)).await;
        let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        if let Some(error) = errors.iter().find(|error| !may_pass(error)) {
            return Err(plain(error));
        }
        let time_left = deadline.saturating_duration_since(Instant::now());
        if errors.len() < outcomes.len() || time_left.is_zero() {
            return Ok(outcomes);
        }
        if !has_waited {
            tracing::warn!("waiting up to {patience:?} for a server: {}", printable(&errors[0].message));
            has_waited = true;
        }
        let asked = errors.iter().filter_map(|error| error.retry_after).max().unwrap_or_default();
        sleep(asked.max(RETRY_INTERVAL).min(time_left)).await;
    }
}

/// A server that is starting refuses connections or answers 503, and a proxy in front of it answers 502.
fn may_pass(error: &Error) -> bool {
    match error.kind {
        ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::Stalled => true,
        ErrorKind::Broken => error.status != Some(200),
        _ => false,
    }
}

impl Target {
    async fn connect(&self) -> Outcome {
        let mut connection = self.connector.connect(self.endpoint.clone()).await;
        let is_misfit = connection.as_ref().is_err_and(|error| error.kind == ErrorKind::Misconfigured);
        if is_misfit && self.is_beside_service && self.connector.served_model.is_some() {
            let mut for_its_own_model = Connector::clone(&self.connector);
            for_its_own_model.served_model = None;
            connection = for_its_own_model.connect(self.endpoint.clone()).await;
        }
        connection.map(Arc::new)
    }

    /// A server that is taken up whenever it answers, as long as it serves what the `others` do.
    fn into_replica(self, others: Arc<[Arc<Connection>]>) -> Replica {
        Replica::new(move || {
            let target = self.clone();
            let others = Arc::clone(&others);
            async move {
                let connection = target.connect().await?;
                check_same_model(&connection, &others)?;
                Ok(connection)
            }
        })
    }
}

fn check_same_model(connection: &Connection, others: &[Arc<Connection>]) -> Result<(), Error> {
    if connection.model().is_none() {
        return Err(Error::new(
            ErrorKind::Misconfigured,
            "a run holds one model's turns; name it with --served-model",
        ));
    }
    let Some(other) = others.iter().find(|other| serve_different_models(connection, other)) else {
        return Ok(());
    };
    let message = format!(
        "the upstreams serve different models, {:?} and {:?}; give servers of one",
        name_of(other),
        name_of(connection)
    );
    Err(Error::new(ErrorKind::Misconfigured, message))
}

/// Replicas must agree in name. A service has names of its own, so only its list can show that a model is another.
fn serve_different_models(one: &Connection, other: &Connection) -> bool {
    if one.model().is_none() || other.model().is_none() {
        return false;
    }
    if !is_service(one) && !is_service(other) {
        return name_of(one) != name_of(other);
    }
    lists_as_another(one, other) || lists_as_another(other, one)
}

/// Whether `service` lists the model of `other`, but not as the one that it is asked for.
fn lists_as_another(service: &Connection, other: &Connection) -> bool {
    let Some(server) = service.server().filter(|_| is_service(service)) else { return false };
    let names = names_of(other);
    let is_among_names = |name: &str| names.iter().any(|other| other.eq_ignore_ascii_case(name));
    // OpenRouter's routing suffixes, such as `:nitro`, name no other model.
    let asked = name_of(service).split(':').next().unwrap_or_default();
    let is_asked = is_among_names(asked) || names_of(service).iter().any(|name| is_among_names(name));
    !is_asked && server.models.iter().any(|listed| is_among_names(&listed.name))
}

fn is_service(connection: &Connection) -> bool {
    connection.server().is_some_and(|server| is_hosted(&server.dialect))
}

fn name_of(connection: &Connection) -> &str {
    connection.model().map(|model| model.name()).unwrap_or_default()
}

/// The served model's name, and its hub id if the server gives that.
fn names_of(connection: &Connection) -> Vec<String> {
    let Some(listed) = connection.model().map(|model| model.listed()) else { return Vec::new() };
    // A path may lead to any model, and an adapter has its base's source.
    let hub_id =
        listed.source.iter().filter(|id| listed.base.is_none() && id.contains('/') && hub::is_hub_id(id));
    [&listed.name].into_iter().chain(hub_id).cloned().collect()
}
