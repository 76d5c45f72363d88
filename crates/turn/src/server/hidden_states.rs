//! A model's hidden states, from the servers that can be launched to return them.

use std::path::PathBuf;

use futures_util::future::BoxFuture;

use super::{Dialect, Server};
use crate::{Endpoint, Error};

/// The states of one prompt.
#[derive(Clone, Debug)]
pub enum HiddenStates {
    /// For each token, the states of all layers that were asked for, one after another.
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

    /// `None` if the reply has no states.
    fn fetch<'a>(
        &self,
        endpoint: &'a Endpoint,
        model: &'a str,
        ids: &'a [u32],
    ) -> BoxFuture<'a, Result<Option<HiddenStates>, Error>>;
}

impl Dialect {
    /// How to launch such a server to return the inputs of these layers, or `None` if it cannot.
    pub fn hidden_states_advice(self, layers: &[usize]) -> Option<String> {
        Some(self.0.hidden_states()?.launch_advice(layers))
    }
}

impl Server {
    /// Has the model read `ids`. `None` if the server was not launched to return their states, or cannot be.
    pub async fn hidden_states(&self, model: &str, ids: &[u32]) -> Result<Option<HiddenStates>, Error> {
        match self.dialect.0.hidden_states() {
            Some(api) => api.fetch(&self.endpoint, model, ids).await,
            None => Ok(None),
        }
    }
}
