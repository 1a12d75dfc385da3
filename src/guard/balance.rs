//! Which member of a pool a call prefers: weighted rendezvous hashing, with each weight lessened by
//! moving averages (EWMA) of the member's latency and failures.

use std::time::Duration;

use tokio::time::Instant;

/// The part that each send has in an average.
const SMOOTHING: f64 = 0.1;
/// A member is slow when it takes over this many times as long as the fastest.
const SLOW: f64 = 2.0;
/// Differences below this are the scheduler's.
const MIN_LATENCY: Duration = Duration::from_millis(10);
/// The worst member keeps this much of its weight, so that its recovery is seen.
const MIN_HEALTH: f64 = 0.02;
/// What is known of a member that gets no calls counts half as much after this long.
const HALF_LIFE: Duration = Duration::from_secs(60);

/// How a member's latest sends went.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemberRecord {
    /// Of the logarithm of seconds, so that one long answer does not stand for a hundred.
    log_latency: Option<f64>,
    failure_share: f64,
    noted_at: Option<Instant>,
}

/// One member's part in the draw for one call.
pub struct Lot {
    pub weight: u32,
    pub record: MemberRecord,
    /// A hash of the member and the call. Calls that are to stay together have the same.
    pub hash: u64,
}

impl MemberRecord {
    pub fn succeeded(&mut self, now: Instant, took: Duration) {
        self.note_latency(now, took);
        self.failure_share -= SMOOTHING * self.failure_share;
    }

    pub fn failed(&mut self, now: Instant) {
        self.failure_share += SMOOTHING * (1.0 - self.failure_share);
        self.noted_at = Some(now);
    }

    /// A send that was cancelled would have taken at least so long.
    pub fn given_up(&mut self, now: Instant, after: Duration) {
        if self.log_latency.is_none_or(|usual| log_seconds(after) > usual) {
            self.note_latency(now, after);
        }
    }

    fn note_latency(&mut self, now: Instant, took: Duration) {
        let (latest, usual) =
            (log_seconds(took), self.log_latency.get_or_insert(log_seconds(took)));
        *usual += SMOOTHING * (latest - *usual);
        self.noted_at = Some(now);
    }

    /// The share of its weight that the member keeps.
    fn health(&self, now: Instant, fastest: f64) -> f64 {
        let speed = self.log_latency.map_or(1.0, |own| (SLOW * (fastest - own).exp()).min(1.0));
        let health = (speed.powi(2) * (1.0 - self.failure_share).powi(3)).max(MIN_HEALTH);
        let age = self.noted_at.map_or(Duration::ZERO, |at| now - at);
        1.0 - (1.0 - health) * (-age.div_duration_f64(HALF_LIFE)).exp2()
    }
}

fn log_seconds(time: Duration) -> f64 {
    time.max(MIN_LATENCY).as_secs_f64().ln()
}

/// The indices of `lots`, the preferred first.
pub fn preference(now: Instant, lots: &[Lot]) -> Vec<usize> {
    let fastest = lots.iter().filter_map(|lot| lot.record.log_latency).fold(f64::MAX, f64::min);
    let draw = |lot: &Lot| {
        let uniform = (lot.hash as f64 + 1.0) / (u64::MAX as f64 + 1.0);
        -uniform.ln() / (f64::from(lot.weight) * lot.record.health(now, fastest))
    };
    let mut draws = Vec::from_iter(lots.iter().map(draw).enumerate());
    draws.sort_by(|(_, a), (_, b)| a.total_cmp(b));
    draws.into_iter().map(|(index, _)| index).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The percentage of calls that prefer the first of two members.
    fn share(now: Instant, members: [(u32, MemberRecord); 2]) -> usize {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut lots = || members.map(|(weight, record)| Lot { weight, record, hash: rng.u64(..) });
        (0..10_000).filter(|_| preference(now, &lots())[0] == 0).count() / 100
    }

    fn taking(now: Instant, millis: u64) -> MemberRecord {
        let mut record = MemberRecord::default();
        record.succeeded(now, Duration::from_millis(millis));
        record
    }

    #[test]
    fn calls_go_by_weight_while_members_are_much_alike() {
        let now = Instant::now();
        assert!((73..=76).contains(&share(now, [(3, taking(now, 350)), (1, taking(now, 200))])));
        assert!((48..=51).contains(&share(now, [(1, taking(now, 9)), (1, taking(now, 1))])));
    }

    #[test]
    fn a_slow_or_failing_member_gets_few_calls_and_is_forgiven_in_time() {
        let now = Instant::now();
        let (well, mut failing, mut stalling) =
            (taking(now, 200), taking(now, 200), taking(now, 200));
        for _ in 0..20 {
            failing.failed(now);
            stalling.given_up(now, Duration::from_secs(10));
        }
        for poor in [taking(now, 2000), failing, stalling] {
            assert!((1..=4).contains(&share(now, [(1, poor), (1, well)])), "{poor:?}");
            assert!(share(now + 10 * HALF_LIFE, [(1, poor), (1, well)]) >= 48);
        }
    }
}
