//! What a call's members made of it, and which of their answers its caller gets.

use crate::{
    policy::Class,
    proxy::{Call, Code, FailedAttempt, Outcome, Proxy, relay, report},
    telemetry::Rescue,
};

pub const NO_MEMBER: &str = "No member of the pool can take this call, so it was not sent. \
    Check each member's models, path and forward_credentials in the policy.";

#[derive(Default)]
pub struct Results {
    best: Option<(Worth, Box<Call>, Outcome)>,
    pub attempts: u32,
    pub failed_attempts: Vec<FailedAttempt>,
}

/// The least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// The member lacks the model, or what the call names.
    Missing,
    /// A fault of one member's account.
    Critical,
    NotSent,
    MayPass,
    /// It may have had an effect there.
    Unknown,
    /// The request itself was refused, or served.
    Final,
}

impl Results {
    pub fn add(&mut self, moved: Call, mut outcome: Outcome, is_missing: bool) {
        self.attempts += outcome.attempts;
        self.failed_attempts.extend(outcome.failed_attempts.iter().cloned());
        outcome.unknown = outcome.class != Class::Success && moved.history().is_unknown();
        let worth = match outcome.class {
            _ if is_missing => Worth::Missing,
            Class::Transient | Class::Throttled | Class::Critical if outcome.unknown => {
                Worth::Unknown
            }
            Class::Critical => Worth::Critical,
            Class::Transient | Class::Throttled if outcome.attempts == 0 => Worth::NotSent,
            Class::Transient | Class::Throttled => Worth::MayPass,
            Class::Success | Class::Permanent | Class::Business => Worth::Final,
        };
        if self.best.as_ref().is_none_or(|(best, ..)| worth >= *best) {
            self.best = Some((worth, Box::new(moved), outcome));
        }
    }

    /// Whether it would say more that a member was too busy, or held to be down.
    pub fn say_little(&self) -> bool {
        self.best.as_ref().is_none_or(|(worth, ..)| *worth < Worth::NotSent)
    }

    pub fn is_final(&self) -> bool {
        self.best.as_ref().is_some_and(|(worth, ..)| *worth == Worth::Final)
    }

    /// The call is counted at the member whose answer it gets. The others count only their attempts.
    pub fn into_outcome(mut self, proxy: &Proxy, call: &Call) -> Outcome {
        match self.best.take() {
            Some((_, moved, mut outcome)) => {
                relay::conclude(proxy, call, &moved, &mut outcome);
                self.sum_up(outcome)
            }
            None if call.history().is_unknown() => Outcome::unsafe_to_send(),
            None => report::refused(call, Code::BadRequest.because(NO_MEMBER)),
        }
    }

    pub fn sum_up(self, last: Outcome) -> Outcome {
        let has_failed_elsewhere = self.failed_attempts.len() > last.failed_attempts.len();
        let rescued_by = last.rescued_by.or(has_failed_elsewhere.then_some(Rescue::Failover));
        Outcome {
            attempts: self.attempts,
            failed_attempts: self.failed_attempts,
            rescued_by,
            ..last
        }
    }
}
