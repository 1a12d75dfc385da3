//! Finds a limit on the calls in flight. Its mark is that refusals keep coming at one number,
//! and that nothing gets in above it.

use std::time::Duration;

use tokio::time::Instant;

use super::{Sent, sends::ThrottleEvent};
use crate::guard::Blocked;

/// Probes get further apart by this much each time that one is refused.
const PROBE_GAP: Duration = Duration::from_millis(250);
/// A refused probe pauses everyone, so probes are also many pauses apart.
const PAUSES_PER_PROBE: u32 = 6;
/// A refused call returns to the head of the line. Until a place comes free it would be the next
/// probe too, and use up its attempts, so that probe waits longer.
const STANDSTILL: Duration = Duration::from_secs(1);
/// Our count includes calls on the wire, so it may be off the provider's by a few.
const MISCOUNT: u32 = 4;

#[derive(Debug)]
pub struct ConcurrencyEstimator {
    /// The number in flight at a refusal, and how many since have come at the same number.
    refused_at: u32,
    repeats: u32,
    /// Refusals at other numbers. The more there were, the more repeats it takes to convince.
    misses: u32,
    /// The most in flight at any send since the last refusal, and how many sends saw so many.
    highest: (u32, u32),
    limit: Option<ConcurrencyCap>,
    last_needed: Instant,
}

#[derive(Debug)]
struct ConcurrencyCap {
    calls: u32,
    /// When to raise `calls` by `step`, which doubles for as long as nothing is refused.
    probe_at: Instant,
    step: u32,
    /// The time after which a probe that has not been refused counts as accepted.
    verdict_after: Duration,
    /// Added to `probe_at` until a call has been let through.
    standstill: Duration,
}

impl ConcurrencyEstimator {
    pub fn new(now: Instant) -> Self {
        Self {
            refused_at: 0,
            repeats: 0,
            misses: 0,
            highest: (0, 0),
            limit: None,
            last_needed: now,
        }
    }

    pub fn limit(&self) -> Option<u32> {
        self.limit.as_ref().map(|limit| limit.calls)
    }

    pub fn last_needed(&self) -> Instant {
        self.last_needed
    }

    /// Takes in a refusal, and says whether the number in flight accounts for it.
    pub fn explains(&mut self, event: &ThrottleEvent, resumed: Instant) -> bool {
        let seen = event.in_flight;
        let was_believed = self.limit.take().is_some();
        let (highest, times) = std::mem::take(&mut self.highest);
        let accepted_at = highest.saturating_sub(u32::from(times <= event.calls));
        let was_highest = accepted_at < seen + seen / 10 + event.calls - 1;
        let tolerance = (self.refused_at / if was_believed { 8 } else { 32 }).min(MISCOUNT);
        let is_alike = seen > 0 && seen.abs_diff(self.refused_at) <= tolerance;
        if is_alike && (was_believed || was_highest) {
            self.repeats = (self.repeats + 1).min(8);
        } else {
            (self.refused_at, self.repeats) = (seen, 0);
            self.misses = (self.misses + if was_believed { 3 } else { 1 }).min(9);
        }
        if self.repeats <= self.misses / 3 {
            return false;
        }
        let pauses = resumed.duration_since(event.first.at) * PAUSES_PER_PROBE;
        self.limit = Some(ConcurrencyCap {
            calls: seen,
            probe_at: resumed + (PROBE_GAP * self.repeats).max(pauses * self.repeats.min(2)),
            step: 1,
            verdict_after: event.delay * 2 + Duration::from_millis(50),
            standstill: STANDSTILL * self.repeats.min(4).pow(2),
        });
        true
    }

    pub fn check(&mut self, now: Instant, in_flight: u32) -> Result<(), Blocked> {
        let Some(limit) = self.limit.as_mut().filter(|limit| in_flight >= limit.calls) else {
            return Ok(());
        };
        self.last_needed = now;
        if now < limit.probe_at + limit.standstill {
            return Err(Blocked::Until(limit.probe_at + limit.standstill));
        }
        limit.calls = in_flight.saturating_add(limit.step);
        limit.step = limit.step.saturating_mul(2);
        limit.probe_at = now + limit.verdict_after;
        Ok(())
    }

    pub fn admit(&mut self, sent: Sent) {
        let (highest, times) = self.highest;
        if sent.in_flight >= highest {
            self.highest = (
                sent.in_flight,
                if sent.in_flight == highest { times.saturating_add(1) } else { 1 },
            );
        }
        if let Some(limit) = &mut self.limit {
            limit.standstill = Duration::ZERO;
        }
    }
}
