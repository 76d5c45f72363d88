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

/// How many more bytes a connection carries, and what becomes of it then.
#[derive(Clone, Default)]
pub(super) struct Fuse(Arc<Mutex<Option<(usize, Damage)>>>);

impl Fuse {
    pub(super) fn set(&self, plan: Option<(usize, Damage)>) {
        *self.0.lock().expect("a sound lock") = plan;
    }
}

impl Connected<IncomingStream<'_, Wires>> for Fuse {
    fn connect_info(incoming: IncomingStream<'_, Wires>) -> Self {
        incoming.io().fuse.clone()
    }
}

pub(super) struct Wires(pub(super) TcpListener);

impl Listener for Wires {
    type Io = Wire;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Wire, SocketAddr) {
        let (stream, address) = Listener::accept(&mut self.0).await;
        _ = stream.set_nodelay(true);
        (Wire { stream, fuse: Fuse::default() }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

pub(super) struct Wire {
    stream: TcpStream,
    fuse: Fuse,
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, fuse } = self.get_mut();
        Poll::Ready(match &mut *fuse.0.lock().expect("a sound lock") {
            None => ready!(Pin::new(stream).poll_write(context, bytes)),
            Some((0, Damage::Silence)) => Ok(bytes.len()),
            Some((0, damage)) => {
                if *damage == Damage::Reset {
                    stream.set_zero_linger()?;
                }
                Err(io::Error::other("scripted damage"))
            }
            Some((left, _)) => ready!(Pin::new(stream).poll_write(context, &bytes[..bytes.len().min(*left)]))
                .inspect(|written| *left -= written),
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
