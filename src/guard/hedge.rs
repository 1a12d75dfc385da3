//! When a hedged request goes out, and how many may. See "The Tail at Scale" (Dean and Barroso,
//! 2013).

use std::time::Duration;

/// No learned delay is shorter: below it, a busy scheduler looks like a slow provider.
pub const MIN_HEDGE_DELAY: Duration = Duration::from_millis(25);
/// Successes that must be timed before anything is called unusual.
const MIN_SAMPLES: u16 = 20;
/// At this many samples all counts are halved, so the last few hundred weigh the most.
const MAX_SAMPLES: u16 = 512;
/// Each bucket ends 19% above the last, from 1 ms to 17 minutes.
const BUCKETS_PER_DOUBLING: f64 = 4.0;
const BUCKETS: usize = 81;
/// The delay is `MARGIN` times this quantile. A higher one would lie inside the tail that is to be
/// cut, and with no margin one call in ten would be hedged where there is no tail at all.
const QUANTILE: f64 = 0.9;
const MARGIN: f64 = 1.5;
/// A send that takes so many delays is a straggler: a hedge would have saved most of its time.
const STRAGGLER: u32 = 4;
const MIN_STRAGGLERS: u16 = 3;
const MIN_STRAGGLER_SHARE: f64 = 0.01;

/// Hedges that need no earning, for a route's first calls.
const INITIAL_BALANCE: f64 = 10.0;
const MAX_BALANCE: f64 = 20.0;
/// Kept for sends that are far overdue, lest those that are merely slow spend all that stalls need.
const RESERVE: f64 = 5.0;

/// How long the sends of one kind of call take to deliver: a histogram with logarithmic buckets
/// and exponential decay.
#[derive(Debug)]
pub struct LatencyHistogram {
    counts: [u16; BUCKETS],
    total: u16,
    stragglers: u16,
}

/// A tail of latency that hedging would cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatencyTail {
    pub median: Duration,
    /// This share of sends took longer than `beyond`.
    pub share: f64,
    pub beyond: Duration,
}

/// A token bucket that calls fill and hedges drain, as in gRPC's retry throttling.
#[derive(Debug)]
pub struct HedgeBudget {
    balance: f64,
}

impl Default for LatencyHistogram {
    fn default() -> Self {
        Self { counts: [0; BUCKETS], total: 0, stragglers: 0 }
    }
}

impl LatencyHistogram {
    pub fn delivered(&mut self, took: Duration) {
        self.given_up(took);
        let bucket = ((took.as_secs_f64() * 1e3).log2() * BUCKETS_PER_DOUBLING).ceil() as usize;
        self.counts[bucket.min(BUCKETS - 1)] += 1;
        self.total += 1;
        if self.total >= MAX_SAMPLES {
            self.counts.iter_mut().for_each(|count| *count /= 2);
            (self.total, self.stragglers) = (self.counts.iter().sum(), self.stragglers / 2);
        }
    }

    /// For a send that failed or was cancelled. It says nothing of how long a success takes.
    pub fn given_up(&mut self, after: Duration) {
        if self.hedge_delay().is_some_and(|delay| after > STRAGGLER * delay) {
            self.stragglers = self.stragglers.saturating_add(1);
        }
    }

    /// `None` until enough is known.
    pub fn hedge_delay(&self) -> Option<Duration> {
        (self.total >= MIN_SAMPLES)
            .then(|| self.quantile(QUANTILE).mul_f64(MARGIN).max(MIN_HEDGE_DELAY))
    }

    /// `None` too when so many straggle that it is an outage, and no tail.
    pub fn tail(&self) -> Option<LatencyTail> {
        let share = f64::from(self.stragglers) / f64::from(self.total.max(1));
        let is_tail = (MIN_STRAGGLER_SHARE..=1.0 - QUANTILE).contains(&share);
        (is_tail && self.stragglers >= MIN_STRAGGLERS).then_some(())?;
        let beyond = STRAGGLER * self.hedge_delay()?;
        Some(LatencyTail { median: self.quantile(0.5), share, beyond })
    }

    /// The upper end of the bucket that holds it.
    fn quantile(&self, quantile: f64) -> Duration {
        let (rank, mut seen) = ((quantile * f64::from(self.total)).ceil() as u16, 0);
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        let doublings = bucket.unwrap_or(BUCKETS - 1) as f64 / BUCKETS_PER_DOUBLING;
        Duration::from_secs_f64(doublings.exp2() / 1e3)
    }
}

impl Default for HedgeBudget {
    fn default() -> Self {
        Self { balance: INITIAL_BALANCE }
    }
}

impl HedgeBudget {
    pub fn earn(&mut self, share: f64) {
        self.balance = (self.balance + share).min(MAX_BALANCE);
    }

    /// Takes one hedge, for a send that has `waited` so long where the hedge was due after `delay`.
    pub fn try_spend(&mut self, waited: Duration, delay: Duration) -> bool {
        let kept = if waited >= 2 * delay { 0.0 } else { RESERVE };
        let allows = self.balance >= kept + 1.0;
        self.balance -= f64::from(allows);
        allows
    }

    /// Gives back a hedge that was not sent after all.
    pub fn refund(&mut self) {
        self.earn(1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn histogram_of(count: u64, mut millis: impl FnMut(u64) -> u64) -> LatencyHistogram {
        let mut histogram = LatencyHistogram::default();
        (0..count).for_each(|number| histogram.delivered(ms(millis(number))));
        histogram
    }

    #[test]
    fn the_delay_lies_above_the_usual_times_and_below_a_tail() {
        assert_eq!(histogram_of(19, |_| 250).hedge_delay(), None);
        for one_in in [12, 33, u64::MAX] {
            let time = |number| if number % one_in == 11 { 8000 } else { 200 + number % 100 };
            let delay = histogram_of(1000, time).hedge_delay().unwrap();
            assert!((ms(400)..ms(550)).contains(&delay), "{delay:?}");
        }
        assert_eq!(histogram_of(100, |_| 0).hedge_delay(), Some(MIN_HEDGE_DELAY));
        assert!(histogram_of(100, |_| u64::MAX).hedge_delay() > Some(ms(1_000_000)));
    }

    #[test]
    fn the_delay_follows_a_change_in_either_direction() {
        let slower = histogram_of(5060, |number| if number < 5000 { 100 } else { 1000 });
        assert!(slower.hedge_delay() > Some(ms(1000)));
        let faster = histogram_of(6200, |number| if number < 5000 { 1000 } else { 100 });
        assert!(faster.hedge_delay() < Some(ms(200)));
    }

    #[test]
    fn stragglers_are_a_tail_and_a_wide_spread_or_an_outage_is_not() {
        let mut stalling = histogram_of(200, |_| 250);
        (0..6).for_each(|_| stalling.given_up(ms(10_000)));
        assert_eq!(stalling.tail().map(|tail| tail.share), Some(0.03));
        (0..100).for_each(|_| stalling.given_up(ms(10_000)));
        assert_eq!(stalling.tail(), None);

        let mut rng = fastrand::Rng::with_seed(0);
        let hundredfold = |_| (100.0 * 100_f64.powf(rng.f64())) as u64;
        assert_eq!(histogram_of(1000, hundredfold).tail(), None);
    }

    #[test]
    fn the_budget_allows_its_share_and_keeps_some_for_the_far_overdue() {
        let mut budget = HedgeBudget::default();
        let hedges = (0..1000).filter(|_| {
            budget.earn(0.0625);
            budget.try_spend(ms(100), ms(100))
        });
        assert_eq!(hedges.count(), 67);
        assert_eq!((0..99).filter(|_| budget.try_spend(ms(200), ms(100))).count(), 5);

        (0..100_000).for_each(|_| budget.earn(0.0625));
        assert_eq!((0..99).filter(|_| budget.try_spend(ms(200), ms(100))).count(), 20);
    }
}
