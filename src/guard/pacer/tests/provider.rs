//! Simulated providers. Times are seconds since the start.

use std::time::Duration;

use crate::{
    demo::{Change, FakeLimiter, ProviderLimit, Shape},
    guard::Allowance,
    policy::Unit,
};

/// The tokens that we estimate for a call of average size.
pub(super) const CALL_TOKENS: f64 = 1000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reset {
    Exact,
    RoundedUp,
    OneSecond,
    NextCall,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Headers {
    pub reset: Reset,
    /// `limit` is this many seconds of the rate; unset, it is the burst.
    pub limit_per: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SimProvider {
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
    pub change: Option<Change>,
    /// The share of the rate that another consumer takes.
    pub rival: f64,
    /// The share of calls that are refused whatever the rate.
    pub stray: f64,
}

impl SimProvider {
    /// What the other consumer leaves of the limit.
    pub fn our_share(&self) -> ProviderLimit {
        ProviderLimit {
            rate: self.rate * (1.0 - self.rival),
            shape: self.shape,
            change: self.change,
        }
    }

    /// How many calls our share of the limit serves in this time.
    pub fn calls_within(&self, seconds: f64) -> usize {
        let limit = self.our_share();
        (1..)
            .take_while(|&calls| limit.seconds_for(f64::from(calls), self.latency) <= seconds)
            .count()
    }

    pub fn allowance(&self, limiter: &FakeLimiter) -> Option<Allowance> {
        let headers = self.headers?;
        let in_millis = |seconds: f64| Duration::from_millis((seconds * 1000.0).ceil() as u64);
        let scale = self.tokens.map_or(1.0, |ratio| ratio * CALL_TOKENS);
        let limit = headers.limit_per.map_or(limiter.depth(), |period| period * limiter.rate());
        Some(Allowance {
            unit: if self.tokens.is_some() { Unit::Tokens } else { Unit::Requests },
            limit: Some((limit * scale) as u64),
            remaining: (limiter.remaining() * scale) as u64,
            reset: match headers.reset {
                Reset::Exact => Some(in_millis(limiter.until_full())),
                Reset::RoundedUp => Some(in_millis(limiter.until_full().ceil())),
                Reset::OneSecond => Some(in_millis(1.0)),
                Reset::NextCall => Some(in_millis(limiter.until_room(1.0))),
                Reset::Absent => None,
            },
        })
    }
}
