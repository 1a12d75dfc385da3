//! An upstream's pacers. Each throttle scope and endpoint has its own, unless several are found to
//! share a limit. They form a chain: a call belongs to the first that has not pinned itself to
//! other calls, so that no kind of call waits for another's throttles.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Gate;
use crate::{
    guard::{Pacer, PacerKey, Sharing},
    util::{Digest, Scopes},
};

/// Calls that none of these owns are not paced.
const MAX_CHAIN: u128 = 8;

#[derive(Default)]
pub struct Pacers {
    scopes: Scopes<Gate<Pacer>>,
    /// Kept from when a limit is met until none has been for a while.
    sharing: Mutex<Option<Sharing>>,
    /// Whether there is one, so that a healthy call takes no lock.
    is_throttled: AtomicBool,
    /// In the limits that accepted calls have reported.
    has_seen_room: AtomicBool,
    has_seen_spent: AtomicBool,
}

impl Pacers {
    /// Makes each pacer as it is reached.
    pub fn chain(&self, scope: Digest, now: Instant) -> impl Iterator<Item = Arc<Gate<Pacer>>> {
        (0..MAX_CHAIN).map(move |link| {
            self.scopes.get_or_make(Digest(scope.0 ^ link), now, || Gate::new(Pacer::default()))
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Arc<Gate<Pacer>>> {
        self.scopes.iter()
    }

    pub fn is_throttled(&self) -> bool {
        self.is_throttled.load(Relaxed)
    }

    /// Whether every accepted call has reported a spent limit. A new pacer has no more to go by.
    pub fn has_soft_limit(&self) -> bool {
        self.has_seen_spent.load(Relaxed) && !self.has_seen_room.load(Relaxed)
    }

    pub fn note_limits(&self, have_room: bool) {
        let flag = if have_room { &self.has_seen_room } else { &self.has_seen_spent };
        // A store would take the cache line from the other workers.
        if !flag.load(Relaxed) {
            flag.store(true, Relaxed);
        }
    }

    pub fn widen(&self, key: PacerKey, now: Instant) -> PacerKey {
        self.while_throttled(now, |sharing| sharing.widen(key)).unwrap_or(key)
    }

    pub fn note_send(&self, key: PacerKey, is_repeat: bool, now: Instant) -> Option<u64> {
        self.while_throttled(now, |sharing| sharing.sent(key, is_repeat))
    }

    pub fn note_throttle(&self, send: Option<u64>, is_at_limit: bool, now: Instant) {
        if !is_at_limit && !self.is_throttled() {
            return;
        }
        let mut sharing = self.sharing.lock();
        self.is_throttled.store(true, Relaxed);
        let has_split =
            sharing.get_or_insert_with(|| Sharing::new(now)).throttled(now, send, is_at_limit);
        drop(sharing);
        if has_split {
            self.iter().for_each(|pacer| pacer.recall_all());
        }
    }

    fn while_throttled<T>(&self, now: Instant, act: impl FnOnce(&mut Sharing) -> T) -> Option<T> {
        if !self.is_throttled() {
            return None;
        }
        let mut sharing = self.sharing.lock();
        if sharing.take_if(|it| it.is_over(now)).is_some() {
            self.is_throttled.store(false, Relaxed);
        }
        sharing.as_mut().map(act)
    }
}
