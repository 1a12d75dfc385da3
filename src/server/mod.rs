//! The running process: its ports, its workers, reloads and shutdown.

mod accept;
mod connection;
mod forward;
mod half_close;
mod lasting_limits;
mod lobby;
mod refusal;
mod reload;
mod seats;
mod service;
mod shutdown;
mod unread;
mod watchdog;
mod workers;

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::AtomicUsize},
};

use anyhow::Context;
pub use forward::{ForwardProxy, TrustFiles, bundle, is_within};
use lasting_limits::LastingLimits;
pub use reload::{ReloadStatus, Reloader};
pub use service::ProxyService;
pub use shutdown::Signals;
use tokio::net::TcpListener;
pub use workers::Workers;

use crate::{
    durable::Durable,
    fleet::{Fleet, FleetState},
    policy::{Policy, Target, Upstream},
    proxy::{Commons, Peers, Port, Proxy},
    store::{HoldFolder, LazyStore, Time, redis::Link},
    upstream::{Dial, EgressProxies, Network},
    util::memory,
};

pub struct Server {
    pub proxy: Arc<Proxy>,
    pub durable: Arc<Durable>,
    /// `None` without Redis.
    pub fleet: Option<Arc<Fleet>>,
    /// `None` unless something is intercepted.
    pub forward: Option<Arc<ForwardProxy>>,
    pub workers: Workers,
    pub reload: parking_lot::Mutex<ReloadStatus>,
    pub addresses: BoundAddresses,
    pub started: std::time::SystemTime,
    connections: AtomicUsize,
    lobby: lobby::Lobby,
    /// `None` with Redis, which holds them.
    lasting_limits: Option<Arc<LastingLimits>>,
    accepting: tokio_util::sync::CancellationToken,
}

/// As bound, so with the real number of any port 0.
#[derive(Clone, Debug)]
pub struct BoundAddresses {
    pub proxy: SocketAddr,
    pub admin: SocketAddr,
    pub own_ports: Vec<(Arc<str>, SocketAddr)>,
}

/// How a seawall that wraps one app differs from a service.
#[derive(Default)]
pub struct Launch {
    /// The app ends with seawall, so the CA need not outlast it.
    pub ca_in_memory: bool,
    pub egress: EgressProxies,
}

impl BoundAddresses {
    /// What to give the upstream's SDK.
    pub fn base_url(&self, upstream: &Upstream) -> String {
        let base = match self.own_ports.iter().find(|(name, _)| *name == upstream.name) {
            Some((_, own_port)) => url_of(*own_port),
            None => format!("{}/{}", url_of(self.proxy), upstream.name),
        };
        base + &upstream.sdk_path
    }
}

/// How this host reaches a listener.
pub fn url_of(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    format!("http://{address}")
}

impl Server {
    /// Starts serving the proxy's ports, and gives the admin port for the caller to serve.
    pub async fn start(policy: Policy, launch: Launch) -> anyhow::Result<(Arc<Self>, TcpListener)> {
        memory::set_limit(policy.limits.memory);
        let needs_store = LazyStore::is_required_by(&policy);
        let main = accept::bind(policy.listen).context("cannot open the port in `listen`")?;
        let admin =
            accept::bind(policy.admin.listen).context("cannot open the port in `admin.listen`")?;
        let mut addresses = BoundAddresses {
            proxy: main.local_addr()?,
            admin: admin.local_addr()?,
            own_ports: Vec::new(),
        };
        let mut listeners = vec![(main, None)];
        for upstream in &policy.upstreams {
            let Some(address) = upstream.listen else { continue };
            let key = || format!("cannot open the port in `upstreams.{}.listen`", upstream.name);
            let listener = accept::bind(address).with_context(key)?;
            addresses.own_ports.push((Arc::clone(&upstream.name), listener.local_addr()?));
            listeners.push((listener, Some(Arc::clone(&upstream.name))));
        }

        let own_ports = addresses.own_ports.iter().map(|(_, address)| *address);
        let own: Arc<[SocketAddr]> = own_ports.chain([addresses.proxy, addresses.admin]).collect();
        let workers = Workers::start(policy.workers)?;
        let shared = Link::to(&policy.store)?.map(|link| (Arc::<FleetState>::default(), link));
        let peers = shared.as_ref().map(|(state, _)| Arc::clone(state) as Arc<dyn Peers>);
        let store = LazyStore::new(policy.store.clone());
        if needs_store {
            store.open().await?;
        }
        let forward = ForwardProxy::start(&policy, &launch, addresses.admin)?;
        let dialer = move |target: &Target| -> Box<dyn Dial> {
            Box::new(Network::new(launch.egress.apply(target.clone()), Arc::clone(&own)))
        };
        let hold_folder = HoldFolder::of(&policy.store);
        let commons = Commons { peers, hold_folder, ..Commons::default() };
        let lasting_limits = LastingLimits::start(&commons.ledger, &policy.store);
        let proxy = Proxy::new(policy, dialer, commons);
        let fleet = match shared {
            Some((state, link)) => Some(Fleet::join(&proxy, state, link).await?),
            None => None,
        };
        let server = Arc::new(Self {
            durable: Durable::new(Arc::clone(&proxy), store, Time::now),
            fleet,
            forward,
            proxy,
            workers,
            reload: Default::default(),
            addresses,
            started: std::time::SystemTime::now(),
            connections: AtomicUsize::new(0),
            lobby: Default::default(),
            lasting_limits,
            accepting: Default::default(),
        });
        memory::note_idle_size();
        for (listener, upstream) in listeners {
            let port = Port { upstream, loopback: listener.local_addr()?.ip().is_loopback() };
            let accept = accept::run(Arc::clone(&server), listener, port);
            tokio::spawn(server.accepting.clone().run_until_cancelled_owned(accept));
        }
        tokio::spawn(Arc::clone(&server.durable).maintain_store());
        server.workers.spawn(Arc::clone(&server.durable).deliver_queued());
        Ok((server, admin))
    }

    pub fn connections(&self) -> usize {
        self.connections.load(std::sync::atomic::Ordering::Relaxed)
    }
}
