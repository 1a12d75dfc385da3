//! What a call has been through, and from that whether it goes on.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Attempt;
use crate::{
    guard::backoff,
    policy::{Class, Effect},
    proxy::{
        Call, Code, FailedAttempt, Outcome, ProxyError, Stop,
        admission::{Admission, Denied},
        report,
    },
    resend::{self, CallClock, Obstacle, SendResult},
    upstream::{Fault, Freshness, SendError},
};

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
    last: Option<Box<Attempt>>,
    denied: Option<Denied>,
    failed_attempts: Vec<FailedAttempt>,
}

impl AttemptLog {
    pub fn count_send(&mut self, call: &Call, now: Instant) {
        if let (0, Some(share)) = (self.sends, call.route.policy.retry.budget) {
            call.route.state.budget.lock().earn(now, share);
        }
        self.sends += 1;
    }

    pub fn freshness(&self) -> Freshness {
        match &self.last {
            Some(last) if last.result.is_err() => Freshness::New,
            _ => Freshness::Recent,
        }
    }

    pub fn succeeded(self, attempt: Attempt) -> Outcome {
        let source = attempt.source();
        let result =
            attempt.result.map_err(|_| Code::InternalError.because("seawall lost the answer."));
        let (attempts, failed_attempts) = (self.sends, self.failed_attempts);
        Outcome { attempts, failed_attempts, ..Outcome::judged(result, attempt.verdict, source) }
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
        let next = self.next_attempt(call, &attempt, now);
        let delay = match next {
            Next::RetryAt(at) => Some(at - now),
            Next::Stop(_) => None,
        };
        // A call that ends on an excused attempt counts by its earlier ones, when its permit drops.
        if !attempt.result.as_ref().is_err_and(|error| error.excused) {
            admission.breaker.record(verdict.class, verdict.rule.as_deref(), delay.is_some());
        } else if delay.is_some() {
            admission.breaker.excuse();
        }
        report::attempted(call, self.sends, &attempt, delay);
        self.failed_attempts.push(FailedAttempt {
            at: SystemTime::now(),
            class: verdict.class,
            status: attempt.status(),
            kind: attempt.kind(),
            cause: attempt.result.as_ref().err().map(|error| error.cause.clone()),
            request_id: report::request_id(call, &attempt).map(str::to_owned),
        });
        self.last = Some(Box::new(attempt));
        next
    }

    pub fn denied(&mut self, call: &Call, denied: Denied) -> Next {
        self.denied = Some(denied);
        let under_way = self.sends + self.skipped > 0;
        let stop = match denied {
            Denied::Breaker { in_doubt, .. } if in_doubt || under_way => {
                self.skipped += 1;
                let at = Instant::now() + self.backoff(call);
                let has_turn =
                    self.sends - self.polls + self.skipped < call.route.policy.retry.attempts;
                if has_turn && at < call.wait_until() {
                    return Next::RetryAt(at);
                }
                Stop::CircuitOpen
            }
            Denied::Breaker { .. } | Denied::Switch => Stop::CircuitOpen,
            Denied::Rate { .. } => Stop::RateLimited,
            Denied::Slots => Stop::Overloaded,
            Denied::Abandoned => Stop::Abandoned,
        };
        Next::Stop(Some(stop))
    }

    pub fn stopped(self, call: &Call, stop: Option<Stop>) -> Outcome {
        let Some(last) = self.last else {
            let refusal = self.denied.unwrap_or(Denied::Slots).refusal();
            if stop == Some(Stop::Abandoned) {
                return Outcome { stop, ..refusal.into() };
            }
            call.route.state.metrics.count_shielded(refusal.code.into());
            return report::refused(call, refusal);
        };
        if let Some(stop) = stop {
            call.route.state.metrics.count_stop(stop.into());
        }
        let source = last.source();
        let result = last.result.map_err(|error| describe(&error, call));
        Outcome {
            attempts: self.sends,
            stop,
            failed_attempts: self.failed_attempts,
            ..Outcome::judged(result, last.verdict, source)
        }
    }

    fn next_attempt(&self, call: &Call, attempt: &Attempt, now: Instant) -> Next {
        let (policy, verdict) = (&call.route.policy, &attempt.verdict);
        let stop = |why| Next::Stop(Some(why));
        let spent_body = call.payload.why_spent();
        if let Some(why) = spent_body.filter(|_| verdict.retryable) {
            return stop(why);
        }
        let poll = resend::is_poll(&call.destination(), verdict).then_some(self.polls);
        let wait = attempt.wait().or(poll.map(resend::poll_delay));
        let wait = wait.unwrap_or_else(|| self.backoff(call));
        let clock = CallClock {
            sends: self.sends - self.polls,
            age: now - call.began,
            time_left: call.wait_until() - now,
        };
        match resend::retry(&call.history(), &call.destination(), verdict, wait, clock) {
            Ok(()) => {}
            Err(Obstacle::Final) => return Next::Stop(None),
            Err(Obstacle::NotRetryable) => return stop(Stop::NotRetryable),
            Err(Obstacle::Unsafe) => return stop(Stop::UnsafeToResend),
            Err(Obstacle::Attempts) => return stop(Stop::Attempts),
            Err(Obstacle::Wait) => return stop(Stop::Deadline),
        }
        let within_budget = verdict.class == Class::Throttled
            || poll.is_some()
            || policy
                .retry
                .budget
                .is_none_or(|share| share > 0.0 && call.route.state.budget.lock().try_spend(now));
        if within_budget { Next::RetryAt(now + wait) } else { stop(Stop::Budget) }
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
