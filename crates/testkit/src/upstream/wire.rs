//! The server's side of a connection, which a script can break at any byte, headers and framing included.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};

use super::Damage;

/// The damage that a connection is to suffer, if any.
#[derive(Clone, Default)]
pub(super) struct PlannedDamage(Arc<Mutex<Option<Countdown>>>);

struct Countdown {
    bytes_left: usize,
    damage: Damage,
}

impl PlannedDamage {
    pub(super) fn set(&self, after_bytes: usize, damage: Damage) {
        *self.0.lock().expect("a sound lock") = Some(Countdown { bytes_left: after_bytes, damage });
    }

    pub(super) fn clear(&self) {
        *self.0.lock().expect("a sound lock") = None;
    }
}

impl Connected<IncomingStream<'_, BreakableListener>> for PlannedDamage {
    fn connect_info(incoming: IncomingStream<'_, BreakableListener>) -> Self {
        incoming.io().planned.clone()
    }
}

pub(super) struct BreakableListener(pub(super) TcpListener);

impl Listener for BreakableListener {
    type Io = BreakableStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (BreakableStream, SocketAddr) {
        let (stream, address) = Listener::accept(&mut self.0).await;
        _ = stream.set_nodelay(true);
        (BreakableStream { stream, planned: PlannedDamage::default() }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

pub(super) struct BreakableStream {
    stream: TcpStream,
    planned: PlannedDamage,
}

impl AsyncRead for BreakableStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for BreakableStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, planned } = self.get_mut();
        let mut plan = planned.0.lock().expect("a sound lock");
        let Some(Countdown { bytes_left, damage }) = &mut *plan else {
            return Pin::new(stream).poll_write(context, bytes);
        };
        if *bytes_left > 0 {
            let allowed = &bytes[..bytes.len().min(*bytes_left)];
            let written = ready!(Pin::new(stream).poll_write(context, allowed))?;
            *bytes_left -= written;
            return Poll::Ready(Ok(written));
        }
        if *damage == Damage::Silence {
            return Poll::Ready(Ok(bytes.len()));
        }
        if *damage == Damage::Reset {
            stream.set_zero_linger()?;
        }
        Poll::Ready(Err(io::Error::other("scripted damage")))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
