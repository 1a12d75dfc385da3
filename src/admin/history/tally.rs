//! Sums of an upstream's counters over a stretch of time.

use std::collections::{BTreeMap, HashMap};

use strum::{EnumCount, VariantArray};

use crate::{
    policy::Class,
    telemetry::{Counter, DURATION_BUCKETS, ErrorKind},
};

#[derive(Clone, Debug, Default)]
pub struct Tally {
    calls: [u64; Class::COUNT],
    durations: [u64; DURATION_BUCKETS.len()],
    first_tokens: [u64; DURATION_BUCKETS.len()],
    pub attempts: u64,
    pub errors: HashMap<ErrorKind, u64>,
    pub shielded: BTreeMap<String, u64>,
    pub fallbacks: BTreeMap<String, u64>,
    pub stops: BTreeMap<String, u64>,
    pub cancelled: u64,
    pub hedges: u64,
    pub hedges_won: u64,
}

impl Tally {
    pub(super) fn add(&mut self, counter: &Counter, count: u64) {
        *match counter {
            Counter::Calls(class) => &mut self.calls[*class as usize],
            Counter::SuccessfulAttempts => &mut self.attempts,
            Counter::Errors(kind) => {
                self.attempts += count;
                self.errors.entry(kind.clone()).or_default()
            }
            Counter::Shielded(reason) => self.shielded.entry(reason.clone()).or_default(),
            Counter::Fallbacks(source) => self.fallbacks.entry(source.clone()).or_default(),
            Counter::Stops(reason) => self.stops.entry(reason.clone()).or_default(),
            Counter::Cancelled => &mut self.cancelled,
            Counter::Hedges => &mut self.hedges,
            Counter::HedgesWon => &mut self.hedges_won,
            Counter::DurationBucket(bucket) => &mut self.durations[*bucket],
            Counter::FirstTokenBucket(bucket) => &mut self.first_tokens[*bucket],
        } += count;
    }

    pub fn calls(&self, class: Class) -> u64 {
        self.calls[class as usize]
    }

    pub fn all_calls(&self) -> u64 {
        self.calls.iter().sum()
    }

    pub fn failed_calls(&self) -> u64 {
        Class::VARIANTS.iter().filter(|class| class.is_failure()).map(|&it| self.calls(it)).sum()
    }

    pub fn failed_attempts(&self) -> u64 {
        self.errors.iter().filter(|(kind, _)| kind.class.is_failure()).map(|(_, count)| count).sum()
    }

    pub fn latency_ms(&self, quantile: f64) -> Option<f64> {
        quantile_ms(&self.durations, quantile)
    }

    pub fn first_token_ms(&self, quantile: f64) -> Option<f64> {
        quantile_ms(&self.first_tokens, quantile)
    }
}

/// Interpolated within its bucket, as Prometheus does it.
fn quantile_ms(counts: &[u64], quantile: f64) -> Option<f64> {
    let mut rank = quantile * counts.iter().sum::<u64>() as f64;
    let mut lower = 0.0;
    for (count, upper) in counts.iter().map(|&count| count as f64).zip(DURATION_BUCKETS) {
        if count > 0.0 && rank <= count {
            return Some(((lower + (upper - lower) * rank / count) * 1e4).round() / 10.0);
        }
        (rank, lower) = (rank - count, upper);
    }
    None
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::telemetry::UpstreamMetrics;

    #[test]
    fn reads_the_metrics_over_all_routes() {
        let metrics = UpstreamMetrics::new("mail");
        for (route, class, millis, calls) in
            [("send", Class::Success, 30, 98), ("list", Class::Transient, 700_000, 2)]
        {
            for _ in 0..calls {
                metrics.route(route).count_call(class);
                metrics.route(route).time_call(Duration::from_millis(millis));
            }
        }
        metrics.route("send").count_plain_success();
        metrics.count_attempt("list", Class::Transient, "timeout");
        metrics.count_attempt("list", Class::Permanent, "status_404");
        metrics.count_shielded("memory");
        metrics.count_fallback("stale");
        metrics.count_stop("budget");
        metrics.count_cancelled();

        let mut tally = Tally::default();
        assert_eq!(tally.latency_ms(0.5), None);
        metrics.snapshot().iter().for_each(|(counter, &count)| tally.add(counter, count));
        assert_eq!([tally.all_calls(), tally.failed_calls()], [100, 2]);
        assert_eq!([tally.attempts, tally.failed_attempts()], [3, 1]);
        assert_eq!([tally.shielded["memory"], tally.fallbacks["stale"], tally.cancelled], [1; 3]);
        assert_eq!(tally.stops, [("budget".into(), 1)].into());
        let timeout =
            ErrorKind { route: "list".into(), class: Class::Transient, rule: "timeout".into() };
        assert_eq!((tally.errors.len(), tally.errors[&timeout]), (2, 1));
        assert_eq!([0.49, 0.99].map(|it| tally.latency_ms(it)), [Some(37.5), Some(390_000.0)]);
    }
}
