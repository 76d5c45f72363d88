//! From ready to stopped: signals, the drain, and what a service manager is told.

use std::{future, io, net::SocketAddr, time::Duration};

use sd_notify::NotifyState;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
    time::sleep,
};

use crate::SUCCESS;

/// The status that a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;
/// What systemd is asked to allow after the drain, for a capture to reach the disk.
const TIME_TO_EXIT: Duration = Duration::from_secs(30);

pub(super) struct Lifecycle {
    pub(super) address: SocketAddr,
    pub(super) drain_timeout: Duration,
    /// Whether Ctrl-C must leave time to write something. Otherwise it kills the program as it does any other.
    pub(super) has_unsaved_work: bool,
}

impl Lifecycle {
    /// Runs the server that `serve` makes, which must drain once its argument resolves. Gives the exit status.
    pub(super) async fn run<F>(self, serve: impl FnOnce(oneshot::Receiver<()>) -> F) -> io::Result<u8>
    where
        F: Future<Output = io::Result<()>>,
    {
        let terminate = signal(SignalKind::terminate())?;
        let interrupt = self.has_unsaved_work.then(|| signal(SignalKind::interrupt())).transpose()?;
        let interrupted = async {
            let Some(mut interrupt) = interrupt else { return future::pending().await };
            interrupt.recv().await
        };
        tracing::info!("listening on http://{}", self.address);
        notify(&[NotifyState::Ready]);
        let (drain, draining) = oneshot::channel();
        tokio::select! {
            served = serve(draining) => served.map(|()| SUCCESS),
            () = self.drain_when_told(terminate, drain) => Ok(SUCCESS),
            _ = interrupted => Ok(INTERRUPTED),
        }
    }

    /// Starts the drain at SIGTERM, and resolves when it has had its time, or at a second SIGTERM.
    async fn drain_when_told(&self, mut terminate: Signal, drain: oneshot::Sender<()>) {
        terminate.recv().await;
        let limit = self.drain_timeout;
        let allowance = (limit + TIME_TO_EXIT).as_micros().try_into().unwrap_or(u32::MAX);
        notify(&[NotifyState::Stopping, NotifyState::ExtendTimeoutUsec(allowance)]);
        tracing::info!("stopping once the turns in progress have ended, within {limit:?}");
        _ = drain.send(());
        tokio::select! {
            () = sleep(limit) => tracing::warn!("cutting off the open requests; --drain-timeout gives them longer"),
            _ = terminate.recv() => tracing::warn!("cutting off the open requests, at a second SIGTERM"),
        }
    }
}

/// Does nothing unless systemd started us.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot reach the service manager at NOTIFY_SOCKET: {error}");
    }
}
