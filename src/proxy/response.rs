//! What the caller sees of an outcome.

use std::sync::LazyLock;

use futures_util::future::{Either, FutureExt, ready};
use http::{
    HeaderMap, HeaderValue, Response, StatusCode, Version,
    header::{LOCATION, RETRY_AFTER},
};

use super::{
    Body, Call, LiveRoute, Outcome, Port, ProxyError, Source, address, client_retries,
    error::ErrorBody, findings, headers, replay_body, report,
};
use crate::policy::{self, Class, ErrorStyle, OwnErrors, Route, preset};

/// Envelopes take the numbers from here up, by class; seawall's own errors those below.
const FIRST_ENVELOPE_NUMBER: u32 = 50;

/// Until the upstream is known, any SDK may be calling, so an error has every preset's fields.
static SHAPE_FOR_ANY_SDK: LazyLock<Option<OwnErrors>> = LazyLock::new(|| {
    let upstreams = preset::names()
        .map(|name| format!("{name}: {{ provider: {name}, url: 'http://unused.invalid' }}"));
    let yaml = format!("upstreams: {{ {} }}", Vec::from_iter(upstreams).join(", "));
    let mut shape = OwnErrors::default();
    for upstream in &policy::parse(&yaml).ok()?.upstreams {
        let own = &upstream.routes.first()?.dialect.own_errors;
        shape.first_number = shape.first_number.max(own.first_number);
        shape.fields.extend(own.fields.clone());
    }
    Some(shape)
});

/// Marks a response whose `Location` is seawall's and not the provider's.
#[derive(Clone, Copy)]
pub struct OwnLocation;

/// Ready at once, unless the provider left some of the request unread.
pub fn respond(
    call: &Call,
    port: &Port,
    mut outcome: Outcome,
) -> impl Future<Output = Response<Body>> + use<> {
    if let Ok(response) = &mut outcome.result
        && outcome.source != Some(Source::Failover)
        && response.extensions().get::<OwnLocation>().is_none()
        && let Some(location) = response.headers_mut().get_mut(LOCATION)
        && let Some(rewritten) = address::relocate(location, call, port)
    {
        *location = rewritten;
    }
    let response = finish(call, outcome);
    let is_over = matches!(response.body(), Body::Whole(_));
    match is_over.then(|| call.payload.take_unread()).flatten() {
        None => Either::Left(ready(response)),
        Some(unread) => Either::Right(Box::pin(replay_body::drain(unread).map(|()| response))),
    }
}

pub(super) fn finish(call: &Call, mut outcome: Outcome) -> Response<Body> {
    report::ended(call, &mut outcome);
    report::rescued(call, &mut outcome);
    findings::ended(call, &outcome);
    let (unknown, stops_retries) = (outcome.unknown, client_retries::note_end(call, &outcome));
    let mut response = render(Some(&call.route.policy), &call.id, outcome);
    if stops_retries && let Some(name) = &call.route.policy.dialect.retry_header {
        response.headers_mut().insert(name, HeaderValue::from_static("false"));
    }
    // With the key, the caller can repeat the call safely and learn what happened.
    if unknown
        && let Some((key, keys)) =
            call.made_key.as_ref().zip(call.route.policy.idempotency.as_ref())
    {
        response.headers_mut().insert(&keys.header, key.clone());
    }
    response
}

/// For a request that never became a call.
pub fn error_response(
    route: Option<&LiveRoute>,
    request: &mut HeaderMap,
    refusal: ProxyError,
) -> Response<Body> {
    let id = headers::ensure_correlation_id(request);
    report::turned_away(route, &id, &refusal);
    render(route.map(|route| &*route.policy), &id, refusal.into())
}

pub fn render(route: Option<&Route>, id: &HeaderValue, outcome: Outcome) -> Response<Body> {
    let failed = outcome.is_failure();
    let Outcome { result, class, rule, message, source, attempts, unknown, stop, .. } = outcome;
    let shape = route.map(|route| &route.dialect.own_errors).or_else(|| SHAPE_FOR_ANY_SDK.as_ref());
    let mut response = match result {
        Err(refusal) => refusal.response(shape, id),
        Ok(answer) if failed && route.is_some_and(|route| route.errors == ErrorStyle::Envelope) => {
            let told = rule.as_ref().and_then(|rule| rule.user_message.as_deref());
            let body = ErrorBody {
                kind: class.into(),
                code: rule.as_ref().map_or(class.into(), |rule| &rule.name),
                number: FIRST_ENVELOPE_NUMBER + class as u32,
                message: told.or(message.as_deref()).unwrap_or(plain_words(class)),
                id,
                shape,
            };
            envelope(&answer, class, &body)
        }
        Ok(answer) => answer,
    };
    *response.version_mut() = Version::HTTP_11;

    let headers = response.headers_mut();
    headers.insert(&headers::CORRELATION_ID, id.clone());
    headers.insert(&headers::CLASS, HeaderValue::from_static(class.into()));
    headers.insert(&headers::ATTEMPTS, count(attempts));
    if let Some(name) = rule.and_then(|rule| HeaderValue::from_str(&rule.name).ok()) {
        headers.insert(&headers::RULE, name);
    }
    let words = [
        (&headers::SOURCE, source.map(Into::into)),
        (&headers::STOPPED, stop.map(Into::into)),
        (&headers::OUTCOME, unknown.then_some("unknown")),
    ];
    for (name, word) in words {
        if let Some(word) = word {
            headers.insert(name, HeaderValue::from_static(word));
        }
    }
    response
}

fn count(attempts: u32) -> HeaderValue {
    if attempts == 1 { HeaderValue::from_static("1") } else { attempts.into() }
}

/// Keeps the status and the wait, and nothing else of the provider's.
fn envelope(answer: &Response<Body>, class: Class, body: &ErrorBody) -> Response<Body> {
    let status = match class {
        _ if !answer.status().is_success() => answer.status(),
        Class::Throttled => StatusCode::TOO_MANY_REQUESTS,
        Class::Permanent | Class::Business => StatusCode::BAD_REQUEST,
        _ => StatusCode::BAD_GATEWAY,
    };
    let mut response = body.response(status);
    if let Some(wait) = answer.headers().get(RETRY_AFTER) {
        response.headers_mut().insert(RETRY_AFTER, wait.clone());
    }
    response
}

fn plain_words(class: Class) -> &'static str {
    match class {
        Class::Throttled => "The service is busy. Please try again shortly.",
        Class::Permanent => "The request could not be completed as it was made.",
        Class::Business => "The request was declined.",
        _ => "The service is unavailable. Please try again later.",
    }
}
