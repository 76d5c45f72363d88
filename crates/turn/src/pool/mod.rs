//! The servers that a driver runs its turns on.
//!
//! A [`Connector`] settles model, family and mode for one server, and gives a [`Connection`]. A [`Replica`] keeps
//! that up through restarts. A [`Pool`] chooses among replicas of one model; the embedded engine is a pool of one.

mod connect;
mod connection;
mod load;
mod model;
mod replica;
mod template;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::load::Loads;
pub(crate) use self::model::TokenMode;
pub use self::{
    connect::{Connector, FileSource, ModeChoice, ModelFiles, choose_model, retry_while},
    connection::Connection,
    load::Affinity,
    model::Model,
    replica::Replica,
};
use crate::{Error, ErrorKind};

/// Replicas of one model. Clones share them.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    replicas: Vec<Arc<Replica>>,
    loads: Mutex<Loads>,
}

impl Pool {
    /// A pool in which each replica is sent at most `concurrency` turns by [`Pool::lease`], and fewer while it is
    /// overloaded.
    ///
    /// # Panics
    ///
    /// If there is no replica.
    pub fn new(replicas: Vec<Replica>, concurrency: usize) -> Self {
        assert!(!replicas.is_empty(), "a pool needs a replica");
        let loads = Mutex::new(Loads::new(replicas.len(), concurrency));
        Self(Arc::new(Shared { replicas: replicas.into_iter().map(Arc::new).collect(), loads }))
    }

    /// A place at the best replica that has one, among those whose index `is_allowed`.
    pub fn lease(&self, affinity: Affinity, is_allowed: impl Fn(usize) -> bool) -> Option<Lease> {
        let index = self.loads().take(affinity, is_allowed)?;
        Some(self.lease_of(index))
    }

    /// A place at the best replica, however busy it is.
    pub fn lease_any(&self, affinity: Affinity) -> Lease {
        let index = self.loads().take_any(affinity);
        self.lease_of(index)
    }

    /// The connection to the best replica.
    pub async fn connection(&self) -> Result<Arc<Connection>, Error> {
        self.lease_any(Affinity::None).connection().await
    }

    /// The same, if its server could take a request now.
    pub async fn check_health(&self) -> Result<Arc<Connection>, Error> {
        let lease = self.lease_any(Affinity::None);
        let connection = lease.connection().await?;
        let health = connection.check_health().await;
        lease.replica().observe(health.as_ref().err());
        health.map(|()| connection)
    }

    /// Takes note that a request failed which was sent without a [`Lease`]'s turn, such as one that is passed through.
    pub fn observe_failure(&self, error: &Error) {
        self.lease_any(Affinity::None).observe(Some(error));
    }

    /// Whether any replica answered when it was last asked.
    pub fn is_up(&self) -> bool {
        self.0.replicas.iter().any(|replica| replica.is_up())
    }

    fn lease_of(&self, index: usize) -> Lease {
        Lease(Arc::new(Place { pool: self.clone(), index }))
    }

    fn loads(&self) -> MutexGuard<'_, Loads> {
        self.0.loads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<Replica> for Pool {
    fn from(replica: Replica) -> Self {
        Self::new(vec![replica], usize::MAX)
    }
}

impl From<Connection> for Pool {
    fn from(connection: Connection) -> Self {
        Replica::fixed(connection).into()
    }
}

/// A place at one replica, given back when its last clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<Place>);

struct Place {
    pool: Pool,
    index: usize,
}

impl Lease {
    /// The replica's place in its pool.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// The replica's connection, which is made first if there is none.
    pub async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let connection = self.replica().connection().await;
        if connection.is_err() {
            self.0.pool.loads().found_down(self.index());
        }
        connection
    }

    /// Takes note of how a request to the replica went.
    pub fn observe(&self, error: Option<&Error>) {
        self.replica().observe(error);
        let mut loads = self.0.pool.loads();
        match error.map(|error| error.kind) {
            None => loads.answered(self.index()),
            Some(ErrorKind::Overloaded) => loads.overloaded(self.index()),
            Some(ErrorKind::Unavailable | ErrorKind::Stalled) => loads.found_down(self.index()),
            Some(_) => {}
        }
    }

    /// Fails unless the replica could take a request now. If it has other weights, its earlier models learn of that.
    pub(crate) async fn check_again(&self) -> Result<(), Error> {
        let connection = self.connection().await?;
        connection.check_health().await.inspect_err(|error| self.observe(Some(error)))?;
        match connection.look_for_change().await {
            Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
            // A list that is broken says nothing against the model.
            _ => Ok(()),
        }
    }

    fn replica(&self) -> &Arc<Replica> {
        &self.0.pool.0.replicas[self.index()]
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.pool.loads().give_back(self.index);
    }
}
