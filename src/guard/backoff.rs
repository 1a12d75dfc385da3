//! Exponential backoff with jitter.

use std::time::Duration;

use crate::policy::Retry;

/// The wait before retry number `retry`, counted from 1. `chance` is uniform in `0..1`.
pub fn backoff(policy: &Retry, retry: u32, chance: f64) -> Duration {
    let cap = policy.max_delay.as_secs_f64();
    let growth = policy.multiplier.powf(f64::from(retry.saturating_sub(1))).min(f64::MAX);
    let nominal = (policy.base_delay.as_secs_f64() * growth).min(cap);
    // Capping the range, not the result, keeps callers apart once they reach the cap.
    let shortest = nominal * (1.0 - policy.jitter);
    let longest = (nominal * (1.0 + policy.jitter)).min(cap);
    Duration::try_from_secs_f64(shortest + (longest - shortest) * chance)
        .unwrap_or(policy.max_delay)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: Retry = Retry {
        attempts: 3,
        base_delay: Duration::from_secs(1),
        multiplier: 2.0,
        max_delay: Duration::from_secs(30),
        jitter: 0.25,
        budget: crate::policy::RetryBudget::Off,
        risk_duplicates: false,
    };

    #[test]
    fn grows_by_the_multiplier_within_the_jitter() {
        assert_eq!(backoff(&POLICY, 1, 0.5), Duration::from_secs(1));
        assert_eq!(backoff(&POLICY, 3, 0.0), Duration::from_secs(3));
        assert_eq!(backoff(&POLICY, 3, 1.0), Duration::from_secs(5));
    }

    #[test]
    fn keeps_its_jitter_at_the_cap_and_never_passes_it() {
        assert_eq!(backoff(&POLICY, u32::MAX, 0.0), Duration::from_millis(22_500));
        assert_eq!(backoff(&POLICY, u32::MAX, 1.0), POLICY.max_delay);
    }

    #[test]
    fn no_delay_stays_no_delay() {
        let policy = Retry { base_delay: Duration::ZERO, ..POLICY };
        assert_eq!(backoff(&policy, u32::MAX, 0.5), Duration::ZERO);
    }
}
