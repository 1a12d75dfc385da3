//! What a call has been through, and from that whether it goes on.

use std::time::Duration;

use tokio::time::Instant;

use super::Attempt;
use crate::{
    guard::{Traits, backoff},
    policy::{Class, Effect},
    proxy::{
        Call, Code, FailedAttempt, Outcome, ProxyError, Stop,
        admission::{Admission, Denied},
        client_retries, report,
        upstream_state::Counted,
    },
    resend::{self, CallClock, Obstacle, SendResult},
    upstream::{Fault, Freshness, SendError},
};

/// Calls that a limit throttled together are told the same wait. If it is so long that the pace
/// will have lapsed, they come back over this much more.
const MIN_SPREAD_WAIT: Duration = Duration::from_secs(2);
const SPREAD: Duration = Duration::from_millis(500);

pub enum Next {
    RetryAt(Instant),
    Stop(Option<Stop>),
}

#[derive(Default)]
pub struct AttemptLog {
    pub sends: u32,
    /// Those of the sends that found the call's key still in flight.
    polls: u32,
    /// Turns in the backoff schedule on which the breaker let nothing through.
    skipped: u32,
    /// The last real result, which is worth more to the caller than a later refusal.
    pub last: Option<Box<Attempt>>,
    pub denied: Option<Denied>,
    failed_attempts: Vec<FailedAttempt>,
}

impl AttemptLog {
    pub fn count_send(&mut self, call: &Call, traits: Traits, attempt: &Attempt, now: Instant) {
        let (budget, policy) = (&call.route.state.budget, call.route.policy.retry.budget);
        match &self.last {
            None => budget.lock().first_send(now, policy),
            Some(last) if last.verdict.class == Class::Transient && self.polls == 0 => {
                let has_failed = attempt.verdict.class == Class::Transient;
                budget.lock().retry_ended(now, policy, has_failed.then_some(traits));
            }
            Some(_) => {}
        }
        self.sends += 1;
    }

    /// A retry after a timeout is left out: that it is still in flight is no good sign.
    pub fn count_retry_in_flight<'c>(&self, call: &'c Call) -> Option<Counted<'c>> {
        let last = self.last.as_ref().filter(|last| last.verdict.class == Class::Transient)?;
        let has_timed_out = last.result.as_ref().is_err_and(|it| it.fault == Fault::Timeout);
        (!has_timed_out).then(|| call.route.state.retries_in_flight.count())
    }

    pub fn freshness(&self) -> Freshness {
        match &self.last {
            Some(last) if last.result.is_err() => Freshness::New,
            _ => Freshness::Recent,
        }
    }

    /// For a call that is settled by one attempt, whatever that came to.
    pub fn outcome_of(call: &Call, attempt: Attempt) -> Outcome {
        let source = attempt.source();
        let result = attempt.result.map_err(|error| describe(&error, call));
        Outcome { attempts: 1, ..Outcome::judged(result, attempt.verdict, source) }
    }

    /// Adds what the call has been through to the outcome that ends it.
    pub fn conclude(self, last: Outcome) -> Outcome {
        Outcome { attempts: self.sends, failed_attempts: self.failed_attempts, ..last }
    }

    pub fn failed(
        &mut self,
        call: &Call,
        attempt: Attempt,
        admission: &mut Admission,
        now: Instant,
    ) -> Next {
        let verdict = &attempt.verdict;
        if !attempt.injected {
            call.record_send(SendResult::of(verdict, attempt.result.is_ok()));
        }
        self.polls += u32::from(resend::is_poll(&call.destination(), verdict));
        let next = self.next_attempt(call, &attempt, admission, now);
        let delay = match next {
            Next::RetryAt(at) => Some(at - now),
            Next::Stop(_) => None,
        };
        // A call that ends on an excused attempt counts by its earlier ones, when its permit drops.
        if !attempt.is_excused() {
            admission.breaker.record(verdict.class, verdict.rule.as_deref(), delay.is_some());
        } else if delay.is_some() {
            admission.breaker.excuse();
        }
        report::attempted(call, self.sends, &attempt, delay);
        self.failed_attempts.push(attempt.failure(call));
        self.last = Some(Box::new(attempt));
        next
    }

    /// When to ask again. A call that is under way, or only suspect, loses a turn to the breaker.
    pub fn denied(
        &mut self,
        call: &Call,
        denied: Denied,
        admission: &mut Admission,
    ) -> Result<Instant, Stop> {
        self.denied = Some(denied);
        let is_under_way = self.sends + self.skipped > 0;
        let is_turn =
            matches!(denied, Denied::Breaker { is_suspect, .. } if is_suspect || is_under_way);
        if !is_turn || admission.last_turn.is_some() {
            return Err(denied.stop());
        }
        let now = Instant::now();
        self.skipped += 1;
        if self.sends - self.polls + self.skipped >= call.route.policy.retry.attempts {
            return Ok(*admission.last_turn.insert(now));
        }
        // Had it been sent, it would have been asked to wait as before.
        let asked = self.last.as_ref().and_then(|last| last.wait()).unwrap_or_default();
        Some(now + self.backoff(call).max(asked))
            .filter(|&at| at < call.wait_until())
            .ok_or(denied.stop())
    }

    pub fn stopped(mut self, call: &Call, stop: Option<Stop>) -> Outcome {
        let Some(last) = self.last.take() else {
            return report::denied(call, self.denied.unwrap_or(Denied::Slots));
        };
        if let Some(stop) = stop {
            call.route.state.metrics.count_stop(stop.into());
        }
        Outcome { stop, ..self.conclude(Self::outcome_of(call, *last)) }
    }

    fn next_attempt(
        &self,
        call: &Call,
        attempt: &Attempt,
        admission: &Admission,
        now: Instant,
    ) -> Next {
        let (policy, verdict) = (&call.route.policy, &attempt.verdict);
        let stop = |why| Next::Stop(Some(why));
        let spent_body = call.payload.why_spent();
        if let Some(why) = spent_body.filter(|_| verdict.retryable) {
            return stop(why);
        }
        let poll = resend::is_poll(&call.destination(), verdict).then_some(self.polls);
        let is_held = verdict.class == Class::Throttled && admission.is_paced(now);
        let clock = CallClock {
            sends: self.sends - self.polls,
            age: now - call.began,
            time_left: call.wait_until() - now,
            is_paced: is_held && !admission.is_paused(call, now),
            has_soft_limit: verdict.wait_is_refill && admission.has_soft_limit(),
        };
        let backoff = poll.map_or_else(|| self.backoff(call), resend::poll_delay);
        let wait =
            match resend::retry(&call.history(), &call.destination(), verdict, backoff, clock) {
                Ok(wait) => wait,
                Err(Obstacle::Final) => return Next::Stop(None),
                Err(Obstacle::NotRetryable) => return stop(Stop::NotRetryable),
                Err(Obstacle::Unsafe) => return stop(Stop::UnsafeToResend),
                Err(Obstacle::Attempts) => return stop(Stop::Attempts),
                Err(Obstacle::Wait) => return stop(Stop::Deadline),
            };
        if poll.is_none() && client_retries::is_retry(call) {
            return stop(Stop::ClientRetry);
        }
        if verdict.class == Class::Throttled || poll.is_some() {
            let room = SPREAD.min((clock.time_left - wait) / 2);
            let is_spread = verdict.wait.is_some() && is_held && wait >= MIN_SPREAD_WAIT;
            return Next::RetryAt(
                now + wait + room.mul_f64(if is_spread { fastrand::f64() } else { 0.0 }),
            );
        }
        if admission.last_turn.is_some() {
            return stop(Stop::Attempts);
        }
        let state = &call.route.state;
        let in_flight = state.retries_in_flight.get();
        let retry = (&admission.breaker.traits(), self.sends);
        match state.budget.lock().allows_retry(now, policy.retry.budget, retry, in_flight) {
            true => Next::RetryAt(now + wait),
            false => stop(Stop::Budget),
        }
    }

    fn backoff(&self, call: &Call) -> Duration {
        backoff(&call.route.policy.retry, self.sends - self.polls + self.skipped, fastrand::f64())
    }
}

/// What to tell a caller whose last attempt got no whole answer.
fn describe(error: &SendError, call: &Call) -> ProxyError {
    match error.fault {
        Fault::CallerFailed => Code::BadRequest.because("The request's body stalled or broke off."),
        _ if call.history().is_unknown() && call.effect() == Effect::Write => Code::OutcomeUnknown.because(
            "The provider may or may not have acted on this call. Check before sending it again.",
        ),
        Fault::Unreachable => Code::UpstreamUnreachable.because(
            "The provider could not be reached. Try again later; seawall's log has the cause.",
        ),
        Fault::Timeout => {
            Code::UpstreamTimeout.because("The provider did not answer in time. Try again later.")
        }
        Fault::ConnectionLost => {
            Code::UpstreamFailed.because("The provider's answer broke off. Try again later.")
        }
    }
}
