//! One replica's part of a provider's limit, while that limit is short of room.
//!
//! A provider's `remaining` is there for the whole fleet, so a pacer is shown only this part of it.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::{decaying_sum::DecayingSum, lease::Due};
use crate::guard::Allowance;

/// A share is dropped this long after room was last short.
const KEPT: Duration = Duration::from_secs(30);
const COUNT_EVERY: Duration = Duration::from_secs(1);
/// A pacer learns its limits afresh when they change, so smaller changes are ignored.
const WORTH_CHANGING: f64 = 1.4;

/// The replicas that are using one scope.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct ScopeUsage {
    pub replicas: u32,
    /// Their calls, fading over [`QuotaShare::MEMORY`].
    pub calls: f64,
}

#[derive(Debug)]
pub struct QuotaShare {
    part: f64,
    unreported: u32,
    reported: DecayingSum,
    reported_at: Option<Instant>,
    began: Instant,
    short_at: Instant,
}

impl QuotaShare {
    /// In seconds.
    pub const MEMORY: f64 = 2.0;

    pub fn new(now: Instant) -> Self {
        Self {
            part: 1.0,
            unreported: 0,
            reported: DecayingSum::new(Self::MEMORY, now),
            reported_at: None,
            began: now,
            short_at: now,
        }
    }

    /// Whether half of some limit is used. Until then, who has how much matters to nobody.
    pub fn is_short(allowances: &[Allowance]) -> bool {
        allowances.iter().any(|it| it.limit.is_none_or(|limit| it.remaining <= limit / 2))
    }

    /// Counts an answer, and says when the count should be reported.
    pub fn answered(&mut self, now: Instant, is_short: bool) -> Due {
        if self.is_over(now) {
            if !is_short {
                self.part = 1.0;
                return Due::Never;
            }
            *self = Self::new(now);
        }
        if is_short {
            self.short_at = now;
        }
        self.unreported = self.unreported.saturating_add(1);
        // The first to report finds itself alone, so at first each looks again as others arrive.
        let gap = now.duration_since(self.began).div_f64(2.0).min(COUNT_EVERY);
        if self.reported_at.is_none_or(|at| now >= at + gap) { Due::Now } else { Due::Never }
    }

    /// The calls since the last report.
    pub fn report(&mut self, now: Instant) -> u32 {
        self.reported.add(now, self.unreported.into());
        self.reported_at = Some(now);
        std::mem::take(&mut self.unreported)
    }

    /// A busy replica gets the part that it uses, and a quiet one room to grow to an even part.
    pub fn counted(&mut self, now: Instant, census: ScopeUsage) {
        let even = f64::from(census.replicas.max(1)).recip();
        let used = self.reported.get(now) / census.calls.max(1.0);
        let is_settled = now >= self.began + COUNT_EVERY;
        let part = if is_settled { used.clamp(even, 1.0) } else { even };
        if census.replicas <= 1 || (part / self.part).max(self.part / part) > WORTH_CHANGING {
            self.part = part;
        }
    }

    pub fn narrow(&self, allowances: &mut [Allowance]) {
        let part_of = |whole: u64| whole as f64 * self.part;
        for allowance in allowances.iter_mut().filter(|_| self.part < 1.0) {
            allowance.limit = allowance.limit.map(|limit| part_of(limit).ceil() as u64);
            allowance.remaining = part_of(allowance.remaining).round() as u64;
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= self.short_at + KEPT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Unit;

    fn remaining_of_100(share: &QuotaShare) -> u64 {
        let (limit, unit) = (Some(200), Unit::Requests);
        let mut allowances = [Allowance { index: 0, unit, limit, remaining: 100, reset: None }];
        share.narrow(&mut allowances);
        allowances[0].remaining
    }

    #[test]
    fn follows_use_but_never_falls_below_an_even_part() {
        for (own_calls, expected) in [(60, 60), (1, 20)] {
            let t0 = Instant::now();
            let (mut share, now) = (QuotaShare::new(t0), t0 + COUNT_EVERY);
            (0..own_calls).for_each(|_| _ = share.answered(now, true));
            assert_eq!(share.report(now), own_calls);
            share.counted(now, ScopeUsage { replicas: 5, calls: 100.0 });
            assert_eq!(remaining_of_100(&share), expected);

            assert_eq!(share.answered(now + KEPT, false), Due::Never);
            assert_eq!(remaining_of_100(&share), 100);
        }
    }
}
