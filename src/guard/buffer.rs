//! The memory in which requests are kept for resending.
//!
//! Half of it is split evenly between the upstreams and half is common, so that an upstream
//! whose calls are stuck cannot leave another without retries.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// One upstream's use of the budget.
#[derive(Debug)]
pub struct BufferShare {
    own: AtomicUsize,
    common: Arc<AtomicUsize>,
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
}

impl BufferLimits {
    pub fn new(total: usize, upstreams: usize) -> Self {
        Self { own: total / 2 / upstreams.max(1), common: total / 2 }
    }
}

impl Reserved {
    pub fn bytes(&self) -> usize {
        self.own + self.common
    }
}

impl BufferShare {
    /// `common` counts what all upstreams together hold beyond their own shares.
    pub fn new(common: Arc<AtomicUsize>) -> Self {
        Self { own: AtomicUsize::new(0), common }
    }

    /// Adds `bytes` to `held`, or changes nothing.
    pub fn try_reserve(&self, held: &mut Reserved, bytes: usize, limits: BufferLimits) -> bool {
        let own = take_up_to(&self.own, bytes, limits.own);
        let common = take_up_to(&self.common, bytes - own, limits.common);
        if own + common < bytes {
            self.release(Reserved { own, common });
            return false;
        }
        held.own += own;
        held.common += common;
        true
    }

    pub fn release(&self, held: Reserved) {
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
