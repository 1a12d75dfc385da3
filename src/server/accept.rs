//! Takes callers' connections and hands them to the workers, up to the limit.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket};

use super::{Server, connection};
use crate::{proxy::Port, util::memory};

/// Callers wait there while memory is short. The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// Idle connections are never closed from our side, which could cross a call. This finds dead ones.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
/// Past the limit, this many connections at a time are told why; the rest are just closed.
const MAX_BEING_REFUSED: usize = 1024;
const AFTER_ACCEPT_FAILS: Duration = Duration::from_millis(50);

/// Counts a connection for as long as its socket is open.
pub struct CountedConnection(pub Arc<Server>);

pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || -> io::Result<_> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit these.
        socket.set_nodelay(true)?;
        SockRef::from(&socket)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| address.to_string())
}

pub async fn run(server: Arc<Server>, listener: TcpListener, port: Port) {
    loop {
        server.lobby.has_room().await;
        let stream = match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => stream,
            Err(error) => {
                // Out of descriptors, most likely. Callers wait in the backlog until some close.
                tracing::warn!(message = "cannot accept a connection", cause = %error);
                tokio::time::sleep(AFTER_ACCEPT_FAILS).await;
                continue;
            }
        };
        let others = server.connections.fetch_add(1, Relaxed);
        memory::note_connections(others + 1);
        let counted = CountedConnection(Arc::clone(&server));
        let limit = server.proxy.snapshot().policy.limits.connections;
        if others < limit.saturating_add(MAX_BEING_REFUSED) {
            let (arrival, over_limit) = (server.lobby.arrive(), others >= limit);
            server.workers.spawn(connection::serve(
                counted,
                arrival,
                stream,
                port.clone(),
                over_limit,
            ));
        }
    }
}

impl Drop for CountedConnection {
    fn drop(&mut self) {
        memory::note_connections(self.0.connections.fetch_sub(1, Relaxed) - 1);
    }
}
