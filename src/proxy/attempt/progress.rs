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
    upstream::{Fault, Freshness, SendError},
};

/// A caller would rather hear of a longer wait than sit through it.
const MAX_HINT: Duration = Duration::from_secs(300);

pub enum Next {
    RetryAt(Instant),
    Stop(Option<Stop>),
}

#[derive(Default)]
pub struct Progress {
    pub sends: u32,
    /// Turns in the backoff schedule on which the breaker let nothing through.
    skipped: u32,
    unknown: bool,
    /// The last real result, which is worth more to the caller than a later refusal.
    last: Option<Box<Attempt>>,
    denied: Option<Denied>,
    failed_attempts: Vec<FailedAttempt>,
}

impl Progress {
    pub fn count_send(&mut self, call: &Call, now: Instant) {
        if let (0, Some(share)) = (self.sends, call.route.policy.retry.budget) {
            call.route.state.budget.lock().earn(now, share);
        }
        self.sends += 1;
    }

    pub fn freshness(&self, call: &Call) -> Freshness {
        match &self.last {
            Some(last) if last.result.is_err() => Freshness::New,
            _ if call.repeat_is_harmless() && call.payload.bytes().is_some() => Freshness::Any,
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
        self.note_effect(call, &attempt);
        let next = self.next_attempt(call, &attempt, now);
        let delay = match next {
            Next::RetryAt(at) => Some(at - now),
            Next::Stop(_) => None,
        };
        // A call that ends on an excused attempt counts by its earlier ones, as its standing drops.
        if !attempt.result.as_ref().is_err_and(|error| error.excused) {
            admission.standing.record(verdict.class, verdict.rule.as_deref(), delay.is_some());
        } else if delay.is_some() {
            admission.standing.excuse();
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
                let has_turn = self.sends + self.skipped < call.route.policy.retry.attempts;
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
        let result = last.result.map_err(|error| explain(&error, self.unknown, call));
        Outcome {
            attempts: self.sends,
            unknown: self.unknown,
            stop,
            failed_attempts: self.failed_attempts,
            ..Outcome::judged(result, last.verdict, source)
        }
    }

    /// Unknown sticks until a definite result, which only a repeat under the same key can give:
    /// the provider then answers for the earlier attempt too.
    fn note_effect(&mut self, call: &Call, attempt: &Attempt) {
        let verdict = &attempt.verdict;
        if attempt.injected || call.effect() == Effect::None {
            return;
        }
        if verdict.processed {
            self.unknown = true;
        } else if matches!(verdict.class, Class::Permanent | Class::Business)
            && attempt.result.is_ok()
            && call.effect() == Effect::Write
            && call.repeat_is_harmless()
        {
            self.unknown = false;
        }
    }

    fn next_attempt(&self, call: &Call, attempt: &Attempt, now: Instant) -> Next {
        let (policy, verdict) = (&call.route.policy, &attempt.verdict);
        let throttled = verdict.class == Class::Throttled;
        let stop = |why| Next::Stop(Some(why));
        if !verdict.retryable {
            let may_pass = throttled || verdict.class == Class::Transient;
            return Next::Stop(may_pass.then_some(Stop::NotRetryable));
        }
        if let Some(why) = call.payload.progressed().and(call.payload.why_streamed()) {
            return stop(why);
        }
        if !verdict.may_resend(policy, call.effect()) {
            return stop(Stop::UnsafeToResend);
        }
        if self.sends >= policy.retry.attempts {
            return stop(Stop::Attempts);
        }
        let longest_hint = if throttled { policy.throttle.max_wait } else { MAX_HINT };
        let hint = attempt.wait();
        let at = now + hint.unwrap_or_else(|| self.backoff(call));
        if hint > Some(longest_hint) || at >= call.wait_until() {
            return stop(Stop::Deadline);
        }
        let within_budget = throttled
            || policy
                .retry
                .budget
                .is_none_or(|share| share > 0.0 && call.route.state.budget.lock().try_spend(now));
        if within_budget { Next::RetryAt(at) } else { stop(Stop::Budget) }
    }

    fn backoff(&self, call: &Call) -> Duration {
        backoff(&call.route.policy.retry, self.sends + self.skipped, fastrand::f64())
    }
}

/// What to tell a caller whose last attempt got no whole answer.
fn explain(error: &SendError, unknown: bool, call: &Call) -> ProxyError {
    match error.fault {
        Fault::CallerFailed => Code::BadRequest.because("The request's body stalled or broke off."),
        _ if unknown && call.effect() == Effect::Write => Code::OutcomeUnknown.because(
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
