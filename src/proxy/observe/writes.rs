//! Stands in for the store, to find the duplicates among observed writes. It holds only digests, in
//! bounded memory.
//!
//! A write is looked up as it ends, so of two that overlap the second to end is the duplicate.

use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::{
    proxy::{Call, client_retries, findings},
    telemetry::Would,
    util::Digest,
};

/// Of all upstreams together. Those least used are forgotten first.
const MAX_WRITES: usize = 100_000;
/// How long a write that has no key is watched for a repeat: the default window of `dedupe`.
const UNKEYED_WINDOW: Duration = Duration::from_secs(60);

pub struct WriteKey {
    pub id: Digest,
    /// What a repeat under the same `id` must have in common with the first call.
    pub request: Digest,
    pub lasts: Duration,
}

pub struct RecentWrites(Cache<Digest, RecentWrite>);

#[derive(Clone, Copy)]
struct RecentWrite {
    request: Digest,
    until: Instant,
}

impl Default for RecentWrites {
    fn default() -> Self {
        Self(Cache::new(MAX_WRITES))
    }
}

impl RecentWrites {
    /// Says what the store would have done to the call, unless that is to let it through.
    pub fn record(
        &self,
        call: &Call,
        key: Option<WriteKey>,
        may_have_acted: bool,
    ) -> Option<Would> {
        let Some(key) = key else {
            if may_have_acted && self.is_unkeyed_repeat(call) {
                findings::note(&call.route, |found| found.repeated_writes += 1);
            }
            return None;
        };
        if call.payload.bytes().is_none() {
            return Some(Would::Refuse);
        }
        let is_same = self.earlier_request(&key, may_have_acted)? == key.request;
        Some(if is_same { Would::StopDuplicate } else { Would::Refuse })
    }

    fn is_unkeyed_repeat(&self, call: &Call) -> bool {
        client_retries::key(call).filter(|_| !call.repeat_is_harmless()).is_some_and(|key| {
            let id = (key.digest)();
            self.earlier_request(&WriteKey { id, request: id, lasts: UNKEYED_WINDOW }, true)
                .is_some()
        })
    }

    /// With none, the key is taken for this call if the provider `may_have_acted`.
    fn earlier_request(&self, key: &WriteKey, may_have_acted: bool) -> Option<Digest> {
        let now = Instant::now();
        let earlier = self.0.get(&key.id).filter(|write| now < write.until);
        if earlier.is_none() && may_have_acted {
            self.0.insert(key.id, RecentWrite { request: key.request, until: now + key.lasts });
        }
        earlier.map(|write| write.request)
    }
}
