//! The running count of what a scope has sent, which gives each answer its place in time.

use std::time::Duration;

use tokio::time::Instant;

use crate::guard::Cost;

const SECOND: Duration = Duration::from_secs(1);
/// Calls sent this close together may reach the provider in any order.
pub const REORDERING: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Traffic {
    sends: u64,
    /// All that was sent and not refused.
    total: Cost,
    in_flight: u32,
    seconds: Recent,
    moments: Recent,
}

/// Counts the sends of this period and the one before.
#[derive(Debug, Default)]
struct Recent {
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
    pub(super) beside: u32,
    /// The calls sent in the second or two before.
    pub(super) run_up: u32,
    /// The earlier calls that this one may overtake.
    pub(super) abreast: u32,
}

/// The refusals that led to one pause. They are one piece of news, told by the first one sent.
#[derive(Debug)]
pub struct Refusal {
    pub first: Sent,
    /// How long the provider takes to refuse, and so how late the news of an excess comes.
    pub delay: Duration,
    pub calls: u32,
    /// The calls that the provider was working on.
    pub in_flight: u32,
}

impl Traffic {
    pub fn send(&mut self, now: Instant, cost: Cost) -> Sent {
        self.sends += 1;
        let sent = Sent {
            at: now,
            serial: self.sends,
            cost,
            before: self.total,
            beside: self.in_flight,
            run_up: self.seconds.count(now, SECOND),
            abreast: self.moments.count(now, REORDERING).min(self.in_flight),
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

    pub fn sends(&self) -> u64 {
        self.sends
    }

    pub fn total(&self) -> Cost {
        self.total
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }
}

impl Recent {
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

impl Refusal {
    pub fn new(now: Instant, sent: Sent) -> Self {
        Self { first: sent, delay: now.duration_since(sent.at), calls: 1, in_flight: sent.beside }
    }

    pub fn include(&mut self, sent: Sent, still_in_flight: u32) {
        self.calls += 1;
        self.in_flight = still_in_flight;
        if sent.serial < self.first.serial {
            self.first = sent;
        }
    }

    /// Counts the calls that overtook the first refused one as if they had been sent before it.
    pub fn settle(&mut self, total: Cost) {
        let overtook = total.requests.saturating_sub(self.first.before.requests);
        let overtook = u32::try_from(overtook).unwrap_or(u32::MAX);
        self.first.before = total;
        self.first.run_up = self.first.run_up.saturating_add(overtook);
    }
}
