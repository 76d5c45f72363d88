//! `serve --capture`: records turns once the model behind the gateway is known, and never holds the gateway up.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use tokio::{
    sync::oneshot,
    task::AbortHandle,
    time::{sleep, timeout},
};
use truetoken_dataset::{Capture, LiveTurn, Model, ModelSlot};
use truetoken_gateway::Observer;

/// How long a connection waits for the model's files. After that it serves, and its turns wait for them instead.
const HEAD_START: Duration = Duration::from_secs(2);
/// The pause before the files are sought again. It doubles, up to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// Records nothing unless it was given a folder. Clones share the capture.
#[derive(Clone)]
pub(crate) struct Recorder {
    capture: Option<Arc<Capture>>,
    /// The task that seeks the files of the latest connection's model.
    search: Arc<Mutex<Option<AbortHandle>>>,
}

impl Recorder {
    pub(crate) fn new(folder: Option<PathBuf>, max_disk: Option<u64>) -> Self {
        let capture = folder.map(|folder| Arc::new(Capture::start(folder, max_disk)));
        Self { capture, search: Arc::default() }
    }

    pub(crate) fn observer(&self) -> Option<Observer> {
        let capture = self.capture.clone()?;
        Some(Box::new(move |turn| {
            capture.record(LiveTurn {
                request_id: turn.request_id,
                caller: turn.key_name,
                conversation: turn.conversation,
                outcome: turn.outcome,
            });
        }))
    }

    /// How many turns were served and not recorded, for any reason.
    pub(crate) fn unrecorded_turns(&self) -> u64 {
        self.capture.as_ref().map_or(0, |capture| capture.unrecorded_turns())
    }

    /// Takes the turns from now on for those of the model that `find_model` gives. Call it at each connection.
    ///
    /// `find_model` is called only if there is a folder, and again until it succeeds.
    pub(crate) async fn open<F>(&self, find_model: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = Result<Model>> + Send + 'static,
    {
        let Some(capture) = &self.capture else { return };
        let (report_tried, tried) = oneshot::channel();
        let search = tokio::spawn(seek(find_model, capture.expect_model(), report_tried));
        if let Some(earlier) = self.search.lock().expect("no holder panics").replace(search.abort_handle()) {
            earlier.abort();
        }
        _ = timeout(HEAD_START, tried).await;
    }
}

async fn seek<F>(find_model: impl Fn() -> F, slot: ModelSlot, report_tried: oneshot::Sender<()>)
where
    F: Future<Output = Result<Model>>,
{
    let mut report_tried = Some(report_tried);
    let mut pause = FIRST_PAUSE;
    loop {
        let error = match find_model().await {
            Ok(model) => return slot.fill(model),
            Err(error) => format!("{error:#}"),
        };
        slot.fail(&error);
        if let Some(report_tried) = report_tried.take() {
            tracing::warn!("serving without capture for now: {error}");
            _ = report_tried.send(());
        }
        sleep(pause).await;
        pause = MAX_PAUSE.min(2 * pause);
    }
}
