//! A pause that a rule narrows to a few calls, such as those of one sender.

use std::time::Duration;

use tokio::time::Instant;

use super::{Blocked, Cost, Meter};

/// Waiting calls are released this far apart, so that a second refusal can stop the rest.
const RELEASE_GAP: Duration = Duration::from_millis(50);
const RELEASE_LASTS: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct PauseMeter {
    until: Instant,
    next: Instant,
}

impl PauseMeter {
    pub fn new(now: Instant) -> Self {
        Self { until: now, next: now }
    }

    pub fn extend(&mut self, until: Instant) {
        self.until = self.until.max(until);
        self.next = self.next.max(until);
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        Some(self.until).filter(|&until| now < until)
    }

    /// When a pause that ends at `until` stops spacing calls out.
    pub fn rests_at(until: Instant) -> Instant {
        until + RELEASE_LASTS
    }
}

impl Meter for PauseMeter {
    type Receipt = ();

    fn take(&mut self, now: Instant, _: Cost) -> Result<(), Blocked> {
        if now < self.next && !self.is_at_rest(now) {
            return Err(Blocked::Until(self.next));
        }
        self.next = now + RELEASE_GAP;
        Ok(())
    }

    fn earliest(&self, now: Instant, _: Cost) -> Instant {
        now.max(self.until)
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        now >= Self::rests_at(self.until)
    }
}
