//! Name look-ups, one at a time for each origin.
//!
//! A look-up holds a thread until the system gives up on it, whatever our timeouts say. Sharing
//! one between all who ask means that a dead name costs one thread. Nothing is cached, so a name
//! that moves is followed by the next connection.
//!
//! The connector tries a name's addresses in order, and a silent one takes all of its time. So
//! after a connection fails to open, the next starts one address further on.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use hyper_util::client::legacy::connect::dns::Name;
use parking_lot::Mutex;

type ResolvedAddresses = std::vec::IntoIter<SocketAddr>;
type LookUp = Shared<BoxFuture<'static, Result<ResolvedAddresses, Arc<io::Error>>>>;

#[derive(Clone, Default)]
pub(super) struct Resolver {
    running: Arc<Mutex<Option<LookUp>>>,
    skipped: Arc<AtomicUsize>,
}

/// A connection that is being opened. If it is dropped before it succeeds, later look-ups start one
/// address further on.
pub(super) struct ConnectAttempt<'r> {
    skipped: &'r AtomicUsize,
    at_start: Option<usize>,
}

impl Resolver {
    pub fn begin_attempt(&self) -> ConnectAttempt<'_> {
        ConnectAttempt { skipped: &self.skipped, at_start: Some(self.skipped.load(Relaxed)) }
    }
}

impl ConnectAttempt<'_> {
    pub fn succeeded(mut self) {
        self.at_start = None;
    }
}

impl Drop for ConnectAttempt<'_> {
    fn drop(&mut self) {
        // Attempts that failed at the same address advance the count only once.
        if let Some(count) = self.at_start {
            self.skipped.fetch_max(count + 1, Relaxed);
        }
    }
}

/// The first address's family stays first: the connector races the other against it anyway.
fn rotated(found: ResolvedAddresses, skipped: usize) -> ResolvedAddresses {
    let mut addresses = Vec::from_iter(found);
    if let Some(family) = addresses.chunk_by_mut(|a, b| a.is_ipv4() == b.is_ipv4()).next() {
        family.rotate_left(skipped % family.len());
    }
    addresses.into_iter()
}

impl tower::Service<Name> for Resolver {
    type Response = ResolvedAddresses;
    type Error = Arc<io::Error>;
    type Future = LookUp;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> LookUp {
        let Self { running, skipped } = self.clone();
        let start = || {
            let look_up = tokio::task::spawn_blocking(move || {
                let found = (name.as_str(), 0).to_socket_addrs();
                running.lock().take();
                found.map(|found| rotated(found, skipped.load(Relaxed)))
            });
            async { look_up.await? }.map_err(Arc::new).boxed().shared()
        };
        self.running.lock().get_or_insert_with(start).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_that_fail_together_pass_over_one_address() {
        let resolver = Resolver::default();
        let ports = || {
            let found = ["127.0.0.1:1", "127.0.0.1:2", "[::1]:3"].map(|it| it.parse().unwrap());
            let order = rotated(Vec::from(found).into_iter(), resolver.skipped.load(Relaxed));
            Vec::from_iter(order.map(|address| address.port()))
        };
        resolver.begin_attempt().succeeded();
        assert_eq!(ports(), [1, 2, 3]);
        drop([resolver.begin_attempt(), resolver.begin_attempt()]);
        assert_eq!(ports(), [2, 1, 3]);
        drop(resolver.begin_attempt());
        assert_eq!(ports(), [1, 2, 3]);
    }
}
