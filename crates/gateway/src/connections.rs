//! Accepts connections, and closes those whose client has stopped: before its request, or while it reads the reply.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{Sleep, sleep},
};

/// Well above the limit on turns, so that there is room to refuse one and to answer `/health`.
const MAX_CONNECTIONS: u32 = 16_384;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// Serves until `shutdown`, and then until the requests in progress have ended. `client_timeout` is how long a client
/// may take over a request's headers, leave its connection idle, or take nothing of its reply.
pub(crate) async fn serve(
    mut listener: TcpListener,
    router: Router,
    client_timeout: Duration,
    shutdown: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_header_size(MAX_HEADER_BYTES);
    // Otherwise each request would build the routes anew.
    let service = TowerToHyperService::new(router.with_state(()));
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let closing = watch::Sender::new(());
    let accept = async {
        while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
            let (stream, _) = Listener::accept(&mut listener).await;
            // A stream is many small writes, which Nagle's algorithm would delay.
            _ = stream.set_nodelay(true);
            let client = TokioIo::new(ClientStream { stream, client_timeout, write_deadline: None });
            let connection = http.serve_connection(client, service.clone());
            let mut closing = closing.subscribe();
            tokio::spawn(async move {
                let mut connection = pin!(connection);
                tokio::select! {
                    biased;
                    _ = &mut connection => {}
                    _ = closing.changed() => {
                        connection.as_mut().graceful_shutdown();
                        _ = connection.await;
                    }
                }
                drop(slot);
            });
        }
    };
    tokio::select! {
        () = accept => {}
        () = shutdown => {}
    }
    drop(listener);
    // This tells each connection to close after its request in progress.
    drop(closing);
    _ = slots.acquire_many(MAX_CONNECTIONS).await;
}

/// A connection whose writes fail once they have been blocked too long. A client that stops reading would otherwise
/// keep its turn, and the upstream's memory for it, for ever.
struct ClientStream {
    stream: TcpStream,
    client_timeout: Duration,
    write_deadline: Option<Pin<Box<Sleep>>>,
}

impl ClientStream {
    fn fail_if_blocked_too_long(
        &mut self,
        context: &mut Context<'_>,
        write: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if write.is_ready() {
            self.write_deadline = None;
            return write;
        }
        let deadline = self.write_deadline.get_or_insert_with(|| Box::pin(sleep(self.client_timeout)));
        ready!(deadline.as_mut().poll(context));
        tracing::info!("hanging up on a client that has read nothing for {:?}", self.client_timeout);
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.fail_if_blocked_too_long(context, write)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.fail_if_blocked_too_long(context, write)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
