//! A bound on calls in flight, so that one hung provider cannot take every resource.

use tokio::time::Instant;

use super::{Blocked, Cost, Meter};

#[derive(Debug)]
pub struct Bulkhead {
    max: u32,
    taken: u32,
}

impl Bulkhead {
    pub fn new(max: u32) -> Self {
        Self { max, taken: 0 }
    }

    /// Calls in flight keep their slots, and count against the new bound.
    pub fn resize(&mut self, max: u32) {
        self.max = max;
    }

    pub fn release(&mut self) {
        self.taken -= 1;
    }
}

impl Meter for Bulkhead {
    type Receipt = ();

    fn take(&mut self, _: Instant, _: Cost) -> Result<(), Blocked> {
        if self.taken >= self.max {
            return Err(Blocked::ForChange);
        }
        self.taken += 1;
        Ok(())
    }

    fn earliest(&self, now: Instant, _: Cost) -> Instant {
        now
    }

    fn is_at_rest(&self, _: Instant) -> bool {
        self.taken == 0
    }
}
