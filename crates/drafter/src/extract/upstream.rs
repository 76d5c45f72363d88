//! Hidden states from a server, checked to be those that were asked for.

use std::{
    fmt::Display,
    fs::{self, File},
    path::Path,
};

use truetoken_turn::{Dialect, HiddenStates, Server};

use super::Wanted;
use crate::{
    Error,
    error::Result,
    states::{IDS, SLOTS, STATES},
    tensors::TensorFile,
};

/// Refuses a kind of server that cannot return states, and names one that can.
pub(super) fn check(server: &Server, wanted: &Wanted) -> Result<()> {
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

/// The request for one row's states.
pub(super) struct StatesRequest<'a> {
    pub(super) server: &'a Server,
    pub(super) model: &'a str,
    pub(super) ids: &'a [u32],
    pub(super) wanted: &'a Wanted,
}

impl StatesRequest<'_> {
    pub(super) async fn send(&self) -> Result<Vec<f32>> {
        match self.server.hidden_states(self.model, self.ids).await {
            Ok(Some(HiddenStates::Rows(rows))) => self.join_rows(&rows),
            Ok(Some(HiddenStates::File { path, lock })) => self.await_file(&path, &lock).await,
            Ok(None) => Err(self.unusable("its reply has none")),
            Err(error) if error.status.is_some() => Err(self.unusable(error)),
            Err(error) => Err(error.into()),
        }
    }

    fn join_rows(&self, rows: &[Vec<f32>]) -> Result<Vec<f32>> {
        let width = SLOTS * self.wanted.hidden;
        if let Some(row) = rows.iter().find(|row| row.len() != width) {
            return Err(
                self.unusable(format!("a token has {} numbers, not the {width} of four states", row.len()))
            );
        }
        if rows.len() != self.ids.len() {
            return Err(self.unusable(format!(
                "they cover {} of the row's {} tokens",
                rows.len(),
                self.ids.len()
            )));
        }
        Ok(rows.concat())
    }

    async fn await_file(&self, path: &Path, lock: &Path) -> Result<Vec<f32>> {
        if let Ok(file) = File::open(lock) {
            let waited = tokio::task::spawn_blocking(move || file.lock_shared()).await;
            waited.expect("waiting cannot panic").map_err(|error| Error::read(lock, error))?;
        }
        if !path.is_file() && lock.exists() {
            let server = self.server.dialect.title();
            return Err(Error::Refused(format!(
                "{server} failed before it wrote {path:?}; its log says why"
            )));
        }
        if !path.is_file() {
            return Err(self.unusable(format!(
                "{path:?} is not on this machine, which must see the folder at that path"
            )));
        }
        let states = self.take_file(path)?;
        _ = fs::remove_file(lock);
        Ok(states)
    }

    /// Reads the file and deletes it, but only once its ids show that it is ours.
    fn take_file(&self, path: &Path) -> Result<Vec<f32>> {
        let file = TensorFile::open(path, "check the server's disk and dtype, and run it again to resume")?;
        if !file.require(IDS)?.equals(self.ids)? {
            return Err(self.unusable("its file holds other tokens than the row"));
        }
        if let Err(error) = fs::remove_file(path) {
            tracing::warn!("cannot delete {path:?}, so it takes room until you do: {error}");
        }
        let states = file.require(STATES)?;
        let found = states.shape();
        let expected = [self.ids.len(), SLOTS, self.wanted.hidden];
        if found != expected {
            return Err(self.unusable(format!("they have shape {found:?}, not {expected:?}")));
        }
        Ok(states.floats()?)
    }

    fn unusable(&self, problem: impl Display) -> Error {
        let dialect = self.server.dialect;
        let advice = dialect.hidden_states_advice(&self.wanted.slots).unwrap_or_default();
        Error::Refused(format!("{} gave no usable states: {problem}. {advice}", dialect.title()))
    }
}
