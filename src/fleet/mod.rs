//! What replicas share through Redis, beside the store: limits, events and the kill switch.
//!
//! All of it runs in the background. Calls touch only [`FleetState`], so they outlive a Redis that is
//! slow or gone. `docs/fleet.md` says what each part promises.

mod decaying_sum;
mod due_set;
mod event;
mod heartbeat;
mod hold_log;
mod lease;
mod limits;
mod outbox;
mod pubsub;
mod state;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    proxy::Proxy,
    store::{
        MasterKey, OpenError,
        redis::{Link, LinkError},
    },
    util::Digest,
};
pub use state::FleetState;

pub struct Fleet {
    proxy: Arc<Proxy>,
    state: Arc<FleetState>,
    /// Not the store's, whose large values would hold up a pause.
    link: Link,
    key: MasterKey,
    /// Names this process among the replicas.
    id: u64,
    heartbeat: heartbeat::Heartbeat,
    is_up: AtomicBool,
}

impl Fleet {
    /// Fetches the kill switches and the holds first, unless Redis is away. `state` is the proxy's peers.
    pub async fn join(
        proxy: &Arc<Proxy>,
        state: Arc<FleetState>,
        link: Link,
    ) -> Result<Arc<Self>, OpenError> {
        let key = MasterKey::from_environment()?.ok_or(OpenError::NoSharedKey)?;
        let fleet = Arc::new(Self {
            proxy: Arc::clone(proxy),
            state,
            link,
            key,
            id: fastrand::u64(..),
            heartbeat: heartbeat::Heartbeat::default(),
            is_up: AtomicBool::new(true),
        });
        tokio::spawn(Arc::clone(&fleet).listen());
        if fleet.beat().await.is_some() {
            fleet.catch_up_on_holds().await;
        }
        tokio::spawn(Arc::clone(&fleet).keep_beating());
        tokio::spawn(Arc::clone(&fleet).publish_events());
        tokio::spawn(Arc::clone(&fleet).renew_leases());
        Ok(fleet)
    }

    /// As last counted, this one included.
    pub fn replicas(&self) -> u32 {
        self.state.replicas()
    }

    /// Whether Redis carried out the latest command.
    pub fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    /// All are in one Cluster slot, so that one command can serve many scopes.
    fn redis_key(&self, name: &str) -> String {
        self.link.key(format_args!("{{fleet}}:{name}"))
    }

    /// A digest alone could be tested against guesses, such as of a phone number.
    fn scope_key(&self, kind: &str, scope: Digest) -> String {
        let hash = self.key.hash([b"fleet scope".as_slice(), &scope.0.to_le_bytes()]);
        self.redis_key(&format!("{kind}:{}", hex::encode(hash)))
    }

    /// Logs the start and the end of an outage.
    fn track_health<T>(&self, reply: Result<T, LinkError>) -> Option<T> {
        match (self.is_up.swap(reply.is_ok(), Relaxed), &reply) {
            (true, Err(cause)) => tracing::warn!(message = "cut off from the fleet", %cause),
            (false, Ok(_)) => tracing::info!(message = "back with the fleet"),
            _ => {}
        }
        reply.ok()
    }
}
