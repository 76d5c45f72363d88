//! `serve --capture`: a run that opens once the model behind the gateway is known.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result};
use truetoken_dataset::{Capture, Model};
use truetoken_gateway::Observer;
use truetoken_turn::{Error, ErrorKind};

/// Records nothing unless it was given a folder. Clones share the run.
#[derive(Clone)]
pub(crate) struct Recorder {
    folder: Option<PathBuf>,
    capture: Arc<OnceLock<Capture>>,
}

impl Recorder {
    pub(crate) fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, capture: Arc::default() }
    }

    pub(crate) fn observer(&self) -> Option<Observer> {
        let capture = self.folder.as_ref().map(|_| Arc::clone(&self.capture))?;
        Some(Box::new(move |record| capture.get().into_iter().for_each(|capture| capture.record(record))))
    }

    /// Opens the run for `model`, which is awaited only if there is a run to open.
    pub(crate) async fn open(&self, model: impl Future<Output = Result<Model>>) -> Result<(), Error> {
        let Some(folder) = self.folder.as_ref().filter(|_| self.capture.get().is_none()) else {
            return Ok(());
        };
        let started =
            model.await.and_then(|model| Ok(Capture::start(folder, model)?)).context("cannot capture");
        let capture = started.map_err(|error| Error::new(ErrorKind::Misconfigured, format!("{error:#}")))?;
        self.capture.get_or_init(|| capture);
        tracing::info!("capturing every turn, prompts included, in {}", folder.display());
        Ok(())
    }
}
