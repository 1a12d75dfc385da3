//! The retry budget: retries are earned by first sends, so failure cannot multiply traffic.
//!
//! A written share counts every retry. `auto` counts only those that fail, as gRPC's retry
//! throttling does: retries that succeed are no storm. And it stops only calls like those.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{Footprint, Traits};
use crate::policy::RetryBudget;

/// Earned retries expire after one to two periods, so a calm hour cannot fund a retry storm.
const PERIOD: Duration = Duration::from_secs(10);
/// Retries that need no earning, for bursts and quiet callers.
const RESERVE: f64 = 100.0;
const RESERVE_REFILL: f64 = 10.0;
/// Under `auto`, what a first send earns, and a retry that succeeds.
const AUTO_SHARE: f64 = 0.1;
const SUCCESS_EARNS: f64 = 3.0;
/// Successes may take far longer than failures, so a retry in flight lends this much meanwhile.
const IN_FLIGHT_LENDS: f64 = 2.0;
/// The failed retries by which `auto` tells which calls are hopeless.
const SAMPLE: usize = 16;
/// Fewer of them that are alike may have been unlucky.
const MIN_BLAMED: usize = 3;

#[derive(Debug)]
pub struct Budget {
    period_start: Instant,
    earned: f64,
    earned_before: f64,
    reserve: f64,
    failed: VecDeque<Traits>,
}

impl Budget {
    pub fn new(now: Instant) -> Self {
        Self {
            period_start: now,
            earned: 0.0,
            earned_before: 0.0,
            reserve: RESERVE,
            failed: VecDeque::new(),
        }
    }

    pub fn first_send(&mut self, now: Instant, policy: RetryBudget) {
        self.advance(now);
        self.earned += if let RetryBudget::Share(share) = policy { share } else { AUTO_SHARE };
    }

    /// Whether a call that has been sent `sends` times may go again.
    pub fn allows_retry(
        &mut self,
        now: Instant,
        policy: RetryBudget,
        (call, sends): (&Traits, u32),
        retries_in_flight: usize,
    ) -> bool {
        self.advance(now);
        let balance = self.earned_before + self.earned + self.reserve;
        match policy {
            RetryBudget::Off => true,
            RetryBudget::Share(share) => {
                let allows = share > 0.0 && balance >= 1.0;
                if allows {
                    self.spend();
                }
                allows
            }
            // A call that has failed twice is the likelier to be hopeless, so it gives way first.
            RetryBudget::Auto => {
                let needed = if sends > 1 { RESERVE / 2.0 } else { 1.0 };
                balance + IN_FLIGHT_LENDS * retries_in_flight as f64 >= needed
                    || !Footprint::of(self.failed.iter().copied(), MIN_BLAMED).covers(call)
            }
        }
    }

    /// `failed` is the call, if its retry failed too.
    pub fn retry_ended(&mut self, now: Instant, policy: RetryBudget, failed: Option<Traits>) {
        self.advance(now);
        match (policy, failed) {
            (RetryBudget::Auto, Some(call)) => {
                self.spend();
                self.failed.truncate(SAMPLE - 1);
                self.failed.push_front(call);
            }
            (RetryBudget::Auto, None) => self.earned += SUCCESS_EARNS,
            _ => {}
        }
    }

    /// Takes first from what lapses soonest. A debt lapses as earnings do.
    fn spend(&mut self) {
        if self.earned_before >= 1.0 {
            self.earned_before -= 1.0;
        } else if self.earned < 1.0 && self.reserve >= 1.0 {
            self.reserve -= 1.0;
        } else {
            self.earned -= 1.0;
        }
    }

    fn advance(&mut self, now: Instant) {
        let elapsed = now.duration_since(self.period_start);
        if elapsed < PERIOD {
            return;
        }
        let periods = elapsed.div_duration_f64(PERIOD);
        self.earned_before = if periods < 2.0 { self.earned } else { 0.0 };
        self.earned = 0.0;
        self.reserve = (self.reserve + RESERVE_REFILL * periods).min(RESERVE);
        self.period_start = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUARTER: RetryBudget = RetryBudget::Share(0.25);

    fn request(id: u64) -> Traits {
        Traits::default().with(crate::guard::Trait::Request, id)
    }

    fn spend_all(budget: &mut Budget, now: Instant) -> usize {
        std::iter::from_fn(|| budget.allows_retry(now, QUARTER, (&request(1), 1), 0).then_some(()))
            .count()
    }

    #[test]
    fn allows_the_share_of_first_sends_plus_the_reserve() {
        let now = Instant::now();
        let mut budget = Budget::new(now);
        (0..1000).for_each(|_| budget.first_send(now, QUARTER));
        assert_eq!(spend_all(&mut budget, now), 350);
    }

    #[test]
    fn old_earnings_lapse_and_the_reserve_returns() {
        let now = Instant::now();
        let mut budget = Budget::new(now);
        spend_all(&mut budget, now);
        (0..1000).for_each(|_| budget.first_send(now, QUARTER));
        assert_eq!(spend_all(&mut budget, now + 3 * PERIOD), 30);
        assert_eq!(spend_all(&mut budget, now + 100 * PERIOD), 100);
    }

    /// The retries that 1,000 failed first sends get, when every so many of those succeeds.
    fn retries_under_auto(succeeds_every: usize) -> usize {
        let (now, mut retries) = (Instant::now(), 0);
        let mut budget = Budget::new(now);
        for _ in 0..1000 {
            budget.first_send(now, RetryBudget::Auto);
            if budget.allows_retry(now, RetryBudget::Auto, (&request(1), 1), 0) {
                retries += 1;
                budget.retry_ended(
                    now,
                    RetryBudget::Auto,
                    (retries % succeeds_every != 0).then(|| request(1)),
                );
            }
        }
        retries
    }

    #[test]
    fn one_hopeless_request_costs_no_other_its_retries() {
        let now = Instant::now();
        let mut budget = Budget::new(now);
        (0..500).for_each(|_| budget.retry_ended(now, RetryBudget::Auto, Some(request(1))));
        let allows = |id| budget.allows_retry(now, RetryBudget::Auto, (&request(id), 1), 0);
        assert_eq!([1, 2].map(allows), [false, true]);
    }

    #[test]
    fn auto_stops_only_retries_that_fail() {
        assert_eq!(retries_under_auto(3), 1000);
        assert!((199..=200).contains(&retries_under_auto(usize::MAX)));
    }
}
