//! What a call's spans say, in OpenTelemetry's words where it has them. There is no URL.

use std::time::Duration;

use http::{HeaderValue, Method};
use tokio::time::Instant;

use crate::{
    policy::Class,
    proxy::{Call, LiveRoute, Outcome, attempt::Attempt},
    telemetry::trace::{Span, Trace},
    upstream::SendError,
};

const STATUS: &str = "http.response.status_code";
const KNOWN_METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"];

pub fn began(trace: &Trace, route: &LiveRoute, method: &Method, id: &HeaderValue) {
    let (upstream, route, method) = (&route.upstream.name, &route.policy.name, known(method));
    trace.describe_call(|span| {
        span.name(format!("{} {upstream}/{route}", method.unwrap_or("HTTP")));
        span.set("http.request.method", method.or(Some("_OTHER")));
        span.set("seawall.upstream", Some(upstream.to_string()));
        span.set("seawall.route", Some(route.to_string()));
        span.set("seawall.correlation_id", super::text(id).map(str::to_owned));
    });
}

pub fn sending(trace: &Trace, call: &Call, earlier_sends: u32) {
    let (target, method) = (call.pool.target(), known(&call.method).unwrap_or("HTTP"));
    let port = target.authority.port_u16().unwrap_or(if target.https { 443 } else { 80 });
    trace.begin_attempt();
    trace.describe_attempt(|span| {
        span.name(format!("{method} {}", call.route.upstream.name));
        span.set("server.address", Some(target.authority.host().to_owned()));
        span.set("server.port", Some(u32::from(port)));
        span.set("http.request.resend_count", (earlier_sends > 0).then_some(earlier_sends));
        span.set("seawall.learned_concurrency", call.route.overload_limit(Instant::now()));
    });
}

pub fn head_arrived(trace: &Trace, call: &Call, attempt: &Attempt) {
    trace.describe_attempt(|span| {
        span.set(STATUS, attempt.status().map(|status| u32::from(status.as_u16())));
        span.set("seawall.request_id", super::request_id(call, attempt).map(str::to_owned));
        span.set("seawall.injected", attempt.injected.then_some(true));
    });
}

pub fn first_content(trace: &Trace, took: Duration) {
    let millis = u32::try_from(took.as_millis()).ok();
    trace.describe_attempt(|span| span.set("seawall.first_token_ms", millis));
}

pub fn attempt_ended(trace: &Trace, class: Class, kind: Option<&str>, error: Option<&SendError>) {
    trace.describe_attempt(|span| {
        judged(span, class, kind);
        span.set("seawall.cause", error.map(|error| error.cause.clone()));
    });
    trace.end_attempt();
}

pub fn hedged(trace: &Trace, result: &'static str) {
    trace.describe_call(|span| span.set("seawall.hedge_result", Some(result)));
}

pub fn is_hedge(trace: &Trace) {
    trace.describe_call(|span| span.set("seawall.hedge", Some(true)));
}

/// The call had been a success.
pub fn broke_off(trace: &Trace, class: Class, kind: &str) {
    trace.describe_call(|span| judged(span, class, Some(kind)));
}

pub fn ended(trace: &Trace, outcome: &Outcome) {
    let code = outcome.result.as_ref().err().map(|refusal| refusal.code.into());
    let last = outcome.failed_attempts.last().filter(|_| outcome.class != Class::Success);
    let kind = outcome.rule.as_ref().map(|rule| &*rule.name);
    trace.describe_call(|span| {
        judged(span, outcome.class, kind.or(code).or(last.map(|last| &*last.kind)));
        span.set(STATUS, Some(u32::from(outcome.status().as_u16())));
        span.set("seawall.attempts", Some(outcome.attempts));
        span.set("seawall.source", outcome.source.map(<&str>::from));
        span.set("seawall.stopped", outcome.stop.map(<&str>::from));
        span.set("seawall.outcome", outcome.unknown.then_some("unknown"));
    });
}

fn judged(span: &mut Span, class: Class, kind: Option<&str>) {
    let name: &'static str = class.into();
    span.set("seawall.class", Some(name));
    span.set("seawall.rule", kind.map(str::to_owned));
    span.conclude(class.is_failure().then(|| kind.unwrap_or(name).to_owned()));
}

fn known(method: &Method) -> Option<&'static str> {
    KNOWN_METHODS.into_iter().find(|known| method == known)
}
