//! Estimates a provider's limit on concurrent calls.
//!
//! The evidence is that throttles recur at one number of calls in flight, and that no call is
//! accepted above it. The cap is then probed upwards in steps that double, as in TCP's slow start.

use std::time::Duration;

use tokio::time::Instant;

use super::{Sent, sends::ThrottleEvent};
use crate::guard::Blocked;

/// Probes get further apart by this much each time that one is throttled.
const PROBE_GAP: Duration = Duration::from_millis(250);
/// A throttled probe pauses everyone, so probes are also many pauses apart.
const PAUSES_PER_PROBE: u32 = 6;
/// Extra delay for a probe while no call has been admitted. A throttled call returns to the head of
/// the line, so it would otherwise be every probe and use up its attempts.
const STANDSTILL: Duration = Duration::from_secs(1);
/// Our count includes calls on the wire, so it may be off the provider's by a few.
const MISCOUNT: u32 = 4;

#[derive(Debug)]
pub(super) struct ConcurrencyEstimator {
    /// The number in flight at a throttle, and how many throttles since have come at the same
    /// number.
    refused_at: u32,
    repeats: u32,
    /// Throttles at other numbers. More of them raise the `repeats` needed to set a cap.
    misses: u32,
    /// The most in flight at any send since the last throttle, and how many sends saw so many.
    highest: (u32, u32),
    limit: Option<ConcurrencyCap>,
    last_needed: Instant,
}

#[derive(Debug)]
struct ConcurrencyCap {
    calls: u32,
    /// When to raise `calls` by `step`, which doubles for as long as nothing is throttled.
    probe_at: Instant,
    step: u32,
    /// The time after which a probe that has not been throttled counts as accepted.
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

    /// Records a throttle, and says whether a concurrency limit accounts for it.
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
