//! Tells metrics, the log, traces and the status page what happened. Nothing here may carry a path,
//! a query, a body, a credential or a provider's message: those hold phone numbers and keys.

mod failures;
mod spans;

use std::time::Duration;

use http::{HeaderMap, HeaderValue};
pub use spans::began;
use tokio::time::Instant;
use tracing::Level;

use super::{
    Body, Call, LiveRoute, Outcome, OwnLocation, ProxyError, Switch,
    admission::{Denied, account_scope},
    attempt::Attempt,
    findings,
};
use crate::{
    classify::Verdict,
    guard::Transition,
    policy::{Class, Rule},
    telemetry::{SWITCHED_OFF, sentry, trace::Trace},
    upstream::SendError,
    util::Digest,
};

/// `tracing` needs an event's level at compile time.
macro_rules! log_as {
    ($class:expr, $($fields:tt)*) => {
        match $class {
            Class::Success => tracing::event!(Level::DEBUG, $($fields)*),
            Class::Permanent | Class::Business => tracing::event!(Level::INFO, $($fields)*),
            Class::Transient | Class::Throttled => tracing::event!(Level::WARN, $($fields)*),
            Class::Critical => tracing::event!(Level::ERROR, $($fields)*),
        }
    };
}

const MAX_ID: usize = 128;

fn text(value: &HeaderValue) -> Option<&str> {
    value.to_str().ok().filter(|text| text.len() <= MAX_ID)
}

/// The provider's own id for an attempt.
pub fn request_id<'a>(call: &Call, attempt: &'a Attempt) -> Option<&'a str> {
    request_id_in(call, attempt.result.as_ref().ok()?.headers())
}

pub fn request_id_in<'a>(call: &Call, headers: &'a HeaderMap) -> Option<&'a str> {
    text(call.route.policy.dialect.request_id_from.iter().find_map(|name| headers.get(name))?)
}

pub fn sending(call: &Call, earlier_sends: u32) {
    if let Some(trace) = &call.trace {
        spans::sending(trace, call, earlier_sends);
    }
}

/// For an attempt whose body is still arriving. [`body_ended`] follows.
pub fn head_arrived(call: &Call, attempt: &Attempt) {
    call.route.state.critical_errors.succeeded(|| account_scope(call));
    if let Some(trace) = &call.trace {
        spans::head_arrived(trace, call, attempt);
    }
}

/// `took` counts from the send.
pub fn first_content(route: &LiveRoute, trace: Option<&Trace>, took: Duration) {
    route.state.metrics.time_first_token(&route.policy.name, took);
    trace.inspect(|trace| spans::first_content(trace, took));
}

pub fn attempted(call: &Call, number: u32, attempt: &Attempt, next_delay: Option<Duration>) {
    let (route, verdict) = (&call.route, &attempt.verdict);
    let is_plain_success = verdict.class == Class::Success && verdict.rule.is_none();
    let kind = (!is_plain_success).then(|| attempt.kind());
    route.count_attempt(verdict.class, kind.as_deref(), || account_scope(call));
    if verdict.class == Class::Throttled {
        findings::throttled(call, attempt);
    }
    if let Some(trace) = &call.trace {
        spans::head_arrived(trace, call, attempt);
        spans::attempt_ended(trace, verdict.class, kind.as_deref(), attempt.result.as_ref().err());
    }
    log_as!(
        verdict.class,
        message =
            if verdict.class == Class::Success { "attempt succeeded" } else { "attempt failed" },
        upstream = &*route.upstream.name,
        route = &*route.policy.name,
        class = <&str>::from(verdict.class),
        rule = kind.as_deref(),
        status = attempt.status().map(|status| status.as_u16()),
        attempt = number,
        next_delay_ms = next_delay.map(|delay| delay.as_millis() as u64),
        correlation_id = text(&call.id),
        request_id = request_id(call, attempt),
        user_id = call.user.as_ref().and_then(text),
        cause = attempt.result.as_ref().err().map(|error| &*error.cause),
        injected = attempt.injected.then_some(true),
        unbuffered = call.payload.why_streamed().map(<&str>::from),
    );
}

/// For an attempt whose head was a success. Gives the class that it ended in.
pub fn body_ended(
    route: &LiveRoute,
    id: &HeaderValue,
    trace: Option<&Trace>,
    number: u32,
    failure: Option<&Verdict>,
    cut: Option<&SendError>,
) -> Class {
    let (class, kind) = match (failure, cut) {
        (Some(event), _) => {
            (event.class, Some(event.rule.as_ref().map_or("stream_error", |r| &r.name)))
        }
        (None, Some(_)) => (Class::Transient, Some("stream_cut")),
        (None, None) => (Class::Success, None),
    };
    // The call is gone by now, so no later success can answer for it.
    route.count_attempt(class, kind, || Digest::of([kind.unwrap_or_default().as_bytes()]));
    trace.inspect(|trace| spans::attempt_ended(trace, class, kind, cut));
    if let Some(kind) = kind {
        failures::broke_off(route, id, number, (class, kind), cut);
        trace.inspect(|trace| spans::broke_off(trace, class, kind));
    }
    log_as!(
        class,
        message = if kind.is_none() { "attempt succeeded" } else { "answer broke off" },
        upstream = &*route.upstream.name,
        route = &*route.policy.name,
        class = <&str>::from(class),
        rule = kind,
        attempt = number,
        correlation_id = text(id),
        cause = cut.map(|error| &*error.cause),
    );
    class
}

/// `copy` is about to be sent as the hedge of `call`.
pub fn hedged(call: &Call, copy: &Call) {
    call.route.state.metrics.count_hedge();
    call.trace.iter().for_each(|trace| spans::hedged(trace, "lost"));
    copy.trace.iter().for_each(|trace| spans::is_hedge(trace));
}

/// For a hedge at its call's own upstream, where it is not counted as a call.
pub fn hedge_ended(copy: &Call, outcome: &Outcome) {
    copy.trace.iter().for_each(|trace| spans::ended(trace, outcome));
}

pub fn hedge_won(call: &Call) {
    call.route.state.metrics.count_hedge_won();
    if let Some(trace) = &call.trace {
        trace.end_attempt();
        spans::hedged(trace, "won");
    }
}

/// Logs a call that seawall refuses itself.
pub fn refused(call: &Call, refusal: ProxyError) -> Outcome {
    if !call.route.state.is_shadow {
        log_refusal(Some(&call.route), &call.id, call.user.as_ref(), &refusal);
    }
    refusal.into()
}

/// For a call that was never admitted.
pub fn denied(call: &Call, denied: Denied) -> Outcome {
    let refusal = denied.refusal();
    if matches!(denied, Denied::Abandoned) {
        return Outcome { stop: Some(denied.stop()), ..refusal.into() };
    }
    // A queued call that is turned back is only put off, and may be so many times.
    if !call.is_round() {
        let reason =
            if matches!(denied, Denied::Switch) { SWITCHED_OFF } else { refusal.code.into() };
        call.route.state.metrics.count_shielded(reason);
    }
    refused(call, refusal)
}

/// For a request that never became a call.
pub fn turned_away(route: Option<&LiveRoute>, id: &HeaderValue, refusal: &ProxyError) {
    log_refusal(route, id, None, refusal);
    if let Some(route) = route {
        route.metrics.count_call(refusal.code.class());
        failures::turned_away(route, id, refusal);
    } else {
        crate::telemetry::unrouted::count(refusal.code.into());
        failures::unrouted(id, refusal);
    }
}

fn log_refusal(
    route: Option<&LiveRoute>,
    id: &HeaderValue,
    user: Option<&HeaderValue>,
    refusal: &ProxyError,
) {
    let class = refusal.code.class();
    log_as!(
        class,
        message = "call refused",
        upstream = route.map(|route| &*route.upstream.name),
        route = route.map(|route| &*route.policy.name),
        class = <&str>::from(class),
        code = <&str>::from(refusal.code),
        correlation_id = text(id),
        user_id = user.and_then(text),
    );
}

/// For a call or a queued delivery.
pub fn concluded(call: &Call, outcome: &Outcome) {
    let met_failure = outcome.class != Class::Success || !outcome.failed_attempts.is_empty();
    if call.is_round() && !call.is_part {
        failures::round_ended(call, outcome);
    } else if met_failure && !(call.is_round() && outcome.attempts == 0) {
        failures::ended(call, outcome);
    }
    if let Some(trace) = &call.trace {
        spans::ended(trace, outcome);
    }
}

/// For a call that has ended after its caller left, and was counted then.
pub fn outlived(call: &Call, outcome: &Outcome) {
    failures::ended(call, outcome);
}

/// Counts a call, or leaves that to its body if it may yet fail, or to the queue.
pub fn ended(call: &Call, outcome: &mut Outcome) {
    concluded(call, outcome);
    let is_success = outcome.class == Class::Success;
    if !is_success && (is_switched_off(call, outcome) || call.is_round()) {
        return;
    }
    call.route.metrics.time_call(call.began.elapsed());
    let answer = outcome.result.as_mut();
    match answer
        .map(|answer| (answer.extensions().get::<OwnLocation>().is_some(), answer.body_mut()))
    {
        Ok((true, _receipt)) => {}
        Ok((_, Body::Streaming(flow))) if is_success => flow.count_for(&call.route),
        _ => call.route.metrics.count_call(outcome.class),
    }
}

/// Such a refusal is the operator's doing, and says nothing of the provider.
pub fn is_switched_off(call: &Call, outcome: &Outcome) -> bool {
    (outcome.class, outcome.attempts, outcome.unknown) == (Class::Transient, 0, false)
        && call.route.state.switch.get() == Switch::Open
}

/// Counts a call as rescued, or leaves that to its body if it may yet fail.
pub fn rescued(call: &Call, outcome: &mut Outcome) {
    let Some(by) = outcome.rescued_by.filter(|_| outcome.class == Class::Success) else { return };
    match outcome.result.as_mut().map(|answer| answer.body_mut()) {
        Ok(Body::Streaming(flow)) => flow.count_as_rescued(&call.route, by),
        _ => call.route.state.savings.count_rescued(by),
    }
}

pub fn breaker_changed(route: &LiveRoute, change: Transition) {
    let (upstream, name) = (&*route.upstream.name, &*route.policy.name);
    match change {
        _ if route.state.is_shadow => {}
        Transition::Opened(reason) => {
            route.state.metrics.count_breaker_opened();
            tracing::warn!(message = "breaker opened", upstream, route = name, %reason);
            sentry::breaker_opened(upstream, name, reason);
        }
        Transition::Closed => tracing::info!(message = "breaker closed", upstream, route = name),
    }
}

pub fn remembered(call: &Call, rule: &Rule, lasts: Duration) {
    tracing::info!(
        message = "refusal remembered",
        upstream = &*call.route.upstream.name,
        route = &*call.route.policy.name,
        rule = &*rule.name,
        for_ms = lasts.as_millis() as u64,
        correlation_id = text(&call.id),
    );
}

/// Counts a caller that leaves before its answer, which is no failure of the provider's.
pub struct HungUp<'c>(Option<&'c Call>);

impl<'c> HungUp<'c> {
    pub fn unless_answered(call: &'c Call) -> Self {
        Self(Some(call))
    }

    pub fn answered(mut self) {
        self.0 = None;
    }
}

impl Drop for HungUp<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.0 {
            call.route.state.metrics.count_cancelled();
            failures::caller_left(call);
            findings::caller_left(call);
        }
    }
}

impl LiveRoute {
    fn count_attempt(&self, class: Class, kind: Option<&str>, scope: impl FnOnce() -> Digest) {
        let errors = &self.state.critical_errors;
        match class {
            Class::Success => errors.succeeded(scope),
            Class::Critical => errors.failed(scope(), kind.unwrap_or_default(), Instant::now()),
            _ => {}
        }
        match kind {
            Some(kind) => self.state.metrics.count_attempt(&self.policy.name, class, kind),
            None => self.metrics.count_plain_success(),
        }
    }
}
