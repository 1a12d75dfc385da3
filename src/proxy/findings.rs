//! What the traffic shows beyond its counts, for the report: clients' own retries, the provider's
//! limits, and the evidence for changes of the policy. Nothing here bears on a call.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Call, LiveRoute, Outcome, attempt::Attempt, client_retries};
use crate::{
    classify,
    guard::{FailedRequests, ThrottledRate},
    policy::{Class, Pause, Unit},
};

#[derive(Default)]
pub struct Findings {
    /// Calls whose failure may pass, so that a client may well retry them.
    failed: FailedRequests,
    /// Requests that were refused as invalid, under no rule.
    refused: FailedRequests,
    routes: Mutex<BTreeMap<Arc<str>, RouteFindings>>,
}

#[derive(Clone, Default)]
pub struct RouteFindings {
    pub throttled: ThrottledRate,
    /// As the headers of the last throttle gave them.
    pub stated_limits: Vec<(u64, Unit)>,
    /// Repeats of a request that had just been refused as invalid, by status.
    pub repeated_refusals: BTreeMap<u16, u64>,
    /// Observed repeats of a write that had or may have happened, with nothing to stop them.
    pub repeated_writes: u64,
    /// For each key of `timeout`, the slowest observed success that it would have cut.
    pub cut_successes: BTreeMap<&'static str, Duration>,
}

impl Findings {
    pub fn by_route(&self) -> BTreeMap<Arc<str>, RouteFindings> {
        self.routes.lock().clone()
    }
}

pub(super) fn note(route: &LiveRoute, change: impl FnOnce(&mut RouteFindings)) {
    let mut routes = route.state.findings.routes.lock();
    change(routes.entry(Arc::clone(&route.policy.name)).or_default());
}

/// Notes the time that an observed success took, if `timeout.KEY` would have cut it.
pub(super) fn time_success(route: &LiveRoute, key: &'static str, took: Duration) {
    if route.policy.timeout.named(key).is_some_and(|limit| limit < took) {
        note(route, |found| {
            let slowest = found.cut_successes.entry(key).or_default();
            *slowest = took.max(*slowest);
        });
    }
}

/// A throttle that a rule narrows, as to one sender, says nothing of the route's limit.
pub(super) fn throttled(call: &Call, attempt: &Attempt) {
    let (route, rule) = (&call.route, attempt.verdict.rule.as_ref());
    if attempt.injected || rule.is_some_and(|rule| rule.pause != Pause::Scope) {
        return;
    }
    let Ok(answer) = &attempt.result else { return };
    let stated = classify::allowances(&route.policy, answer.headers(), SystemTime::now);
    note(route, |found| {
        found.throttled.record(Instant::now(), route.metrics.plain_successes());
        found.stated_limits.clear();
        found.stated_limits.extend(stated.iter().filter_map(|it| Some((it.limit?, it.unit))));
    });
}

pub(super) fn ended(call: &Call, outcome: &Outcome) {
    let findings = &call.route.state.findings;
    count_if_retry(call, outcome.class == Class::Success);
    match outcome.class {
        _ if outcome.attempts == 0 || !outcome.is_failure() => {}
        Class::Transient | Class::Throttled => {
            let wait = client_retries::retry_after(outcome).unwrap_or_default();
            await_repeat(&findings.failed, call, wait);
        }
        Class::Permanent if is_invalid(call, outcome) => {
            if is_repeat(&findings.refused, call) {
                let status = outcome.status().as_u16();
                note(&call.route, |found| *found.repeated_refusals.entry(status).or_default() += 1);
            }
            await_repeat(&findings.refused, call, Duration::ZERO);
        }
        _ => {}
    }
}

/// Its client's own timeout may have run out.
pub(super) fn caller_left(call: &Call) {
    count_if_retry(call, false);
    await_repeat(&call.route.state.findings.failed, call, Duration::ZERO);
}

fn count_if_retry(call: &Call, has_succeeded: bool) {
    let state = &call.route.state;
    if is_repeat(&state.findings.failed, call) {
        state.savings.count_client_retry(has_succeeded);
    }
}

/// Other refusals, such as a 404 or 409, are what an app that polls is waiting out.
fn is_invalid(call: &Call, outcome: &Outcome) -> bool {
    (outcome.rule.is_none() && outcome.source.is_none() && call.method == Method::POST)
        && matches!(outcome.status(), StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY)
}

fn is_repeat(of: &FailedRequests, call: &Call) -> bool {
    !of.is_empty()
        && client_retries::key(call).is_some_and(|key| of.claim(key, call.began, Instant::now()))
}

fn await_repeat(table: &FailedRequests, call: &Call, wait: Duration) {
    if let Some(key) = client_retries::key(call) {
        table.failed(key, client_retries::final_failure(call, wait), Instant::now());
    }
}
