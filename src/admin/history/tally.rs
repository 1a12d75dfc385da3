//! Sums of an upstream's counters over a stretch of time.

use std::collections::{BTreeMap, HashMap};

use strum::{EnumCount, VariantArray};

use crate::{
    policy::Class,
    telemetry::{Counter, ErrorKind, quantile_ms},
};

#[derive(Clone, Debug, Default)]
pub struct Tally {
    calls: [u64; Class::COUNT],
    durations: BTreeMap<usize, u64>,
    first_tokens: BTreeMap<usize, u64>,
    queue_refused: u64,
    pub queue_dead: u64,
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
            Counter::DurationBucket(bucket) => self.durations.entry(*bucket).or_default(),
            Counter::FirstTokenBucket(bucket) => self.first_tokens.entry(*bucket).or_default(),
            Counter::QueueDead => &mut self.queue_dead,
            Counter::QueueRefused => &mut self.queue_refused,
        } += count;
    }

    pub fn calls(&self, class: Class) -> u64 {
        self.calls[class as usize]
    }

    pub fn all_calls(&self) -> u64 {
        self.calls.iter().sum()
    }

    /// A queued call that dies has failed whatever its class, since its caller was told 202.
    pub fn failed_calls(&self) -> u64 {
        let failures = Class::VARIANTS.iter().filter(|class| class.is_failure());
        failures.map(|&it| self.calls(it)).sum::<u64>() + self.queue_refused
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
        assert_eq!([0.49, 0.99].map(|it| tally.latency_ms(it)), [Some(29.952), Some(696_254.464)]);
    }
}
