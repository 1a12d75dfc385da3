//! Puts an upstream's figures into words: how it is, why, and what seawall is doing about it.

use super::model::{Facts, Health, TopError, Tripped};
use crate::{
    guard::BreakerState,
    policy::{Class, UpstreamMode},
    proxy::Switch,
    telemetry::SWITCHED_OFF,
    util::words::{counted, latency, percent, span},
};

/// The thresholds of the shipped alerts, so that the page agrees with the pager.
const FAILING_ABOVE: f64 = 0.02;
const DEGRADED_ABOVE: f64 = 0.005;
/// Some queued calls are refused for what they ask, however well the provider is.
const MOST_DIE: f64 = 0.5;
const MAX_MODELS_NAMED: u64 = 3;

pub(super) fn health(facts: &Facts) -> Health {
    let traffic = &facts.traffic;
    let has_critical =
        facts.errors.first.iter().any(|it| it.class == Class::Critical && it.fresh > 0);
    let by_class = traffic.by_class.iter().filter(|(class, _)| class.is_failure());
    let seen = traffic.calls + traffic.attempts + switched_off(facts);
    let is_enforced = facts.mode != UpstreamMode::Observe;
    if is_enforced && facts.switch == Switch::Open {
        Health::Off
    } else if is_enforced && facts.breaker != BreakerState::Closed
        || has_critical
        || traffic.share(by_class.map(|(_, calls)| calls).sum()) > FAILING_ABOVE
        || traffic.share(traffic.died) > MOST_DIE
    {
        Health::Failing
    } else if traffic.failed_share() > DEGRADED_ABOVE
        || is_many(traffic.failed_attempts, traffic.attempts)
        || is_many(traffic.cancelled, traffic.calls)
        || is_slow(facts)
        || facts.paused_scopes > 0
        || facts.learned_concurrency.is_some()
        || facts.injects_faults
        || facts.switch == Switch::Closed
    {
        Health::Degraded
    } else if seen + facts.in_flight + facts.waiting + facts.queued > 0 {
        Health::Healthy
    } else {
        Health::Idle
    }
}

pub(super) fn why(facts: &Facts, health: Health) -> Vec<String> {
    match health {
        Health::Off => return vec!["An operator has switched it off.".into()],
        Health::Healthy | Health::Idle => return Vec::new(),
        Health::Failing | Health::Degraded => {}
    }
    let traffic = &facts.traffic;
    let period = match traffic.minutes_ago {
        0 => "in the last minute".into(),
        minutes => format!("{} ago, and none has come since", counted(minutes, "minute")),
    };
    let failed = (traffic.failed > 0).then(|| {
        let (share, calls) = (percent(traffic.failed_share()), counted(traffic.calls, "call"));
        format!("{share} of {calls} failed {period}.")
    });
    let recovered = (traffic.failed == 0 && traffic.failed_attempts > 0).then(|| {
        let attempts = counted(traffic.attempts, "attempt");
        format!("{} of {attempts} failed {period}.", traffic.failed_attempts)
    });
    let error = main_error(facts).map(describe);
    let limited = traffic.shielded.contains_key("rate_limited") && error.is_none();
    let slow = traffic.p99_ms.filter(|_| is_slow(facts));
    let left = is_many(traffic.cancelled, traffic.calls).then_some(traffic.cancelled);
    let sentences = [
        facts.injects_faults.then(|| "The policy injects faults, as a rehearsal.".into()),
        error,
        main_error(facts).and_then(models),
        facts
            .learned_concurrency
            .map(|_| "It seems overloaded: even its quickest calls are slow.".into()),
        limited.then(|| "More calls come than the rate limit allows.".into()),
        traffic.shielded.get("overloaded").map(|_| "Too many calls are waiting on it.".into()),
        failed.or(recovered),
        (traffic.died > 0).then(|| {
            format!("{} died, and will not be sent.", counted(traffic.died, "queued call"))
        }),
        slow.map(|p99| format!("It is slow: p99 is {}.", latency(p99))),
        left.map(|left| format!("{} left before the answer.", counted(left, "caller"))),
        (facts.switch == Switch::Closed).then(|| "An operator holds its breakers closed.".into()),
    ];
    sentences.into_iter().flatten().collect()
}

pub(super) fn doing(facts: &Facts) -> Vec<String> {
    let passing =
        "pass as they are, whatever the breaker says. The report has what seawall would do.";
    match facts.mode {
        UpstreamMode::Enforce => enforcing(facts),
        UpstreamMode::Observe => vec![format!("Only observing: calls {passing}")],
        UpstreamMode::Mixed => {
            [enforcing(facts), vec![format!("Only observing some calls, which {passing}")]].concat()
        }
    }
}

fn enforcing(facts: &Facts) -> Vec<String> {
    let traffic = &facts.traffic;
    let worst = facts.tripped.first.first().filter(|_| facts.switch == Switch::Auto);
    let breaker = match facts.switch {
        Switch::Open => Some("Refusing every call until the breaker is set back to auto.".into()),
        Switch::Closed => Some("Sending every call, whatever fails.".into()),
        Switch::Auto => worst.map(|worst| tripped(worst, facts.tripped.total - 1)),
    };
    let probe = worst.map(|worst| match worst.probe_in_ms {
        0 => "The next call goes through as a probe.".into(),
        ms => format!("The next probe is due within {}.", span(ms as f64)),
    });
    let longest_pause = facts.throttles.first.iter().filter_map(|it| it.paused_for_ms).max();
    let pause = (facts.paused_scopes > 0).then(|| {
        let time = longest_pause.map(|ms| format!(" for {} more", span(ms as f64)));
        format!("Pausing {}{}.", counted(facts.paused_scopes, "scope"), time.unwrap_or_default())
    });
    let paced = (pause.is_none() && facts.throttles.total > 0)
        .then(|| "Pacing calls to a limit learned from the provider.".into());
    let stopped = |reason: &str| traffic.retries_stopped.get(reason).copied().unwrap_or(0);
    let is_retryable =
        |error: &&TopError| matches!(error.class, Class::Transient | Class::Throttled);
    let retryable: u64 =
        facts.errors.first.iter().filter(is_retryable).map(|error| error.fresh).sum();
    // Retries are not counted directly. A retryable failure either stops its call for a counted
    // reason, cuts its stream, or is retried, so this takes the lesser of two upper bounds.
    let kept_back = traffic.shielded.values().sum::<u64>() - switched_off(facts);
    let sent_calls = traffic.calls.saturating_sub(kept_back);
    let retried = retryable.saturating_sub(traffic.retries_stopped.values().sum());
    let retried = retried.min(traffic.attempts.saturating_sub(sent_calls));
    let retrying = (retried > 0 && breaker.is_none())
        .then(|| format!("Retrying: {} sent again.", counted(retried, "failed attempt")));
    let critical = main_error(facts).filter(|error| error.class == Class::Critical);
    let tell = |count: u64, words: &str| {
        (count > 0).then(|| format!("{} {words}.", counted(count, "call")))
    };
    let sentences = [
        breaker,
        probe,
        critical.map(|_| "Not retrying the critical error: a person must act.".into()),
        pause,
        paced,
        facts.learned_concurrency.map(|calls| {
            format!("Sending {} at once, and holding the rest.", counted(calls.into(), "call"))
        }),
        retrying,
        tell(stopped("unsafe_to_resend"), "not sent again, as the provider may have acted"),
        tell(stopped("budget"), "not sent again, as the budget for retries is spent"),
        tell(traffic.hedges, &format!("hedged, and the hedge won {}", traffic.hedges_won)),
        tell(traffic.fallbacks.values().sum(), "answered by a fallback"),
        tell(kept_back, "kept from the provider"),
        tell(switched_off(facts), "refused while an operator had it switched off"),
        tell(facts.waiting, "waiting for a turn"),
        tell(facts.queued, "queued for delivery"),
    ];
    sentences.into_iter().flatten().collect()
}

fn tripped(worst: &Tripped, others: u64) -> String {
    let whose = match (worst.label.as_str(), others) {
        ("", 0) => String::new(),
        ("", _) => format!(" in {} scopes", others + 1),
        (label, 0) => format!(" for {label}"),
        (label, _) => format!(" for {label} and {}", counted(others, "other")),
    };
    format!("Breaker open{whose}, because {}.", worst.reason)
}

/// Behind an open breaker, the error that opened it may be older than the last minute.
fn main_error(facts: &Facts) -> Option<&TopError> {
    let counts = |error: &&TopError| {
        (error.class.is_failure() || facts.traffic.died > 0)
            && (error.fresh > 0 || facts.breaker != BreakerState::Closed)
    };
    let errors = facts.errors.first.iter().filter(counts).rev();
    errors.max_by_key(|error| (error.class == Class::Critical && error.fresh > 0, error.fresh))
}

fn describe(TopError { route, class, rule, status, cause, .. }: &TopError) -> String {
    let what = match (rule.strip_prefix("status_"), status, cause) {
        (Some(status), ..) => format!("It answers {status}"),
        (None, Some(status), _) => format!("It answers {status} {rule}"),
        (None, None, Some(cause)) => format!("It fails with {rule} ({cause})"),
        (None, None, None) => format!("It fails with {rule}"),
    };
    let place = if route == "default" { String::new() } else { format!(" on {route}") };
    let weight = if *class == Class::Critical { ", which is critical" } else { "" };
    format!("{what}{place}{weight}.")
}

/// Says nothing where so many models are hit that the model cannot matter.
fn models(TopError { models, .. }: &TopError) -> Option<String> {
    let noun = if models.total == 1 { "model" } else { "models" };
    let is_few = (1..=MAX_MODELS_NAMED).contains(&models.total);
    is_few.then(|| format!("That hits the {noun} {}.", models.first.join(", ")))
}

fn switched_off(facts: &Facts) -> u64 {
    facts.traffic.shielded.get(SWITCHED_OFF).copied().unwrap_or(0)
}

fn is_many(some: u64, of: u64) -> bool {
    some as f64 > FAILING_ABOVE * of as f64
}

fn is_slow(facts: &Facts) -> bool {
    facts.traffic.p99_ms.zip(facts.slow_after_ms).is_some_and(|(p99, limit)| p99 > limit as f64)
}
