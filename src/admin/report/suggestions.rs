//! Lines of policy that the traffic speaks for, each with its evidence.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::model::Suggestion;
use crate::{
    admin::status::advice,
    policy::Route,
    proxy::{LiveUpstream, findings::RouteFindings},
    util::words::{counted, span},
};

/// Fewer repeats of a refused request cost too little to be worth a rule.
const MIN_REPEATED_REFUSALS: u64 = 10;
/// A written limit is exact, so it takes more evidence than the report's figure does.
const MIN_THROTTLES: u64 = 20;
const MIN_THROTTLED_TIME: Duration = Duration::from_secs(10);

pub(super) fn of(
    LiveUpstream { policy, state, .. }: &LiveUpstream,
    routes: &BTreeMap<Arc<str>, RouteFindings>,
) -> Vec<Suggestion> {
    let mut suggestions = Vec::new();
    for (name, found) in routes {
        let Some(route) = policy.routes.iter().find(|route| route.name == *name) else { continue };
        let place = (&**name != "default").then(|| name.to_string());
        let lines = lines_for(route, found).into_iter();
        suggestions.extend(lines.map(|(line, why)| Suggestion { route: place.clone(), line, why }));
    }
    let hedging = advice::hedging(policy, state, Instant::now());
    suggestions.extend(hedging.map(|why| Suggestion {
        route: None,
        line: "hedge: on".into(),
        why,
    }));
    suggestions
}

/// Leaves out what the route has been given since.
fn lines_for(route: &Route, found: &RouteFindings) -> Vec<(String, String)> {
    let mut lines = Vec::new();
    for (&key, &took) in &found.cut_successes {
        if route.timeout.named(key).is_some_and(|limit| limit < took) {
            let line = format!("timeout: {{ {key}: {}s }}", 2 * (took.as_secs() + 1));
            let took = span(took.as_secs_f64() * 1e3);
            lines.push((
                line,
                format!("This limit would have cut a call that succeeded, and that needed {took}."),
            ));
        }
    }
    if found.repeated_writes > 0 && route.dedupe.is_none() {
        let why = format!(
            "{} repeated one of the last minute that had or may have happened. Add this only if \
             that is never meant.",
            counted(found.repeated_writes, "write")
        );
        lines.push(("dedupe: on".into(), why));
    }
    for (status, &count) in &found.repeated_refusals {
        let name = format!("invalid_{status}");
        if count >= MIN_REPEATED_REFUSALS && route.dialect.rules.iter().all(|it| *it.name != name) {
            let line = format!(
                "rules: [{{ name: {name}, when: {{ status: {status} }}, class: permanent, \
                 remember: {{ after: 3, for: auto, by: [query, body] }} }}]"
            );
            let why = format!(
                "{} repeated a request that had just got {status}. Your rules go before a preset's, \
                 so narrow this with the error's code.",
                counted(count, "call")
            );
            lines.push((line, why));
        }
    }
    let throttled = &found.throttled;
    let is_steady = throttled.throttles >= MIN_THROTTLES && throttled.span >= MIN_THROTTLED_TIME;
    if let Some(rate) = throttled.per_second().filter(|&rate| is_steady && rate >= 1.0)
        && route.rate_limits.is_empty()
    {
        let why = format!(
            "The provider accepted that rate while it throttled {}. Add this if it is your quota.",
            counted(throttled.throttles, "send")
        );
        lines.push((format!("rate_limit: {{ requests: {}/s }}", rate.floor()), why));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy;

    #[test]
    fn a_rate_limit_is_suggested_only_after_steady_throttling_and_until_it_is_written() {
        let lines = |setting: &str, seconds: u64| {
            let yaml = format!("upstreams: {{ api: {{ url: 'http://api.test', {setting} }} }}");
            let (mut found, t0) = (RouteFindings::default(), Instant::now());
            for tenth in 0..=10 * seconds {
                found.throttled.record(t0 + Duration::from_millis(100 * tenth), 5 * tenth);
            }
            let lines = lines_for(&policy::parse(&yaml).unwrap().upstreams[0].routes[0], &found);
            Vec::from_iter(lines.into_iter().map(|(line, _)| line))
        };
        let line = "rate_limit: { requests: 50/s }";
        assert_eq!(lines("", 10), [line]);
        assert_eq!([lines("", 9), lines(line, 10)], [[""; 0]; 2]);
    }
}
