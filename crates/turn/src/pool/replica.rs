//! The hold on one server, which may be absent at the start and may restart at any time.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use super::connection::{Change, Connection};
use crate::{Error, ErrorKind, Hosting};

/// A server of one's own that has been silent for this long may have restarted with another model.
const QUICKEST_RESTART: Duration = Duration::from_secs(2);
/// One that is busy can still load an adapter.
const LONGEST_UNCHECKED: Duration = Duration::from_secs(10);

type Connect = dyn Fn() -> BoxFuture<'static, Result<Arc<Connection>, Error>> + Send + Sync;
type Connecting = Shared<BoxFuture<'static, Result<Arc<Connection>, Error>>>;

/// One server, connected to whenever it is needed and has been away.
pub struct Replica {
    /// Absent where the connection can never change.
    connect: Option<Box<Connect>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last connection that was made.
    connection: Option<Arc<Connection>>,
    /// Whether the server answered when it was last asked. Unless it did, turns wait for a new connection.
    is_up: bool,
    /// The try in progress, which all who need a connection wait for together.
    connecting: Option<Connecting>,
    last_error: Option<ErrorKind>,
    is_checking: bool,
    /// Whether an error has hinted that the server is no longer what it was.
    is_suspect: bool,
    checked_at: Option<Instant>,
    answered_at: Option<Instant>,
}

impl Replica {
    /// `connect` is called when a connection is first needed, and again whenever the server has been replaced.
    pub fn new<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Arc<Connection>, Error>> + Send + 'static,
    {
        Self { connect: Some(Box::new(move || connect().boxed())), state: Mutex::default() }
    }

    /// A replica that keeps this connection whatever happens.
    pub fn fixed(connection: impl Into<Arc<Connection>>) -> Self {
        Self { connect: None, state: Mutex::default() }.starting_with(connection.into())
    }

    /// This replica, with its first connection already made.
    pub fn starting_with(self, connection: Arc<Connection>) -> Self {
        self.state().connected(connection);
        self
    }

    pub(super) fn is_up(&self) -> bool {
        self.state().is_up
    }

    /// The connection. While the server is up, no one waits for the check that it is still the same.
    pub(super) async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>, Error> {
        let connecting = {
            let mut state = self.state();
            match state.connection.clone() {
                Some(connection) if self.connect.is_none() => return Ok(connection),
                Some(connection) if state.is_up => {
                    if state.is_check_due(&connection) {
                        state.is_checking = true;
                        tokio::spawn(Arc::clone(self).check(Arc::clone(&connection)));
                    }
                    return Ok(connection);
                }
                last => state.connecting.get_or_insert_with(|| self.start_connecting(last)).clone(),
            }
        };
        connecting.await
    }

    /// Takes note of how a request to the server went.
    pub(super) fn observe(&self, error: Option<&Error>) {
        let mut state = self.state();
        match error {
            None => {
                state.is_up |= state.connection.is_some() && state.connecting.is_none();
                state.answered_at = Some(Instant::now());
            }
            Some(error) if error.kind == ErrorKind::Unavailable => state.is_up = false,
            Some(error) => {
                let kinds = [ErrorKind::Broken, ErrorKind::ContextOverflow];
                state.is_suspect |= kinds.contains(&error.kind) || error.status == Some(404);
            }
        }
    }

    fn start_connecting(self: &Arc<Self>, last: Option<Arc<Connection>>) -> Connecting {
        let replica = Arc::clone(self);
        let connecting = async move {
            let outcome = replica.reconnect(last).await;
            replica.finish_connecting(&outcome);
            outcome
        };
        let connecting = connecting.boxed().shared();
        // It may be fetching a tokenizer, and must go on if the client that began it leaves.
        tokio::spawn(connecting.clone());
        connecting
    }

    async fn reconnect(&self, last: Option<Arc<Connection>>) -> Result<Arc<Connection>, Error> {
        if let Some(last) = last {
            if hosting(&last) == Hosting::Service {
                return Ok(last);
            }
            match last.look_for_change().await {
                Ok(Change::Details(updated)) => return Ok(updated.into()),
                Ok(Change::Replaced) => self.state().connection = None,
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                // A list that is broken says nothing against the model.
                Ok(Change::None) | Err(_) => return Ok(last),
            }
        }
        let connect =
            self.connect.as_ref().ok_or_else(|| Error::misconfigured("there is no server to connect to"))?;
        connect().await
    }

    fn finish_connecting(&self, outcome: &Result<Arc<Connection>, Error>) {
        let mut state = self.state();
        state.connecting = None;
        match outcome {
            Ok(connection) => state.connected(Arc::clone(connection)),
            // No prompt has been sent, so the server's words are safe to log.
            Err(error) if state.last_error.replace(error.kind) != Some(error.kind) => {
                tracing::warn!("not connected: {error}");
            }
            Err(_) => {}
        }
    }

    async fn check(self: Arc<Self>, connection: Arc<Connection>) {
        let change = connection.look_for_change().await;
        let mut state = self.state();
        state.is_checking = false;
        state.is_suspect = false;
        state.checked_at = Some(Instant::now());
        if !state.connection.as_ref().is_some_and(|current| Arc::ptr_eq(current, &connection)) {
            return;
        }
        match change {
            Ok(Change::Details(updated)) => state.connection = Some(updated.into()),
            Ok(Change::Replaced) => {
                state.connection = None;
                state.is_up = false;
                state.connecting.get_or_insert_with(|| self.start_connecting(None));
            }
            // If the server is down, a turn will find that out for itself.
            Ok(Change::None) | Err(_) => {}
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn connected(&mut self, connection: Arc<Connection>) {
        self.connection = Some(connection);
        self.is_up = true;
        self.is_suspect = false;
        self.last_error = None;
        self.checked_at = Some(Instant::now());
    }

    fn is_check_due(&self, connection: &Connection) -> bool {
        if self.is_checking {
            return false;
        }
        let unchecked = self.checked_at.map_or(Duration::MAX, |at| at.elapsed());
        let silent = self.answered_at.map_or(Duration::MAX, |at| at.elapsed()).min(unchecked);
        match hosting(connection) {
            Hosting::Service => false,
            Hosting::Unknown => self.is_suspect,
            Hosting::Own => self.is_suspect || silent > QUICKEST_RESTART || unchecked > LONGEST_UNCHECKED,
        }
    }
}

/// The embedded engine cannot change, any more than a service's address does.
fn hosting(connection: &Connection) -> Hosting {
    connection.server().map_or(Hosting::Service, |server| server.capabilities().hosting)
}
