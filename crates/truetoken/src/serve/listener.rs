//! The gateway's port, with room for all the clients that it may serve.

use std::{io, net::SocketAddr};

use tokio::net::{self, TcpListener, TcpSocket};
use truetoken_gateway::MAX_TURNS;

/// A turn has a connection to its client and one to the upstream.
const FILES_NEEDED: u64 = 2 * MAX_TURNS as u64 + 256;
/// Idle connections count too.
const FILES_WANTED: u64 = 65_536;

/// Listens on the first of the host's addresses that will do.
pub(super) async fn bind(host: &str, port: u16) -> io::Result<TcpListener> {
    raise_file_limit();
    let mut outcome = Err(io::Error::other("the host has no address"));
    for address in net::lookup_host((host, port)).await? {
        outcome = outcome.or_else(|_| listen(address));
    }
    outcome
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // Past the usual queue of 128, clients that connect together are dropped, and try again a second later.
    socket.listen(MAX_TURNS as u32)
}

/// Shells and systemd start a program with a soft limit of 1,024, and leave it to ask for more.
fn raise_file_limit() {
    match rlimit::increase_nofile_limit(FILES_WANTED) {
        Ok(FILES_NEEDED..) => {}
        Ok(limit) => tracing::warn!(
            "only {limit} files may be open, and {MAX_TURNS} turns at once need {FILES_NEEDED}; \
             raise the hard limit with `ulimit -Hn` or LimitNOFILE"
        ),
        Err(error) => tracing::warn!("cannot raise the limit on open files: {error}"),
    }
}
