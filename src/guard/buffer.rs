//! The memory in which requests are kept for resending.
//!
//! Half of it is split evenly between the upstreams and half is common, so that an upstream
//! whose calls are stuck cannot leave another without retries.
//!
//! Within an upstream that is short of room, credentials share by a dynamic threshold (Choudhury
//! and Hahne): one may take more only while it holds less than some multiple of what is free.

use std::{
    collections::hash_map::Entry,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::util::Digest;

/// A lone credential thus leaves a ninth of the room.
const MAX_HELD_PER_FREE: usize = 8;

/// One upstream's use of the budget.
#[derive(Debug)]
pub struct BufferShare {
    own: AtomicUsize,
    common: Arc<AtomicUsize>,
    /// By credential, what was taken while room was short.
    holdings: Mutex<HashMap<Digest, usize>>,
}

#[derive(Clone, Copy, Debug)]
pub struct BufferLimits {
    own: usize,
    common: usize,
}

/// Bytes held, to be given back with [`BufferShare::release`].
#[derive(Debug, Default)]
pub struct Reserved {
    own: usize,
    common: usize,
    holding: Option<(Digest, usize)>,
}

impl BufferLimits {
    pub fn new(total: usize, upstreams: usize) -> Self {
        Self { own: total / 2 / upstreams.max(1), common: total / 2 }
    }

    /// The most that one upstream can hold.
    pub fn most(&self) -> usize {
        self.own + self.common
    }
}

impl Reserved {
    /// Known only if room was short when it began.
    pub fn credential(&self) -> Option<Digest> {
        self.holding.map(|(credential, _)| credential)
    }

    pub fn bytes(&self) -> usize {
        self.own + self.common
    }
}

impl BufferShare {
    /// `common` counts what all upstreams together hold beyond their own shares.
    pub fn new(common: Arc<AtomicUsize>) -> Self {
        Self { own: AtomicUsize::new(0), common, holdings: Mutex::default() }
    }

    /// An empty reservation. While there is plenty of room, nobody asks whose it is.
    pub fn begin(&self, limits: BufferLimits, credential: impl FnOnce() -> Digest) -> Reserved {
        let holding = self.is_short(limits).then(|| (credential(), 0));
        Reserved { holding, ..Reserved::default() }
    }

    pub fn is_short(&self, limits: BufferLimits) -> bool {
        self.own_bytes() > limits.own / 2
    }

    /// Adds `bytes` to `held`, or changes nothing.
    pub fn try_reserve(&self, held: &mut Reserved, bytes: usize, limits: BufferLimits) -> bool {
        let own = take_up_to(&self.own, bytes, limits.own);
        let common = take_up_to(&self.common, bytes - own, limits.common);
        if own + common < bytes || !self.try_hold(held, bytes, limits) {
            self.release(Reserved { own, common, holding: None });
            return false;
        }
        held.own += own;
        held.common += common;
        true
    }

    fn try_hold(&self, held: &mut Reserved, bytes: usize, limits: BufferLimits) -> bool {
        let Some((credential, counted)) = &mut held.holding else { return true };
        let used = self.own_bytes() + self.common.load(Relaxed);
        let free = limits.most().saturating_sub(used);
        let mut holdings = self.holdings.lock();
        let holding = holdings.entry(*credential).or_default();
        let is_fair = *holding <= free.saturating_mul(MAX_HELD_PER_FREE);
        if is_fair {
            *holding += bytes;
            *counted += bytes;
        }
        is_fair
    }

    pub fn release(&self, held: Reserved) {
        if let Some((credential, bytes)) = held.holding
            && let Entry::Occupied(mut holding) = self.holdings.lock().entry(credential)
        {
            *holding.get_mut() -= bytes;
            if *holding.get() == 0 {
                holding.remove();
            }
        }
        for (used, bytes) in [(&self.own, held.own), (&*self.common, held.common)] {
            if bytes > 0 {
                used.fetch_sub(bytes, Relaxed);
            }
        }
    }

    pub fn own_bytes(&self) -> usize {
        self.own.load(Relaxed)
    }
}

fn take_up_to(used: &AtomicUsize, wanted: usize, limit: usize) -> usize {
    let mut taken = 0;
    let _ = used.fetch_update(Relaxed, Relaxed, |used| {
        taken = wanted.min(limit.saturating_sub(used));
        (taken > 0).then_some(used + taken)
    });
    taken
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_upstream_leaves_the_others_their_share() {
        let common = Arc::default();
        let (greedy, other) = (BufferShare::new(Arc::clone(&common)), BufferShare::new(common));
        let limits = BufferLimits::new(100, 2);
        let (mut lots, mut little) = (Reserved::default(), Reserved::default());

        assert!(greedy.try_reserve(&mut lots, 75, limits));
        assert!(!greedy.try_reserve(&mut lots, 1, limits));
        assert!(!other.try_reserve(&mut little, 26, limits));
        assert!(other.try_reserve(&mut little, 25, limits));

        greedy.release(lots);
        assert!(other.try_reserve(&mut little, 50, limits));
    }
}
