//! A sliding window of successes and failures, in time buckets.

use std::time::Duration;

use tokio::time::Instant;

const BUCKETS: usize = 10;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub succeeded: u64,
    pub failed: u64,
}

#[derive(Debug)]
pub(super) struct Window {
    /// The newest first.
    buckets: [Counts; BUCKETS],
    newest_began: Instant,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self { buckets: Default::default(), newest_began: now }
    }

    /// Moves a window of this `length` up to `now`, and gives the bucket to count in.
    pub fn advance(&mut self, now: Instant, length: Duration) -> &mut Counts {
        let width = length / BUCKETS as u32;
        if now >= self.newest_began + length {
            *self = Self::new(now);
        }
        while now > self.newest_began + width && !width.is_zero() {
            self.buckets.rotate_right(1);
            self.buckets[0] = Counts::default();
            self.newest_began += width;
        }
        &mut self.buckets[0]
    }

    pub fn total(&self) -> Counts {
        self.buckets.iter().fold(Counts::default(), |sum, bucket| Counts {
            succeeded: sum.succeeded + bucket.succeeded,
            failed: sum.failed + bucket.failed,
        })
    }
}
