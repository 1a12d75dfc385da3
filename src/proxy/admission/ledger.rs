//! When each bucket of a lasting limit will be full again, which is all that a bucket needs to be
//! made anew. Calls only note it here; [`crate::server`] carries it over a restart.

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::util::Digest;

#[derive(Default)]
pub struct LimitLedger {
    /// As an earlier process left them.
    restored: Mutex<HashMap<Digest, Instant>>,
    noted: Mutex<HashMap<Digest, Instant>>,
    changed: Notify,
}

impl LimitLedger {
    pub const MAX_SCOPES: usize = 1 << 16;

    pub fn restore(&self, buckets: impl Iterator<Item = (Digest, Instant)>) {
        self.restored.lock().extend(buckets);
    }

    pub(super) fn full_at(&self, scope: Digest) -> Option<Instant> {
        let noted = self.noted.lock().get(&scope).copied();
        noted.or_else(|| self.restored.lock().get(&scope).copied())
    }

    pub(super) fn note(&self, scope: Digest, full_at: Instant) {
        let mut noted = self.noted.lock();
        if noted.len() < Self::MAX_SCOPES || noted.contains_key(&scope) {
            noted.insert(scope, full_at);
        }
        self.changed.notify_one();
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// What this process has noted. Buckets that are full by `now` are given for the last time.
    pub fn noted(&self, now: Instant) -> Vec<(Digest, Instant)> {
        let mut noted = self.noted.lock();
        let all = noted.iter().map(|(&scope, &full_at)| (scope, full_at)).collect();
        let mut restored = self.restored.lock();
        noted.retain(|scope, full_at| {
            restored.remove(scope);
            *full_at > now
        });
        all
    }
}
