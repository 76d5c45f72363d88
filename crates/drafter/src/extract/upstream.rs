//! Hidden states from a server, checked to be of the tokens and the shape that were asked for.

use std::{
    fmt::Display,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    path::Path,
};

use truetoken_turn::{Dialect, ErrorKind, HiddenStates, Server, StatesRequest};

use super::{
    Returned, Wanted,
    retry::{retries_after, retrying},
};
use crate::{
    Error,
    error::Result,
    states::{IDS, MIN_SHARED_TOKENS, SLOTS, STATES},
    tensors::TensorFile,
};

/// Refuses a kind of server that cannot return states, and names one that can.
pub(super) fn check_dialect(server: &Server, wanted: &Wanted) -> Result<()> {
    if server.dialect.hidden_states_advice(&wanted.slots).is_some() {
        return Ok(());
    }
    let mut message = format!("the upstream ({}) cannot return hidden states", server.dialect);
    for other in Dialect::all() {
        if let Some(advice) = other.hidden_states_advice(&wanted.slots) {
            message += &format!("; use {}. {advice}", other.title());
            break;
        }
    }
    Err(Error::Refused(message))
}

/// An error that gives the flags which the server should have been launched with.
pub(super) fn unusable(server: &Server, wanted: &Wanted, problem: impl Display) -> Error {
    let advice = server.dialect.hidden_states_advice(&wanted.slots).unwrap_or_default();
    Error::Refused(format!("{} gave no usable states: {problem}. {advice}", server.dialect.title()))
}

/// The requests for one row's states.
pub(super) struct RowRequests<'a> {
    wanted: &'a Wanted,
    cache_salt: u64,
}

impl<'a> RowRequests<'a> {
    /// Rows share a server's cache only if they share stored states, or it would skip tokens that we need.
    pub(super) fn new(wanted: &'a Wanted, ids: &[u32], cache_salts: &RandomState) -> Self {
        Self { wanted, cache_salt: cache_salts.hash_one(&ids[..ids.len().min(MIN_SHARED_TOKENS)]) }
    }

    /// The states of `ids` from `start` on, at least.
    pub(super) async fn send(
        &mut self,
        server: &Server,
        model: &str,
        ids: &[u32],
        start: usize,
    ) -> Result<Returned> {
        let mut reply = self.fetch(server, model, ids, start).await?;
        // The server has cached more than we stored, as when its reply to an earlier try was lost.
        if matches!(&reply, HiddenStates::Rows(rows) if start + rows.len() < ids.len()) {
            self.cache_salt = RandomState::new().hash_one(self.cache_salt);
            reply = self.fetch(server, model, ids, start).await?;
        }
        match reply {
            HiddenStates::Rows(rows) => self.join_rows(server, &rows, ids, start),
            HiddenStates::File { path, lock } => {
                self.await_file(server, &path, &lock).await?;
                let file = self.take_file(server, &path, ids)?;
                _ = fs::remove_file(lock);
                Ok(Returned::File(file))
            }
        }
    }

    async fn fetch(&self, server: &Server, model: &str, ids: &[u32], start: usize) -> Result<HiddenStates> {
        let request = StatesRequest { model, ids, start, cache_salt: self.cache_salt };
        match retrying(|| server.hidden_states(request), retries_after).await {
            Ok(Some(states)) => Ok(states),
            Ok(None) => Err(unusable(server, self.wanted, "its reply has none")),
            Err(error) => Err(match error.kind {
                ErrorKind::ContextOverflow => Error::Refused(format!(
                    "the upstream has no room for {} tokens of a row; raise its context, or give --max-length",
                    ids.len()
                )),
                ErrorKind::Refused | ErrorKind::Broken if error.status.is_some() => {
                    unusable(server, self.wanted, error)
                }
                _ => error.into(),
            }),
        }
    }

    fn join_rows(&self, server: &Server, rows: &[Vec<f32>], ids: &[u32], start: usize) -> Result<Returned> {
        let width = SLOTS * self.wanted.hidden;
        if let Some(row) = rows.iter().find(|row| row.len() != width) {
            let problem = format!("a token has {} numbers, not the {width} of four states", row.len());
            return Err(unusable(server, self.wanted, problem));
        }
        match ids.len().checked_sub(rows.len()) {
            Some(first) if first <= start => Ok(Returned::Values { start: first, values: rows.concat() }),
            _ => {
                let problem =
                    format!("they cover {} of the {} tokens asked for", rows.len(), ids.len() - start);
                Err(unusable(server, self.wanted, problem))
            }
        }
    }

    async fn await_file(&self, server: &Server, path: &Path, lock: &Path) -> Result<()> {
        if let Ok(file) = File::open(lock) {
            let waited = tokio::task::spawn_blocking(move || file.lock_shared()).await;
            waited.expect("waiting cannot panic").map_err(|error| Error::read(lock, error))?;
        }
        if path.is_file() {
            Ok(())
        } else if lock.exists() {
            let server = server.dialect.title();
            Err(Error::Refused(format!("{server} failed before it wrote {path:?}; its log says why")))
        } else {
            let problem = format!("{path:?} is not on this machine, which must see the folder at that path");
            Err(unusable(server, self.wanted, problem))
        }
    }

    /// Maps the file and deletes it, but only once its ids show that it is ours.
    fn take_file(&self, server: &Server, path: &Path, ids: &[u32]) -> Result<TensorFile> {
        let file = TensorFile::open(path, "check the server's disk and dtype, and run it again to resume")?;
        if !file.require(IDS)?.equals(ids)? {
            return Err(unusable(server, self.wanted, "its file holds other tokens than the row"));
        }
        if let Err(error) = fs::remove_file(path) {
            tracing::warn!("cannot delete {path:?}, so it takes room until you do: {error}");
        }
        let found = file.require(STATES)?.shape().to_vec();
        let expected = [ids.len(), SLOTS, self.wanted.hidden];
        if found != expected {
            return Err(unusable(
                server,
                self.wanted,
                format!("they have shape {found:?}, not {expected:?}"),
            ));
        }
        Ok(file)
    }
}
