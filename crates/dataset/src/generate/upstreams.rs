//! The servers that a job asks, which may be of different kinds and need not all be up at its start.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use truetoken_turn::{Affinity, Connection, Driver, ErrorKind, Hosting, Policy, Pool, Replica};

use super::{Routing, Session, Settings, settings::RequestTemplate};
use crate::{Error, Model};

/// How often a server that has not been up yet is tried.
const LATE_SERVER_INTERVAL: Duration = Duration::from_secs(1);

/// One server of a job's model.
pub struct Upstream {
    /// The hold on it.
    pub replica: Replica,
    /// Absent if it is not up yet. It then gets no request until it is.
    pub connection: Option<Arc<Connection>>,
}

pub(super) struct Upstreams {
    pub(super) driver: Driver,
    /// By each server's index in the driver's pool.
    servers: Vec<ServerState>,
    has_given_price: bool,
}

#[derive(Default)]
struct ServerState {
    /// How it is asked, once it has been up.
    template: OnceLock<RequestTemplate>,
    has_been_charged_for: AtomicBool,
}

impl Upstreams {
    /// `None` unless one of them is up.
    pub(super) fn new(
        upstreams: Vec<Upstream>,
        settings: &Settings,
        model: &Model,
    ) -> Result<Option<Self>, Error> {
        if upstreams.iter().all(|upstream| upstream.connection.is_none()) {
            return Ok(None);
        }
        let mut replicas = Vec::new();
        let mut servers = Vec::new();
        for Upstream { replica, connection } in upstreams {
            let mut server = ServerState::default();
            if let Some(connection) = connection {
                server.template = RequestTemplate::new(settings, model, Some(&connection))?.into();
            }
            replicas.push(replica);
            servers.push(server);
        }
        // A row is what the model wrote, so no turn is mended.
        let driver = Driver::new(Pool::new(replicas, settings.concurrency.get()), Policy::without_recovery());
        let upstreams = Self { driver, servers, has_given_price: settings.price.is_some() };

        let may_have_router =
            upstreams.has_late_server() || upstreams.templates().any(RequestTemplate::is_routed);
        if !may_have_router && settings.routing != Routing::default() {
            return Err(Error::Refused(
                "only OpenRouter routes between providers; leave out the routing flags".into(),
            ));
        }
        Ok(Some(upstreams))
    }

    /// `None` for a server that has not been up yet.
    pub(super) fn template(&self, index: usize) -> Option<&RequestTemplate> {
        self.servers[index].template.get()
    }

    /// The template by which costs are foreseen: that of a server that charges, if there is one.
    pub(super) fn costliest_template(&self) -> &RequestTemplate {
        let template =
            self.templates().max_by_key(|template| (template.is_routed(), template.price.is_some()));
        template.expect("one of them is up")
    }

    /// Whether another provider could be asked in the place of one.
    pub(super) fn can_reroute(&self) -> bool {
        self.templates().any(RequestTemplate::can_reroute)
    }

    /// Whether it is the user's own server beside a hosted one, which the budget and the price are then meant for.
    pub(super) fn is_free(&self, index: usize) -> bool {
        let is_own = self.template(index).is_some_and(|template| template.hosting == Hosting::Own);
        let has_hosted = self.templates().any(|template| template.hosting != Hosting::Own);
        is_own && (has_hosted || (self.has_late_server() && !self.has_given_price))
    }

    pub(super) fn has_free_server(&self) -> bool {
        (0..self.servers.len()).any(|index| self.is_free(index))
    }

    /// Notes whether a reply of this server had a known cost, and returns whether any has had one.
    pub(super) fn note_charge(&self, index: usize, has_cost: bool) -> bool {
        self.servers[index].has_been_charged_for.fetch_or(has_cost, Ordering::Relaxed) || has_cost
    }

    fn templates(&self) -> impl Iterator<Item = &RequestTemplate> {
        self.servers.iter().filter_map(|server| server.template.get())
    }

    fn has_late_server(&self) -> bool {
        self.templates().count() < self.servers.len()
    }

    /// The server's connection once it is up, or `None` if it will never do. The replica logs why.
    async fn wait_for(&self, index: usize) -> Option<Arc<Connection>> {
        let lease = self.driver.pool().lease(Affinity::None, |other| other == index)?;
        loop {
            tokio::time::sleep(LATE_SERVER_INTERVAL).await;
            match lease.connection().await {
                Ok(connection) => {
                    lease.observe(None);
                    return Some(connection);
                }
                Err(error) if matches!(error.kind, ErrorKind::Misconfigured | ErrorKind::Unauthorized) => {
                    return None;
                }
                Err(_) => {}
            }
        }
    }
}

impl Session<'_> {
    /// Ends when no server is awaited any more.
    pub(super) async fn take_up_late_servers(&self) {
        let indexes = 0..self.upstreams.servers.len();
        let late = indexes.filter(|&index| self.upstreams.template(index).is_none());
        join_all(late.map(|index| self.take_up(index))).await;
    }

    async fn take_up(&self, index: usize) {
        let Some(connection) = self.upstreams.wait_for(index).await else { return };
        match RequestTemplate::new(&self.job.settings, &self.job.model, Some(&connection)) {
            Ok(template) => {
                _ = self.upstreams.servers[index].template.set(template);
                self.room.notify_waiters();
            }
            Err(error) => tracing::warn!("going on without a server that came late: {error}"),
        }
    }
}
