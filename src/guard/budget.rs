//! The retry budget: retries are earned by first sends, so failure cannot multiply traffic.

use std::time::Duration;

use tokio::time::Instant;

/// Earned retries expire after one to two periods, so a calm hour cannot fund a retry storm.
const PERIOD: Duration = Duration::from_secs(10);
/// Retries that need no earning, for bursts and quiet callers.
const RESERVE: f64 = 100.0;
const RESERVE_REFILL: f64 = 10.0;

#[derive(Debug)]
pub struct Budget {
    period_start: Instant,
    earned: f64,
    earned_before: f64,
    reserve: f64,
}

impl Budget {
    pub fn new(now: Instant) -> Self {
        Self { period_start: now, earned: 0.0, earned_before: 0.0, reserve: RESERVE }
    }

    pub fn earn(&mut self, now: Instant, share: f64) {
        self.advance(now);
        self.earned += share;
    }

    pub fn try_spend(&mut self, now: Instant) -> bool {
        self.advance(now);
        let balances = [&mut self.earned_before, &mut self.earned, &mut self.reserve];
        balances
            .into_iter()
            .find(|balance| **balance >= 1.0)
            .map(|balance| *balance -= 1.0)
            .is_some()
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

    fn spend_all(budget: &mut Budget, now: Instant) -> usize {
        std::iter::from_fn(|| budget.try_spend(now).then_some(())).count()
    }

    #[test]
    fn allows_the_share_of_first_sends_plus_the_reserve() {
        let now = Instant::now();
        let mut budget = Budget::new(now);
        (0..1000).for_each(|_| budget.earn(now, 0.25));
        assert_eq!(spend_all(&mut budget, now), 350);
    }

    #[test]
    fn old_earnings_lapse_and_the_reserve_returns() {
        let now = Instant::now();
        let mut budget = Budget::new(now);
        spend_all(&mut budget, now);
        (0..1000).for_each(|_| budget.earn(now, 0.25));
        assert_eq!(spend_all(&mut budget, now + 3 * PERIOD), 30);
        assert_eq!(spend_all(&mut budget, now + 100 * PERIOD), 100);
    }
}
