//! A limit on calls in flight: additive increase, and back to the number at which a throttle came.

use std::time::Duration;

use tokio::time::Instant;

use super::Sent;

/// Sends that fill the cap before one more is tried.
const PATIENCE: u32 = 25;
/// While no call ends, one more is tried after as long as the cap has stood, within these bounds.
/// So a cap that an outage only seemed to show does not last for as long as answers take.
const MIN_WAIT: Duration = Duration::from_millis(200);
const MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct FlightCap {
    pub most: u32,
    /// The number on which two throttles last agreed. Lone throttles may be chance, and would lower
    /// the cap without end, so they take it only one below this.
    agreed: u32,
    since: Instant,
    last_send: Instant,
    sends_at_cap: u32,
}

impl FlightCap {
    /// There is a cap if this throttle met as many in flight as the `earlier` one, and no accepted
    /// send between them met more.
    pub fn after_throttle(
        known: Option<Self>,
        now: Instant,
        sent: Sent,
        earlier: Sent,
    ) -> Option<Self> {
        let is_crowd = sent.in_flight >= 2.max(sent.peak) && sent.in_flight == earlier.in_flight;
        let at_cap = known.as_ref().filter(|cap| sent.in_flight + 1 >= cap.most.max(cap.agreed));
        let agreed = if is_crowd { sent.in_flight } else { at_cap?.agreed };
        Some(Self {
            most: sent.in_flight.max(1),
            agreed,
            since: known.map_or(now, |cap| cap.since),
            last_send: sent.at,
            sends_at_cap: 0,
        })
    }

    /// Until when a call must wait, unless another ends first.
    pub fn blocks(&mut self, now: Instant, in_flight: u32) -> Option<Instant> {
        if in_flight < self.most {
            return None;
        }
        let due = self.last_send + (self.last_send - self.since).clamp(MIN_WAIT, MAX_WAIT);
        if now >= due {
            (self.most, self.sends_at_cap) = (in_flight + 1, in_flight.max(PATIENCE));
        }
        (now < due).then_some(due)
    }

    pub fn charge(&mut self, sent: Sent) {
        self.last_send = sent.at;
        if sent.in_flight + 1 >= self.most {
            self.sends_at_cap += 1;
            let overdue = self.sends_at_cap.checked_sub(PATIENCE.max(self.most));
            self.most += overdue.map_or(0, |sends| 1 + sends / 4);
        }
    }
}
