//! The limits that a fake provider enforces: token bucket, fixed window, sliding window log and
//! concurrency. Times are seconds since the start.
//!
//! It is the reference that seawall's own limiter and pacer are measured against, so it shares no
//! code with them.

use std::collections::VecDeque;

use serde::Deserialize;

/// Offsets fixed windows, so that they do not start when the load does.
const PHASE: f64 = 0.37;
const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderLimit {
    /// Per second; for [`Shape::Concurrent`], at once.
    pub rate: f64,
    pub shape: Shape,
    pub change: Option<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// A token bucket of this size.
    Burst(f64),
    FixedWindow(f64),
    SlidingWindow(f64),
    Concurrent,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub at: f64,
    pub factor: f64,
}

impl ProviderLimit {
    /// The time in which the provider's rate serves `amount`, from rest.
    pub fn seconds_for(&self, amount: f64, latency: f64) -> f64 {
        let seconds = match self.shape {
            Shape::Burst(burst) => (amount - burst) / self.rate,
            Shape::FixedWindow(_) | Shape::SlidingWindow(_) => amount / self.rate,
            Shape::Concurrent => (amount / self.rate - 1.0) * latency,
        };
        match self.change {
            Some(Change { at, factor }) if seconds > at => at + (seconds - at) / factor,
            _ => seconds,
        }
    }
}

#[derive(Debug)]
pub struct FakeLimiter {
    limit: ProviderLimit,
    now: f64,
    used: f64,
    /// For a sliding window, the time and size of each call in it.
    log: VecDeque<(f64, f64)>,
}

impl FakeLimiter {
    pub fn new(limit: ProviderLimit) -> Self {
        Self { limit, now: 0.0, used: 0.0, log: VecDeque::new() }
    }

    pub fn rate(&self) -> f64 {
        let change = self.limit.change.filter(|change| self.now >= change.at);
        self.limit.rate * change.map_or(1.0, |change| change.factor)
    }

    pub fn depth(&self) -> f64 {
        match self.limit.shape {
            Shape::Burst(burst) => burst,
            Shape::FixedWindow(window) | Shape::SlidingWindow(window) => window * self.rate(),
            Shape::Concurrent => self.rate(),
        }
    }

    pub fn remaining(&self) -> f64 {
        self.depth() - self.used + ROUNDING
    }

    pub fn advance(&mut self, now: f64) {
        match self.limit.shape {
            Shape::Burst(_) => self.used = (self.used - (now - self.now) * self.rate()).max(0.0),
            Shape::FixedWindow(window) => {
                if (now / window + PHASE).floor() > (self.now / window + PHASE).floor() {
                    self.used = 0.0;
                }
            }
            Shape::SlidingWindow(window) => {
                while let Some((_, size)) = self.log.pop_front_if(|(at, _)| *at + window <= now) {
                    self.used -= size;
                }
            }
            Shape::Concurrent => {}
        }
        self.now = now;
    }

    pub fn admit(&mut self, size: f64) -> bool {
        let fits = size <= self.remaining();
        if fits {
            self.used += size;
            if let Shape::SlidingWindow(_) = self.limit.shape {
                self.log.push_back((self.now, size));
            }
        }
        fits
    }

    pub fn complete(&mut self, size: f64) {
        if self.limit.shape == Shape::Concurrent {
            self.used -= size;
        }
    }

    /// Seconds until more room comes, enough for a call of `size` in the case of a bucket.
    pub fn until_room(&self, size: f64) -> f64 {
        match self.limit.shape {
            Shape::Burst(_) => {
                let next_whole = self.used - self.used.ceil() + 1.0;
                (size - self.remaining()).max(next_whole) / self.rate()
            }
            Shape::SlidingWindow(window) => self.until_expiry(self.log.front(), window),
            Shape::FixedWindow(_) | Shape::Concurrent => self.until_full(),
        }
    }

    pub fn until_full(&self) -> f64 {
        match self.limit.shape {
            Shape::Burst(_) => self.used / self.rate(),
            Shape::FixedWindow(window) => window * (1.0 - (self.now / window + PHASE).fract()),
            Shape::SlidingWindow(window) => self.until_expiry(self.log.back(), window),
            Shape::Concurrent => 0.0,
        }
    }

    /// In whole seconds, as the header has it.
    pub fn retry_after(&self, size: f64) -> u64 {
        self.until_room(size).ceil().max(1.0) as u64
    }

    fn until_expiry(&self, call: Option<&(f64, f64)>, window: f64) -> f64 {
        call.map_or(0.0, |(at, _)| at + window - self.now)
    }
}
