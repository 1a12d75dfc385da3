//! A configured rate limit: governor's bucket, on a clock that the caller moves.

use std::{num::NonZeroU32, time::Duration};

use governor::{
    Quota, RateLimiter,
    clock::{Clock, FakeRelativeClock},
    middleware::StateInformationMiddleware,
    state::{InMemoryState, NotKeyed},
};
use tokio::time::Instant;

use super::{Blocked, Cost, Meter};
use crate::policy::{RateLimit, Timeout, Unit};

/// A waiter woken this late is charged as if on time, or every late timer would lower the rate.
const TIMER_SLACK: Duration = Duration::from_millis(20);

pub struct Limiter {
    bucket: RateLimiter<NotKeyed, InMemoryState, FakeRelativeClock, StateInformationMiddleware>,
    unit: Unit,
    burst: NonZeroU32,
    /// The time in which one unit comes back.
    interval: Duration,
    /// The time that the bucket's clock shows.
    clock_at: Instant,
    /// No later than when the bucket is full again.
    full_at: Instant,
    promised: Option<Instant>,
}

impl Limiter {
    pub fn new(limit: &RateLimit, now: Instant) -> Self {
        let interval = (limit.period / limit.count.get()).max(Duration::from_nanos(1));
        // governor counts in 64-bit nanoseconds, which a huge burst of slow units would overflow.
        let most = Timeout::NEVER.div_duration_f64(interval) as u32;
        let burst = NonZeroU32::new(most).map_or(NonZeroU32::MIN, |most| limit.burst.min(most));
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let bucket =
            RateLimiter::direct_with_clock(quota.allow_burst(burst), FakeRelativeClock::default());
        Self {
            bucket: bucket.with_middleware(),
            unit: limit.unit,
            burst,
            interval,
            clock_at: now,
            full_at: now,
            promised: None,
        }
    }

    fn time_for(&self, units: u64) -> Duration {
        self.interval.saturating_mul(units.try_into().unwrap_or(u32::MAX)).min(Timeout::NEVER)
    }

    /// A call above the burst takes a full bucket: its cost is an estimate, so the provider,
    /// not seawall, should be the one to say that it can never fit.
    fn units(&self, cost: Cost) -> u32 {
        cost.measured_in(self.unit).min(self.burst.get().into()) as u32
    }
}

impl Meter for Limiter {
    type Receipt = ();

    fn take(&mut self, now: Instant, cost: Cost) -> Result<(), Blocked> {
        let Some(units) = NonZeroU32::new(self.units(cost)) else { return Ok(()) };
        let on_time = self.promised.take().filter(|&at| at <= now && now <= at + TIMER_SLACK);
        let now = on_time.unwrap_or(now).max(self.clock_at);
        self.bucket.clock().advance(now - self.clock_at);
        self.clock_at = now;
        if let Ok(Err(refusal)) = self.bucket.check_n(units) {
            let until = now + refusal.wait_time_from(self.bucket.clock().now());
            self.promised = Some(until);
            return Err(Blocked::Until(until));
        }
        self.full_at = self.full_at.max(now) + self.time_for(units.get().into());
        Ok(())
    }

    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let burst = u64::from(self.burst.get());
        let units = queued.measured_in(self.unit).min(burst.saturating_mul(queued.requests));
        let owed = self.full_at.duration_since(now) + self.time_for(units);
        now + owed.saturating_sub(self.time_for(burst))
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        now >= self.full_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn per_second(unit: Unit, count: u32, burst: u32, now: Instant) -> Limiter {
        let limit = RateLimit {
            unit,
            count: count.try_into().unwrap(),
            period: 1000 * MS,
            burst: burst.try_into().unwrap(),
            per: Vec::new(),
            fleet_wide: true,
        };
        Limiter::new(&limit, now)
    }

    #[test]
    fn lets_a_burst_through_and_then_keeps_the_rate() {
        let t0 = Instant::now();
        let mut limiter = per_second(Unit::Requests, 10, 2, t0);
        let call = Cost::of_call(0);
        assert_eq!([limiter.take(t0, call), limiter.take(t0, call)], [Ok(()), Ok(())]);
        assert_eq!(limiter.take(t0, call), Err(Blocked::Until(t0 + 100 * MS)));
        assert_eq!(limiter.earliest(t0, call + call + call), t0 + 300 * MS);
    }

    #[test]
    fn an_idle_spell_earns_no_more_than_the_burst() {
        let t0 = Instant::now();
        let mut limiter = per_second(Unit::Requests, 10, 3, t0);
        let later = t0 + 60_000 * MS;
        assert_eq!((0..9).filter(|_| limiter.take(later, Cost::of_call(0)).is_ok()).count(), 3);
    }

    #[test]
    fn late_timers_do_not_lower_the_rate() {
        let t0 = Instant::now();
        let mut limiter = per_second(Unit::Requests, 100, 1, t0);
        let (mut now, mut passed) = (t0, 0);
        while now < t0 + 1000 * MS {
            match limiter.take(now, Cost::of_call(0)) {
                Err(Blocked::Until(at)) => now = at + 3 * MS,
                _ => passed += 1,
            }
        }
        assert_eq!(passed, 100);
    }

    #[test]
    fn a_call_above_the_burst_takes_the_whole_bucket() {
        let t0 = Instant::now();
        let mut limiter = per_second(Unit::Tokens, 1000, 1000, t0);
        assert_eq!(limiter.take(t0, Cost::of_call(5000)), Ok(()));
        assert_eq!(limiter.take(t0, Cost::of_call(500)), Err(Blocked::Until(t0 + 500 * MS)));
    }
}
