//! Keeps a client's own retries from multiplying seawall's, without taking away any that it needs.
//!
//! An SDK that obeys a header is told to stop, once seawall has done that job. Any other client's
//! retry is sent once, so none that would succeed is refused.

use std::{hash::BuildHasher, time::Duration};

use http::{HeaderName, HeaderValue, header::RETRY_AFTER};
use tokio::time::Instant;

use super::{Call, Code, Outcome, Source, Stop, admission::Admission};
use crate::{
    guard::{FinalFailure, RequestKey},
    policy::Class,
    util::Digest,
};

/// Some SDKs sit through a `Retry-After` of any length. None that has a limit has a longer one.
const MAX_SDK_WAIT: Duration = Duration::from_secs(120);
/// Calls with no body are often alike, so one is taken for a retry only if it comes after a backoff.
const MIN_BACKOFF: Duration = Duration::from_millis(350);
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// Whether a call that has failed is a client's retry of one that used up its attempts.
pub(super) fn is_retry(call: &Call) -> bool {
    *call.is_client_retry.get_or_init(|| {
        let requests = &call.route.state.failed_requests;
        !requests.is_empty()
            && !call.is_queued
            && key(call).is_some_and(|key| requests.claim(key, call.began, Instant::now()))
    })
}

/// Learns from what a caller is about to get, and says whether its SDK should be told not to retry.
pub(super) fn note_end(call: &Call, outcome: &Outcome) -> bool {
    let requests = &call.route.state.failed_requests;
    if !outcome.is_failure() {
        if !requests.is_empty()
            && outcome.source.is_none()
            && let Some(key) = key(call)
        {
            requests.succeeded(key, Instant::now());
        }
        return false;
    }
    let wait = retry_after(outcome).unwrap_or_default();
    if matches!(outcome.class, Class::Transient | Class::Throttled)
        && let was_retry = is_retry(call)
        && (was_retry || outcome.failed_attempts.len() > 1)
        && let Some(key) = key(call)
    {
        requests.failed(
            key,
            FinalFailure { was_retry, ..final_failure(call, wait) },
            Instant::now(),
        );
    }
    may_duplicate(call, outcome) || has_taken_over(call, outcome, wait)
}

pub(super) fn final_failure(call: &Call, wait: Duration) -> FinalFailure {
    let has_body = call.payload.bytes().is_some_and(|body| !body.is_empty());
    let min_backoff = if has_body { Duration::ZERO } else { MIN_BACKOFF };
    FinalFailure { was_retry: false, took: call.began.elapsed(), min_backoff, wait }
}

/// Under a key that seawall made, a repeat is harmless only while seawall makes it.
fn may_duplicate(call: &Call, outcome: &Outcome) -> bool {
    outcome.unknown
        && (call.made_key.is_some() || !call.repeat_is_harmless())
        && !call.route.policy.retry.risk_duplicates
}

/// Whether seawall has made the retries that are of use, or holds calls back on purpose.
fn has_taken_over(call: &Call, outcome: &Outcome, wait: Duration) -> bool {
    let policy = &call.route.policy;
    if outcome.attempts == 0
        && outcome.source == Some(Source::Proxy)
        && let Err(error) = &outcome.result
    {
        return match error.code {
            Code::CircuitOpen => true,
            Code::RateLimited if !policy.rate_limits.is_empty() => true,
            Code::RateLimited => !leaves_wait_to_client(call, wait),
            Code::SlowCaller => false,
            _ => outcome.class == Class::Permanent,
        };
    }
    if policy.retry.attempts == 1 {
        return is_held_open(call);
    }
    match outcome.stop {
        Some(Stop::Deadline | Stop::RateLimited) => !leaves_wait_to_client(call, wait),
        Some(Stop::BodyTooLarge | Stop::BufferFull | Stop::Overloaded | Stop::Abandoned) => false,
        // It may be a new call after all, which must not lose both kinds of retry.
        Some(Stop::ClientRetry) => false,
        Some(Stop::Attempts | Stop::NotRetryable | Stop::UnsafeToResend) => true,
        Some(Stop::Budget | Stop::CircuitOpen) | None => true,
    }
}

/// A caller that has set `seawall-timeout` wants an answer within it.
fn leaves_wait_to_client(call: &Call, wait: Duration) -> bool {
    call.timeout.is_none() && wait <= MAX_SDK_WAIT
}

/// A retry would then only swap the provider's answer for the breaker's.
fn is_held_open(call: &Call) -> bool {
    call.route.policy.breaker.as_ref().is_some_and(|breaker| breaker.block.open_for.is_some())
        && Admission::new(call).breaker.is_open(Instant::now())
}

pub(super) fn retry_after(outcome: &Outcome) -> Option<Duration> {
    match &outcome.result {
        Ok(response) => {
            let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
            Duration::try_from_secs_f64(seconds).ok()
        }
        Err(error) => error.retry_after,
    }
}

/// `None` for a body that was not kept.
pub(super) fn key(call: &Call) -> Option<RequestKey<impl FnOnce() -> Digest>> {
    let (path, length) = (call.target.path(), call.payload.bytes()?.len());
    let digest = move || {
        let keys = call.route.policy.idempotency.as_ref();
        let given = call.headers.get(keys.map_or(IDEMPOTENCY_KEY, |keys| keys.header.clone()));
        let given = given.filter(|_| call.made_key.is_none()).map(HeaderValue::as_bytes);
        let view = call.view();
        let head = [path.as_bytes(), given.unwrap_or_default()];
        call.identity(&view).mix(Digest::of(head.into_iter().chain(view.content())))
    };
    let outline = foldhash::fast::FixedState::default().hash_one((path, length));
    Some(RequestKey { outline, digest })
}
