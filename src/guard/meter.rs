//! The interface that rate limits, pauses and bulkheads share: each says when the next call may go.

use std::ops;

use tokio::time::Instant;

pub use crate::classify::Allowance;
use crate::policy::Unit;

/// What one or more calls take from a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub requests: u64,
    pub tokens: u64,
}

impl Cost {
    pub fn of_call(tokens: u32) -> Self {
        Self { requests: 1, tokens: tokens.into() }
    }

    pub fn measured_in(self, unit: Unit) -> u64 {
        match unit {
            Unit::Requests | Unit::OutputTokens => self.requests,
            Unit::Tokens => self.tokens,
        }
    }
}

impl ops::Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, tokens: self.tokens + other.tokens }
    }
}

impl ops::Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { requests: self.requests - other.requests, tokens: self.tokens - other.tokens }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// Ask again at this time, or sooner if the meter changes.
    Until(Instant),
    /// Ask again when the meter changes, as when a call in flight ends.
    ForChange,
}

pub trait Meter {
    /// Given to an admitted call, which hands it back when it ends.
    type Receipt;

    /// Lets the call at the head of the line go, and charges for it.
    fn take(&mut self, now: Instant, cost: Cost) -> Result<Self::Receipt, Blocked>;

    /// When the last of `queued` could go, at best. A call that cannot wait so long is refused
    /// at once, so this must never be later than the truth.
    fn earliest(&self, now: Instant, queued: Cost) -> Instant;

    /// True when a new meter would admit no more than this one, so this one can be dropped.
    fn is_at_rest(&self, now: Instant) -> bool;
}
