//! A configured rate limit: governor's GCRA (generic cell rate algorithm), on a clock that the
//! caller moves.
//!
//! GCRA is a token bucket kept as one number, the theoretical arrival time: the instant at which
//! the bucket is full again. This module reads it to predict waits, and moves it for a refund or
//! a correction.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use governor::{
    Quota, RateLimiter,
    clock::{Clock, FakeRelativeClock},
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{NotKeyed, StateStore},
};
use tokio::time::Instant;

use super::{Blocked, Cost, Meter};
use crate::policy::{RateLimit, Timeout, Unit};

/// A waiter woken this late is charged as if on time, or every late timer would lower the rate.
const TIMER_SLACK: Duration = Duration::from_millis(20);

pub struct Limiter {
    gcra: RateLimiter<NotKeyed, ArrivalTime, FakeRelativeClock, NoOpMiddleware<Nanos>>,
    /// A second handle on the state inside `gcra`, which governor has no method to read.
    arrival_time: ArrivalTime,
    /// The zero of governor's clock.
    epoch: Instant,
    unit: Unit,
    burst: NonZeroU32,
    /// The time in which one unit comes back.
    interval: Duration,
    /// When the last blocked call was told to ask again.
    promised: Option<Instant>,
}

/// The theoretical arrival time, in nanoseconds on governor's clock.
#[derive(Clone, Default)]
struct ArrivalTime(Arc<AtomicU64>);

impl ArrivalTime {
    fn get(&self) -> Nanos {
        self.0.load(Relaxed).into()
    }
}

impl StateStore for ArrivalTime {
    type Key = NotKeyed;

    /// Needs no compare-and-swap: its only caller, [`Limiter::take`], has exclusive access.
    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let (decision, next) = decide(Some(self.get()))?;
        self.0.store(next.into(), Relaxed);
        Ok(decision)
    }
}

impl Limiter {
    pub fn new(limit: &RateLimit, now: Instant) -> Self {
        let interval = (limit.period / limit.count.get()).max(Duration::from_nanos(1));
        // governor counts in 64-bit nanoseconds, which a huge burst of slow units would overflow.
        let most = Timeout::NEVER.div_duration_f64(interval) as u32;
        let burst = NonZeroU32::new(most).map_or(NonZeroU32::MIN, |most| limit.burst.min(most));
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let (arrival_time, clock) = (ArrivalTime::default(), FakeRelativeClock::default());
        Self {
            gcra: RateLimiter::new(quota.allow_burst(burst), arrival_time.clone(), clock),
            arrival_time,
            epoch: now,
            unit: limit.unit,
            burst,
            interval,
            promised: None,
        }
    }

    /// The same limit, with as much spent as will have come back by `full_at`.
    pub fn full_by(self, full_at: Instant) -> Self {
        self.set_full_at(full_at);
        self
    }

    /// For a call that was not sent after all.
    pub fn refund(&mut self, cost: Cost) {
        self.give_back(self.units(cost).into());
    }

    /// Makes the charge for a call what it `used`. That may overdraw the bucket.
    pub fn correct(&mut self, now: Instant, charged: Cost, used: u64) {
        let taken = u64::from(self.units(charged));
        match used.checked_sub(taken) {
            Some(more) => self.set_full_at(self.full_at().max(now) + self.time_for(more)),
            None => self.give_back(taken - used),
        }
    }

    fn give_back(&mut self, units: u64) {
        let time = self.time_for(units);
        self.set_full_at(self.epoch + self.full_at().duration_since(self.epoch + time));
    }

    fn set_full_at(&self, at: Instant) {
        let since_epoch = at.duration_since(self.epoch).min(2 * Timeout::NEVER);
        self.arrival_time.0.store(Nanos::from(since_epoch).into(), Relaxed);
    }

    pub fn full_at(&self) -> Instant {
        self.epoch + self.arrival_time.get().into()
    }

    /// Moves governor's clock up to `now`, never back, and returns the time that it then shows.
    fn advance_clock(&self, now: Instant) -> Instant {
        let shown = self.epoch + self.gcra.clock().now().into();
        self.gcra.clock().advance(now.duration_since(shown));
        now.max(shown)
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
        let now = self.advance_clock(on_time.unwrap_or(now));
        if let Ok(Err(not_until)) = self.gcra.check_n(units) {
            let until = now + not_until.wait_time_from(self.gcra.clock().now());
            self.promised = Some(until);
            return Err(Blocked::Until(until));
        }
        Ok(())
    }

    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let burst = u64::from(self.burst.get());
        let units = queued.measured_in(self.unit).min(burst.saturating_mul(queued.requests));
        let owed = self.full_at().duration_since(now) + self.time_for(units);
        now + owed.saturating_sub(self.time_for(burst))
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        now >= self.full_at()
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
    fn rests_once_what_was_taken_has_come_back() {
        let t0 = Instant::now();
        let mut limiter = per_second(Unit::Tokens, 1000, 1000, t0);
        assert!(limiter.is_at_rest(t0));
        let later = t0 + 5000 * MS;
        assert_eq!(limiter.take(later, Cost::of_call(700)), Ok(()));
        assert!(limiter.take(later, Cost::of_call(700)).is_err());
        assert_eq!([699, 700].map(|ms| limiter.is_at_rest(later + ms * MS)), [false, true]);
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
    fn a_correction_gives_back_or_overdraws() {
        let (t0, call) = (Instant::now(), Cost::of_call(600));
        let mut limiter = per_second(Unit::Tokens, 1000, 1000, t0);
        assert_eq!(limiter.take(t0, call), Ok(()));
        limiter.correct(t0, call, 400);
        assert_eq!(limiter.take(t0, call), Ok(()));
        limiter.correct(t0, call, 2600);
        assert_eq!(limiter.take(t0, call), Err(Blocked::Until(t0 + 2600 * MS)));
    }

    #[test]
    fn a_call_above_the_burst_takes_the_whole_bucket() {
        let t0 = Instant::now();
        let mut limiter = per_second(Unit::Tokens, 1000, 1000, t0);
        assert_eq!(limiter.take(t0, Cost::of_call(5000)), Ok(()));
        assert_eq!(limiter.take(t0, Cost::of_call(500)), Err(Blocked::Until(t0 + 500 * MS)));
    }
}
