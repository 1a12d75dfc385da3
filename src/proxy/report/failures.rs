//! Keeps the calls that met a failure for the status page.

use http::HeaderValue;
use jiff::Timestamp;

use super::{MAX_ID, is_switched_off, text};
use crate::{
    policy::Class,
    proxy::{Call, FailedAttempt, LiveRoute, Outcome, ProxyError},
    telemetry::{
        SWITCHED_OFF,
        recent::{AttemptFailure, Failure, RECENT, Stage},
    },
    upstream::SendError,
};

/// Of one call's attempts, the last.
const MAX_ATTEMPTS: usize = 8;

pub fn ended(call: &Call, outcome: &Outcome) {
    let is_listed = outcome.unknown && call.record.get().is_some();
    RECENT.add(Failure { stage: is_listed.then_some(Stage::Unknown), ..of_outcome(call, outcome) });
}

/// Adds a round to the one entry that its job has.
pub fn round_ended(call: &Call, outcome: &Outcome) {
    let mut round = Failure { stage: Some(Stage::Queued), ..of_outcome(call, outcome) };
    round.is_clean = outcome.class == Class::Success && outcome.failed_attempts.is_empty();
    RECENT.amend(&call.record_id().to_string(), |earlier| {
        if let Some(mut earlier) = earlier {
            round.is_clean &= earlier.is_clean;
            round.attempts = round.attempts.saturating_add(earlier.attempts);
            round.model = round.model.or(earlier.model);
            earlier.failed_attempts.append(&mut round.failed_attempts);
            let surplus = earlier.failed_attempts.len().saturating_sub(MAX_ATTEMPTS);
            round.failed_attempts = earlier.failed_attempts.split_off(surplus);
        }
        Some(round)
    });
}

pub fn caller_left(call: &Call) {
    let outcome_unknown = call.record.get().is_some() && call.may_have_happened();
    let stage = outcome_unknown.then_some(Stage::Unknown);
    // A call that outlives its caller comes back to this entry when it ends.
    let id = call.abandoned.as_ref().map(|_| call.record_id().to_string());
    let left = of_call(call);
    RECENT.add(Failure { outcome_unknown, stage, id: id.or(left.id), ..left });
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

fn of_outcome(call: &Call, outcome: &Outcome) -> Failure {
    let attempts = &outcome.failed_attempts;
    let last = attempts.iter().skip(attempts.len().saturating_sub(MAX_ATTEMPTS));
    let code = outcome.result.as_ref().err().map(|refusal| refusal.code.into());
    Failure {
        class: Some(outcome.class),
        status: Some(outcome.status().as_u16()),
        rule: outcome.rule.as_ref().map(|rule| rule.name.clone()),
        code: if is_switched_off(call, outcome) { Some(SWITCHED_OFF) } else { code },
        source: outcome.source.map(Into::into),
        stopped: outcome.stop.map(Into::into),
        outcome_unknown: outcome.unknown,
        attempts: outcome.attempts,
        failed_attempts: last.map(AttemptFailure::from).collect(),
        model: if attempts.is_empty() { None } else { model(call) },
        ..of_call(call)
    }
}

fn model(call: &Call) -> Option<Box<str>> {
    let model = call.view().billed_model()?;
    str::from_utf8(&model).ok().filter(|model| model.len() <= MAX_ID).map(Into::into)
}

fn of_call(call: &Call) -> Failure {
    Failure {
        id: call.record.get().map(ToString::to_string),
        key: call.key_text().map(Into::into),
        is_part: call.is_part,
        duration_ms: Some(call.began.elapsed().as_millis() as u64),
        ..on(&call.route, &call.id)
    }
}

fn on(route: &LiveRoute, id: &HeaderValue) -> Failure {
    Failure {
        at: Timestamp::now(),
        correlation_id: text(id).unwrap_or_default().to_owned(),
        upstream: route.upstream.name.clone(),
        route: route.policy.name.clone(),
        ..Failure::default()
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
