//! Runs the guards in shadow, to find what enforcing would have done to an observed call.
//!
//! A twin of the call asks guards of its own, and never waits for them. They learn only from the
//! calls that they would have let through. No retry is made, so they see none.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::KeyFinder;
use crate::{
    policy::Class,
    proxy::{
        Call, Outcome, Proxy,
        admission::{Admission, Charge, Denied, Permit},
        attempt::{Attempt, pending},
        findings, remembered, repeats,
    },
    resend::{self, CallClock, Obstacle},
    telemetry::Would,
};

pub struct Shadow {
    twin: Box<Call>,
    find_key: KeyFinder,
    /// The first thing that would have been done, so far.
    would: Option<Would>,
    admitted: Option<(Admission, Permit)>,
}

impl Shadow {
    /// `None` for a call that is not observed.
    pub fn ask(proxy: &Proxy, call: &Call, find_key: KeyFinder) -> Option<Self> {
        let twin = Box::new(call.copy_on(proxy, Arc::clone(call.route.shadow.as_ref()?)));
        twin.route.state.switch.set(call.route.state.switch.get());
        let mut shadow = Self { twin, find_key, would: None, admitted: None };
        match admit(proxy, &mut shadow.twin) {
            Ok(admitted) => shadow.admitted = Some(admitted),
            Err(would) => shadow.would = Some(would),
        }
        Some(shadow)
    }

    pub fn charge(&self) -> Option<Arc<Charge>> {
        self.admitted.as_ref()?.0.charge()
    }

    /// `attempt` is `None` if the caller left first. `waited` is the time to the head, or to that.
    pub fn sent(&mut self, call: &Call, attempt: Option<&Attempt>, waited: Duration) {
        let twin = &*self.twin;
        let (limit, key) = pending(twin, true).limit(&twin.route.policy);
        // The time of a body that streams through is mostly its caller's.
        let is_late = waited > limit && twin.payload.bytes().is_some();
        twin.set_unanswered(attempt.is_none_or(|it| it.result.is_err() && it.verdict.processed));
        if let Some((admission, permit)) = &mut self.admitted {
            match attempt {
                Some(attempt) => {
                    admission.learn(twin, permit, attempt, Instant::now());
                    let (class, rule) = (attempt.verdict.class, attempt.verdict.rule.as_deref());
                    admission.breaker.record(class, rule, false);
                }
                None if is_late => admission.breaker.mark_overdue(),
                None => {}
            }
        }
        if is_late && attempt.is_some_and(|it| it.verdict.class == Class::Success) {
            findings::time_success(&call.route, key, waited);
        }
        let after_send = || if is_late { Some(Would::TimeOut) } else { after(twin, attempt?) };
        self.would = self.would.or_else(after_send);
    }

    /// Also gives the shadow's slot, to be held while the body passes.
    pub fn conclude(
        self,
        proxy: &Proxy,
        call: &Call,
        outcome: Option<&Outcome>,
    ) -> (Would, Option<Permit>) {
        let Self { twin, find_key, would, admitted } = self;
        let would = would.unwrap_or(Would::Pass);
        let is_let_through = admitted.is_some() || would == Would::Wait;
        outcome.filter(|_| is_let_through).inspect(|it| remembered::learn(proxy, &twin, it));
        let has_happened = |it: &Outcome| it.class == Class::Success && !it.is_sent_elsewhere();
        let may_have_acted =
            is_let_through && outcome.is_none_or(|it| it.unknown || has_happened(it));
        // The store is asked before any guard is.
        let would =
            proxy.shadow.writes.record(call, find_key(call), may_have_acted).unwrap_or(would);
        (would, admitted.map(|(_, permit)| permit))
    }
}

fn admit(proxy: &Proxy, twin: &mut Call) -> Result<(Admission, Permit), Would> {
    if repeats::hold_or_watch(twin).is_some() {
        return Err(Would::StopDuplicate);
    }
    if remembered::recall(proxy, twin).is_some() {
        return Err(Would::AnswerFromMemory);
    }
    let mut admission = Admission::new(twin);
    let would = match admission.admit(twin).now_or_never() {
        Some(Ok(permit)) => return Ok((admission, permit)),
        None | Some(Err(Denied::Breaker { is_suspect: true, .. })) => Would::Wait,
        Some(Err(Denied::Breaker { .. } | Denied::Switch)) => Would::FailFast,
        Some(Err(_)) => Would::Refuse,
    };
    admission.refund();
    if would != Would::Wait {
        twin.watched = None;
    }
    Err(would)
}

/// What would have followed the first send.
fn after(twin: &Call, attempt: &Attempt) -> Option<Would> {
    let now = Instant::now();
    let clock = CallClock {
        sends: 1,
        age: now - twin.began,
        time_left: twin.wait_until() - now,
        is_paced: false,
        has_soft_limit: false,
    };
    let backoff = twin.route.policy.retry.base_delay;
    match resend::retry(&twin.history(), &twin.destination(), &attempt.verdict, backoff, clock) {
        Ok(_) if twin.payload.why_spent().is_none() => Some(Would::Retry),
        Err(Obstacle::Unsafe) => Some(Would::ReportUnknown),
        _ => None,
    }
}
