//! Measures a provider's limit without holding a call back. Between two throttles that are close in
//! time its bucket stays about empty, so what it accepts is what it refills (delivery rate estimation).

use std::time::Duration;

use tokio::time::Instant;

/// Over a longer gap, the traffic may have been below the limit.
const MAX_GAP: Duration = Duration::from_secs(5);
/// Over less time, the order in which answers arrive decides the figure.
const MIN_SPAN: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct ThrottledRate {
    pub throttles: u64,
    /// The time between close throttles, summed.
    pub span: Duration,
    accepted: u64,
    /// The last throttle, and the count of accepted calls then.
    last: Option<(Instant, u64)>,
}

impl ThrottledRate {
    /// Takes in a throttle. `accepted` counts all calls so far.
    pub fn record(&mut self, now: Instant, accepted: u64) {
        self.throttles += 1;
        if let Some((at, before)) = self.last.replace((now, accepted))
            && now - at <= MAX_GAP
        {
            self.span += now - at;
            self.accepted += accepted.saturating_sub(before);
        }
    }

    pub fn per_second(&self) -> Option<f64> {
        (self.span >= MIN_SPAN).then(|| self.accepted as f64 / self.span.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_only_what_was_accepted_between_close_throttles() {
        let (mut rate, t0) = (ThrottledRate::default(), Instant::now());
        let mut after = |seconds, accepted| {
            rate.record(t0 + Duration::from_secs(seconds), accepted);
            rate.per_second()
        };
        assert_eq!([after(0, 900), after(1, 950)], [None, None]);
        assert_eq!([after(60, 1000), after(62, 1100)], [None, Some(50.0)]);
    }
}
