//! What replicas share through Redis, beside the store: limits, news and the kill switch.
//!
//! All of it runs in the background. Calls meet only [`Peers`], so they outlive a Redis that is
//! slow or gone. `docs/fleet.md` says what each part promises.

mod limits;
mod news;
mod roll;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    proxy::{Proxy, peers::Peers},
    store::{
        MasterKey, OpenError,
        redis::{Link, LinkError},
    },
    util::Digest,
};

pub struct Fleet {
    proxy: Arc<Proxy>,
    peers: Arc<Peers>,
    /// Not the store's, whose large values would hold up a pause.
    link: Link,
    key: MasterKey,
    /// Names this process among the replicas.
    id: u64,
    roll: roll::Roll,
    is_up: AtomicBool,
}

impl Fleet {
    /// `None` without Redis. Fetches the kill switches first, unless Redis is away.
    pub async fn join(proxy: &Arc<Proxy>) -> Result<Option<Arc<Self>>, OpenError> {
        let link = Link::to(&proxy.snapshot().policy.store)?;
        let (Some(link), Some(peers)) = (link, proxy.peers.clone()) else { return Ok(None) };
        let key = MasterKey::from_environment()?.ok_or(OpenError::NoSharedKey)?;
        let fleet = Arc::new(Self {
            proxy: Arc::clone(proxy),
            peers,
            link,
            key,
            id: fastrand::u64(..),
            roll: roll::Roll::default(),
            is_up: AtomicBool::new(true),
        });
        tokio::spawn(Arc::clone(&fleet).listen());
        fleet.answer_roll().await;
        tokio::spawn(Arc::clone(&fleet).keep_answering_roll());
        tokio::spawn(Arc::clone(&fleet).spread_news());
        tokio::spawn(Arc::clone(&fleet).renew_leases());
        tokio::spawn(Arc::clone(&fleet).count_shares());
        Ok(Some(fleet))
    }

    /// As last counted, this one included.
    pub fn replicas(&self) -> u32 {
        self.peers.replicas()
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
    fn noting<T>(&self, reply: Result<T, LinkError>) -> Option<T> {
        match (self.is_up.swap(reply.is_ok(), Relaxed), &reply) {
            (true, Err(cause)) => tracing::warn!(message = "cut off from the fleet", %cause),
            (false, Ok(_)) => tracing::info!(message = "back with the fleet"),
            _ => {}
        }
        reply.ok()
    }
}
