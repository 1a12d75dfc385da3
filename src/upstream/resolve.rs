//! Name look-ups, one at a time for each origin.
//!
//! A look-up holds a thread until the system gives up on it, whatever our timeouts say. Sharing
//! one between all who ask means that a dead name costs one thread. Nothing is cached, so a name
//! that moves is followed by the next connection.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use hyper_util::client::legacy::connect::dns::Name;
use parking_lot::Mutex;

type Addresses = std::vec::IntoIter<SocketAddr>;
type LookUp = Shared<BoxFuture<'static, Result<Addresses, Arc<io::Error>>>>;

#[derive(Clone, Default)]
pub struct Resolver {
    running: Arc<Mutex<Option<LookUp>>>,
}

impl tower::Service<Name> for Resolver {
    type Response = Addresses;
    type Error = Arc<io::Error>;
    type Future = LookUp;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> LookUp {
        let running = Arc::clone(&self.running);
        let start = || {
            let look_up = tokio::task::spawn_blocking(move || {
                let found = (name.as_str(), 0).to_socket_addrs();
                running.lock().take();
                found
            });
            async { look_up.await? }.map_err(Arc::new).boxed().shared()
        };
        self.running.lock().get_or_insert_with(start).clone()
    }
}
