//! Simulated providers. Times are seconds since the start.

use std::{collections::VecDeque, time::Duration};

use crate::{guard::Allowance, policy::Unit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Bucket {
        burst: f64,
    },
    Fixed {
        window: f64,
    },
    Sliding {
        window: f64,
    },
    /// `rate` calls at once.
    Concurrent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reset {
    Exact,
    RoundedUp,
    OneSecond,
    NextCall,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headers {
    pub reset: Reset,
    /// `limit` is this many seconds of the rate; unset, it is the burst.
    pub limit_per: Option<f64>,
    pub stamped_on_reply: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Provider {
    pub shape: Shape,
    /// Calls of average size a second.
    pub rate: f64,
    pub latency: f64,
    /// Each latency is off by up to this share.
    pub spread: f64,
    pub headers: Option<Headers>,
    pub retry_after: bool,
    /// The limit counts tokens: this many for each that we estimate.
    pub tokens: Option<f64>,
    /// At this time the rate is multiplied by this.
    pub change: Option<(f64, f64)>,
    /// The share of the rate that another consumer takes.
    pub rival: f64,
}

impl Provider {
    /// How many calls can be served in about this time, starting from rest.
    pub fn calls_within(&self, seconds: f64) -> usize {
        let changed = self.change.map_or(0.0, |(at, factor)| (seconds - at) * (factor - 1.0));
        let calls = self.rate * (seconds + changed) * (1.0 - self.rival);
        match self.shape {
            Shape::Bucket { burst } => (calls + burst) as usize,
            Shape::Fixed { .. } | Shape::Sliding { .. } => calls as usize,
            Shape::Concurrent => (calls / self.latency) as usize,
        }
    }
}

/// The tokens that we estimate for a call of average size.
pub const CALL_TOKENS: f64 = 1000.0;

/// A limit's state, in calls of average size.
#[derive(Clone)]
pub struct Limiter {
    provider: Provider,
    now: f64,
    used: f64,
    log: VecDeque<(f64, f64)>,
}

/// Windows do not start when the load does.
const PHASE: f64 = 0.37;

impl Limiter {
    pub fn new(provider: Provider) -> Self {
        Self { provider, now: 0.0, used: 0.0, log: VecDeque::new() }
    }

    fn rate(&self) -> f64 {
        let change = self.provider.change.filter(|&(at, _)| self.now >= at);
        self.provider.rate * change.map_or(1.0, |(_, factor)| factor)
    }

    fn depth(&self) -> f64 {
        match self.provider.shape {
            Shape::Bucket { burst } => burst,
            Shape::Fixed { window } | Shape::Sliding { window } => window * self.rate(),
            Shape::Concurrent => self.rate(),
        }
    }

    pub fn advance(&mut self, now: f64) {
        match self.provider.shape {
            Shape::Bucket { .. } => {
                self.used = (self.used - (now - self.now) * self.rate()).max(0.0)
            }
            Shape::Fixed { window } => {
                if (now / window + PHASE).floor() > (self.now / window + PHASE).floor() {
                    self.used = 0.0;
                }
            }
            Shape::Sliding { window } => {
                while let Some((_, size)) = self.log.pop_front_if(|(at, _)| *at + window <= now) {
                    self.used -= size;
                }
            }
            Shape::Concurrent => {}
        }
        self.now = now;
    }

    pub fn admit(&mut self, size: f64) -> bool {
        let fits = self.used + size <= self.depth() + 1e-9;
        if fits {
            self.used += size;
            if let Shape::Sliding { .. } = self.provider.shape {
                self.log.push_back((self.now, size));
            }
        }
        fits
    }

    pub fn complete(&mut self, size: f64) {
        if self.provider.shape == Shape::Concurrent {
            self.used -= size;
        }
    }

    /// The time until a call of `size` would fit, and until a full refill.
    fn waits(&self, size: f64) -> (f64, f64) {
        match self.provider.shape {
            Shape::Bucket { burst } => {
                let next = (self.used + size - burst).max(self.used - self.used.ceil() + 1.0);
                (next / self.rate(), self.used / self.rate())
            }
            Shape::Fixed { window } => {
                let end = window * (1.0 - (self.now / window + PHASE).fract());
                (end, end)
            }
            Shape::Sliding { window } => {
                let expiry =
                    |call: Option<&(f64, f64)>| call.map_or(0.0, |c| c.0 + window - self.now);
                (expiry(self.log.front()), expiry(self.log.back()))
            }
            Shape::Concurrent => (0.0, 0.0),
        }
    }

    pub fn retry_after(&self, size: f64) -> Option<Duration> {
        let wait = self.waits(size).0.ceil().max(1.0);
        self.provider.retry_after.then(|| Duration::from_secs_f64(wait))
    }

    pub fn allowance(&self) -> Option<Allowance> {
        let headers = self.provider.headers?;
        let (next, full) = self.waits(1.0);
        let in_millis = |seconds: f64| Duration::from_millis((seconds * 1000.0).ceil() as u64);
        let scale = self.provider.tokens.map_or(1.0, |ratio| ratio * CALL_TOKENS);
        let limit = headers.limit_per.map_or(self.depth(), |period| period * self.rate());
        Some(Allowance {
            index: 0,
            unit: if self.provider.tokens.is_some() { Unit::Tokens } else { Unit::Requests },
            limit: Some((limit * scale) as u64),
            remaining: ((self.depth() - self.used + 1e-9) * scale) as u64,
            reset: match headers.reset {
                Reset::Exact => Some(in_millis(full)),
                Reset::RoundedUp => Some(in_millis(full.ceil())),
                Reset::OneSecond => Some(in_millis(1.0)),
                Reset::NextCall => Some(in_millis(next)),
                Reset::Absent => None,
            },
        })
    }
}
