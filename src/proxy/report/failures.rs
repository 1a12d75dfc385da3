//! Keeps the calls that met a failure for the status page.

use http::HeaderValue;
use jiff::Timestamp;

use super::text;
use crate::{
    policy::Class,
    proxy::{Call, FailedAttempt, LiveRoute, Outcome, ProxyError},
    telemetry::recent::{AttemptFailure, Failure, RECENT},
    upstream::SendError,
};

/// Of one call's attempts, the last.
const MAX_ATTEMPTS: usize = 8;

pub fn ended(call: &Call, outcome: &Outcome) {
    let attempts = &outcome.failed_attempts;
    let last = attempts.iter().skip(attempts.len().saturating_sub(MAX_ATTEMPTS));
    RECENT.add(Failure {
        class: Some(outcome.class),
        status: Some(outcome.status().as_u16()),
        rule: outcome.rule.as_ref().map(|rule| rule.name.clone()),
        code: outcome.result.as_ref().err().map(|refusal| refusal.code.into()),
        source: outcome.source.map(Into::into),
        stopped: outcome.stop.map(Into::into),
        outcome_unknown: outcome.unknown,
        attempts: outcome.attempts,
        failed_attempts: last.map(AttemptFailure::from).collect(),
        ..of_call(call)
    });
}

pub fn caller_left(call: &Call) {
    RECENT.add(of_call(call));
}

pub fn turned_away(route: &LiveRoute, id: &HeaderValue, refusal: &ProxyError) {
    RECENT.add(Failure {
        class: Some(refusal.code.class()),
        status: Some(refusal.code.status().as_u16()),
        code: Some(refusal.code.into()),
        ..on(route, id)
    });
}

pub fn unrouted(id: &HeaderValue, refusal: &ProxyError) {
    RECENT.add(Failure {
        at: Timestamp::now(),
        correlation_id: text(id).unwrap_or_default().to_owned(),
        class: Some(refusal.code.class()),
        status: Some(refusal.code.status().as_u16()),
        code: Some(refusal.code.into()),
        unrouted: Some(refusal.message.clone()),
        ..Failure::default()
    });
}

pub fn broke_off(
    route: &LiveRoute,
    id: &HeaderValue,
    attempts: u32,
    (class, kind): (Class, &str),
    cut: Option<&SendError>,
) {
    let attempt = AttemptFailure {
        at: Timestamp::now(),
        class,
        status: None,
        rule: kind.to_owned().into(),
        cause: cut.map(|error| error.cause.clone()),
        request_id: None,
    };
    let (class, failed_attempts) = (Some(class), vec![attempt]);
    RECENT.add(Failure { class, attempts, failed_attempts, ..on(route, id) });
}

fn of_call(call: &Call) -> Failure {
    let duration_ms = Some(call.began.elapsed().as_millis() as u64);
    Failure { duration_ms, ..on(&call.route, &call.id) }
}

fn on(route: &LiveRoute, id: &HeaderValue) -> Failure {
    Failure {
        at: Timestamp::now(),
        correlation_id: text(id).unwrap_or_default().to_owned(),
        upstream: route.upstream.name.clone(),
        route: route.policy.name.clone(),
        class: None,
        status: None,
        rule: None,
        code: None,
        unrouted: None,
        source: None,
        stopped: None,
        outcome_unknown: false,
        duration_ms: None,
        attempts: 0,
        failed_attempts: Vec::new(),
    }
}

impl From<&FailedAttempt> for AttemptFailure {
    fn from(attempt: &FailedAttempt) -> Self {
        Self {
            at: attempt.at.try_into().unwrap_or_default(),
            class: attempt.class,
            status: attempt.status.map(|status| status.as_u16()),
            rule: attempt.kind.clone(),
            cause: attempt.cause.clone(),
            request_id: attempt.request_id.clone(),
        }
    }
}
