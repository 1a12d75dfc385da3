//! The real proxy inside the test, with pipes for sockets, so that the test owns the clock.
//!
//! Under `#[tokio::test(start_paused = true)]` time moves only when every task waits for it, so
//! times and counts are exact. The store works on threads of its own, which paused time does not
//! wait for: a test that needs it lets the clock run, and uses [`skip`].

use std::{sync::Arc, time::Duration};

use ::seawall::in_process::{
    self, BoxError, Dial, Dialed, Durable, LazyStore, Port, Protocols, Proxy, ProxyService, Time,
    UpstreamState,
};
use async_trait::async_trait;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::duplex;
use tower::ServiceExt;

use super::*;

const PIPE_SIZE: usize = 64 * KIB;

/// Opens a caller's connection.
pub type Connect = Arc<dyn Fn() -> Wire + Send + Sync>;

/// Runs inside the call that needs a connection to the upstream.
pub type OnDial = Arc<dyn Fn() + Send + Sync>;

pub struct InProcess {
    connect: Connect,
    api: Arc<UpstreamState>,
    durable: Arc<Durable>,
}

impl InProcess {
    /// A proxy with one upstream, named `api`.
    pub fn before(upstream: &Upstream, settings: &str) -> Self {
        Self::start(&Policy::api(upstream, settings), upstream)
    }

    /// Builds the proxy and serves its connections. Whatever it dials is `upstream`.
    pub fn start(policy: &Policy, upstream: &Upstream) -> Self {
        Self::start_with(policy, upstream, Arc::new(|| {}))
    }

    pub fn start_with(policy: &Policy, upstream: &Upstream, on_dial: OnDial) -> Self {
        let policy = in_process::parse_policy(&policy.yaml())
            .unwrap_or_else(|problems| panic!("{problems}"));
        let stage = upstream.stage.clone();
        let store = LazyStore::new(policy.store.clone());
        let proxy = Proxy::new(
            policy,
            move |_| Box::new(Pipes(stage.clone(), on_dial.clone())),
            Default::default(),
        );
        let api = proxy.snapshot().upstream("api").unwrap().state.clone();
        let port = Port { upstream: None, loopback: true };
        let durable = Durable::new(proxy, store, Time::now);
        let service = ProxyService::new(durable.clone(), port, false);
        let connect = move || {
            let (service, (ours, theirs)) = (service.clone(), duplex(PIPE_SIZE));
            let service = service_fn(move |request| service.clone().oneshot(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(theirs), service));
            Wire::new(Box::new(ours))
        };
        Self { connect: Arc::new(connect), api, durable }
    }

    pub fn deliver_queued(&self) {
        tokio::spawn(self.durable.clone().deliver_queued());
    }

    pub fn breaker(&self) -> &'static str {
        self.api.breaker_state(Instant::now()).into()
    }

    /// As [`Seawall::metric`], for counters.
    pub fn metric(&self, selector: &str) -> f64 {
        let families = Vec::from_iter(self.api.metrics.collect());
        let counted = Vec::from_iter(families.into_iter().filter(|it| !it.get_metric().is_empty()));
        sum(&prometheus::TextEncoder::new().encode_to_string(&counted).unwrap(), selector)
    }

    pub fn rescued(&self, by: &str) -> u64 {
        self.api.savings.rescued().find(|&(it, _)| <&str>::from(it) == by).unwrap().1
    }

    /// Calls in line, or waiting for a retry or a key.
    pub fn waiting(&self) -> usize {
        self.api.waiting.get()
    }
}

impl Front for InProcess {
    fn call(&self, method: &str, target: &str) -> Call {
        let address = ([127, 0, 0, 1], 0).into();
        Call { pipe: Some(self.connect.clone()), ..Call::new(address, method, target) }
    }
}

/// With no proxy between.
impl Front for Upstream {
    fn call(&self, method: &str, target: &str) -> Call {
        let stage = self.stage.clone();
        let connect = move || {
            let (ours, theirs) = duplex(PIPE_SIZE);
            stage.take_on(theirs);
            Wire::new(Box::new(ours))
        };
        Call { pipe: Some(Arc::new(connect)), ..Call::new(self.address, method, target) }
    }
}

/// Moves a running clock forward.
pub async fn skip(span: Duration) {
    tokio::time::pause();
    tokio::time::advance(span).await;
    tokio::time::resume();
}

struct Pipes(Arc<Stage>, OnDial);

#[async_trait]
impl Dial for Pipes {
    async fn dial(&self, _: Protocols) -> Result<Dialed, BoxError> {
        self.1();
        let (ours, theirs) = duplex(PIPE_SIZE);
        self.0.take_on(theirs);
        Ok(Dialed { io: Box::new(ours), http2: false })
    }
}
