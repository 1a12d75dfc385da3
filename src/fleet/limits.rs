//! Takes leases to their buckets and shares to their counts, many to a command.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use redis::ToRedisArgs;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    Fleet,
    event::{PeerEvent, PeerEventKind},
    lease::Grant,
    share::{QuotaShare, ScopeUsage},
    state::LeaseRequest,
};
use crate::store::redis::Script;

static LIMITS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("limits.lua")));
static SHARES: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("shares.lua")));

/// Keeps a script, during which Redis serves nobody else, to a few milliseconds.
const MAX_BATCH: usize = 256;
/// Between commands, so that a flood of scopes makes them larger rather than more.
const LEASE_GAP: Duration = Duration::from_millis(2);
const SHARE_GAP: Duration = Duration::from_millis(20);

impl Fleet {
    pub(super) async fn renew_leases(self: Arc<Self>) {
        loop {
            let requests = self.state.next_lease_requests(MAX_BATCH).await;
            let keys = Vec::from_iter(requests.iter().map(|it| self.scope_key("limit", it.scope)));
            let asks = json!(Vec::from_iter(requests.iter().map(|it| it.ask))).to_string();
            let mut grants = self.run_batch::<(Grant, bool)>(&LIMITS, &keys, asks).await;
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

    pub(super) async fn count_shares(self: Arc<Self>) {
        loop {
            let (shares, now) = (self.state.next_shares(MAX_BATCH).await, Instant::now());
            let keys_of = |scope| ["users", "calls"].map(|kind| self.scope_key(kind, scope));
            let keys = Vec::from_iter(shares.iter().flat_map(|(scope, _)| keys_of(*scope)));
            let calls = Vec::from_iter(shares.iter().map(|(_, share)| share.lock().report(now)));
            let args = (self.id, QuotaShare::MEMORY, calls);
            let usages = self.run_batch::<ScopeUsage>(&SHARES, &keys, args).await;
            for ((_, share), usage) in shares.iter().zip(usages) {
                share.lock().counted(now, usage);
            }
            sleep(SHARE_GAP).await;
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
    async fn run_batch<T: DeserializeOwned>(
        &self,
        script: &Script,
        keys: &[String],
        args: impl ToRedisArgs + Send + Sync,
    ) -> std::vec::IntoIter<T> {
        if keys.is_empty() {
            return Default::default();
        }
        let reply: Option<String> = self.track_health(self.link.run(script, keys, args).await);
        let answers = reply.and_then(|reply| serde_json::from_str::<Vec<T>>(&reply).ok());
        answers.unwrap_or_default().into_iter()
    }
}
