//! A model's hidden states, from the servers that can be launched to return them.

use std::path::PathBuf;

use futures_util::future::BoxFuture;

use super::{Dialect, Server};
use crate::{Endpoint, Error};

/// A prompt whose states are wanted.
#[derive(Clone, Copy, Debug)]
pub struct StatesRequest<'a> {
    /// The server's name for the model.
    pub model: &'a str,
    /// The prompt.
    pub ids: &'a [u32],
    /// The states before this position are not needed.
    pub start: usize,
    /// A server that returns no states for a cached prefix shares its cache only among requests with the same salt.
    pub cache_salt: u64,
}

/// The states of one prompt.
#[derive(Clone, Debug)]
pub enum HiddenStates {
    /// For each token after those that were cached, the states of all layers that were asked for, in a row.
    Rows(Vec<Vec<f32>>),
    /// A safetensors file on storage that the server shares.
    File {
        /// Where it will be.
        path: PathBuf,
        /// The server answers before it has written the file, and holds a lock on this one until then.
        lock: PathBuf,
    },
}

/// What the module of such a server supplies.
pub(crate) trait HiddenStatesApi: Sync {
    /// How to launch it to return the inputs of these layers, as a sentence without its full stop.
    fn launch_advice(&self, layers: &[usize]) -> String;

    /// Whether it returns no states for the tokens that it finds in its prefix cache.
    fn skips_cached_prefix(&self) -> bool;

    /// `None` if the reply has no states.
    fn fetch<'a>(
        &self,
        endpoint: &'a Endpoint,
        request: StatesRequest<'a>,
    ) -> BoxFuture<'a, Result<Option<HiddenStates>, Error>>;
}

impl Dialect {
    /// How to launch such a server to return the inputs of these layers, or `None` if it cannot.
    pub fn hidden_states_advice(self, layers: &[usize]) -> Option<String> {
        Some(self.0.hidden_states()?.launch_advice(layers))
    }

    /// Whether such a server returns no states for the tokens that it finds in its prefix cache.
    pub fn hidden_states_skip_cached_prefix(self) -> bool {
        self.0.hidden_states().is_some_and(HiddenStatesApi::skips_cached_prefix)
    }
}

impl Server {
    /// Has the model read a prompt. `None` if the server was not launched to return its states, or cannot be.
    pub async fn hidden_states(&self, request: StatesRequest<'_>) -> Result<Option<HiddenStates>, Error> {
        match self.dialect.0.hidden_states() {
            Some(api) => api.fetch(&self.endpoint, request).await,
            None => Ok(None),
        }
    }
}
