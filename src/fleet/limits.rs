//! Takes leases to their buckets, many to a command.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    Fleet,
    event::{PeerEvent, PeerEventKind},
    lease::Grant,
    state::LeaseRequest,
};
use crate::store::redis::Script;

static LIMITS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("limits.lua")));

/// Keeps a script, during which Redis serves nobody else, to a few milliseconds.
const MAX_BATCH: usize = 256;
/// Between commands, so that a flood of scopes makes them larger rather than more.
const LEASE_GAP: Duration = Duration::from_millis(2);

impl Fleet {
    pub(super) async fn renew_leases(self: Arc<Self>) {
        loop {
            let requests = self.state.next_lease_requests(MAX_BATCH).await;
            let keys = Vec::from_iter(requests.iter().map(|it| self.scope_key("limit", it.scope)));
            let asks = json!(Vec::from_iter(requests.iter().map(|it| it.ask))).to_string();
            let mut grants = self.ask_buckets(&keys, asks).await.into_iter();
            let now = Instant::now();
            for request in requests {
                let grant = grants.next();
                if let Some((grant, true)) = grant {
                    self.tell_of_low_limit(&request, grant.level, now);
                }
                request.answer(grant.map(|(grant, _)| grant), now);
            }
            sleep(LEASE_GAP).await;
        }
    }

    fn tell_of_low_limit(&self, request: &LeaseRequest, level: f64, now: Instant) {
        let (terms, replicas) = (request.ask.terms, self.replicas());
        // Of a scarcer limit, nobody has any credit to lose.
        if replicas > 1 && terms.has_enough_for_each(1.0, replicas) {
            let (scope, kind) = (request.scope, PeerEventKind::LimitLow { terms, level });
            let event = PeerEvent { upstream: String::new(), scope, lasts: Duration::ZERO, kind };
            self.state.outbox.post(event, now);
        }
    }

    /// One answer for each scope, or none at all.
    async fn ask_buckets(&self, keys: &[String], asks: String) -> Vec<(Grant, bool)> {
        if keys.is_empty() {
            return Vec::new();
        }
        let reply: Option<String> = self.track_health(self.link.run(&LIMITS, keys, asks).await);
        reply.and_then(|reply| serde_json::from_str(&reply).ok()).unwrap_or_default()
    }
}
