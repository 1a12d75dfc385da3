//! Counts a scope's sends, so that each response can be placed in the order sent.

use std::time::Duration;

use tokio::time::Instant;

use crate::guard::Cost;

const SECOND: Duration = Duration::from_secs(1);
/// Calls sent this close together may reach the provider in any order.
pub(super) const REORDERING: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct SendCounter {
    last_serial: u64,
    /// All that was sent and not throttled.
    total: Cost,
    in_flight: u32,
    seconds: WindowCounter,
    moments: WindowCounter,
}

/// Counts the sends of this period and the one before.
#[derive(Debug, Default)]
struct WindowCounter {
    began: Option<Instant>,
    this: u32,
    last: u32,
}

/// The receipt for one send.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub(super) at: Instant,
    /// Counts from 1, in the order sent.
    pub(super) serial: u64,
    pub(super) cost: Cost,
    /// The scope's total before this call.
    pub(super) before: Cost,
    /// The other calls that were in flight.
    pub(super) in_flight: u32,
    /// The calls sent in the second or two before.
    pub(super) recent_sends: u32,
    /// The earlier calls that this one may overtake.
    pub(super) may_overtake: u32,
}

/// The throttles that led to one pause. They count as one event, dated by the first call sent.
#[derive(Debug)]
pub(super) struct ThrottleEvent {
    pub first: Sent,
    /// The time from the send to its throttle: the delay of the feedback.
    pub delay: Duration,
    pub calls: u32,
    /// The calls that the provider was working on.
    pub in_flight: u32,
}

impl SendCounter {
    pub fn send(&mut self, now: Instant, cost: Cost) -> Sent {
        self.last_serial += 1;
        let sent = Sent {
            at: now,
            serial: self.last_serial,
            cost,
            before: self.total,
            in_flight: self.in_flight,
            recent_sends: self.seconds.count(now, SECOND),
            may_overtake: self.moments.count(now, REORDERING).min(self.in_flight),
        };
        self.total = self.total + cost;
        self.in_flight += 1;
        sent
    }

    pub fn refund(&mut self, sent: Sent) {
        self.total.requests = self.total.requests.saturating_sub(sent.cost.requests);
        self.total.tokens = self.total.tokens.saturating_sub(sent.cost.tokens);
    }

    pub fn finish(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn total(&self) -> Cost {
        self.total
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }
}

impl WindowCounter {
    /// Adds a send, and returns how many came before it.
    fn count(&mut self, now: Instant, period: Duration) -> u32 {
        let age = self.began.map_or(Duration::MAX, |began| now.duration_since(began));
        if age >= period {
            *self = Self {
                began: Some(now),
                this: 0,
                last: if age < 2 * period { self.this } else { 0 },
            };
        }
        self.this += 1;
        self.last + self.this - 1
    }
}

impl ThrottleEvent {
    pub fn new(now: Instant, sent: Sent) -> Self {
        Self {
            first: sent,
            delay: now.duration_since(sent.at),
            calls: 1,
            in_flight: sent.in_flight,
        }
    }

    pub fn include(&mut self, sent: Sent, still_in_flight: u32) {
        self.calls += 1;
        self.in_flight = still_in_flight;
        if sent.serial < self.first.serial {
            self.first = sent;
        }
    }

    /// Counts the calls that overtook the first throttled one as if they had been sent before it.
    pub fn settle(&mut self, total: Cost) {
        let overtook = total.requests.saturating_sub(self.first.before.requests);
        let overtook = u32::try_from(overtook).unwrap_or(u32::MAX);
        self.first.before = total;
        self.first.recent_sends = self.first.recent_sends.saturating_add(overtook);
    }
}
