//! The path of a call:
//!
//! ```text
//! remembered refusal → [ breaker → pause and rate → slot → send → classify → decide ]*
//!     → settling → fallback
//! ```
//!
//! A call to a pool goes to `balancer`, where each attempt passes the guards of the member that gets it.
//! A call that involves the store passes through `durable`, which wraps all this in its claim.
//! Nothing here needs the caller's connection. Dropping the future cancels the call.

use std::{sync::Arc, time::Duration};

use super::{
    Call, Code, Inquiry, Outcome, Proxy, attempt, balancer, fallback, relay, remembered, report,
    settle,
};
use crate::{
    policy::Class,
    store::{LostSend, Time},
};

pub(super) const TOO_LONG: &str =
    "With the upstream's base path, the path and query are over 64 KiB.";

pub async fn run(proxy: &Arc<Proxy>, call: &Call) -> Outcome {
    match call.route.policy.fallbacks.is_empty() {
        true => deliver(proxy, call).await,
        false => Box::pin(fallback::deliver(proxy, call)).await,
    }
}

/// Whether the call's history lets it go to its own upstream or to any spare.
pub fn may_send(proxy: &Proxy, call: &Call, age: Duration) -> bool {
    may_deliver(proxy, call, age)
        || relay::at_spares(proxy, call).any(|moved| may_deliver(proxy, &moved, age))
}

/// As [`may_send`], with no spare.
pub(super) fn may_deliver(proxy: &Proxy, call: &Call, age: Duration) -> bool {
    let allows = |call: &Call| call.history().allows(&call.destination(), age);
    match call.route.policy.pool.is_some() && call.history().is_unknown() {
        true => balancer::at_members(proxy, call).any(|moved| allows(&moved)),
        false => allows(call),
    }
}

/// Goes on looking for a send of an earlier process, at the upstream that got it.
pub fn resume_inquiry(proxy: &Proxy, call: &Call, lost: &LostSend, now: Time) -> Option<Inquiry> {
    let route = &call.route;
    if route.policy.pool.is_none() && call.history().is_unknown_at(&call.destination()) {
        return call.resume_inquiry(lost, now);
    }
    let mut moved = balancer::at_members(proxy, call).chain(relay::at_spares(proxy, call));
    moved.find_map(|moved| resume_inquiry(proxy, &moved, lost, now))
}

/// The call's own upstream's answer, with no fallback.
pub(super) async fn deliver(proxy: &Proxy, call: &Call) -> Outcome {
    let is_unsafe = call.history().is_unknown() && !may_deliver(proxy, call, call.began.elapsed());
    let mut outcome = if is_unsafe {
        Outcome::unsafe_to_send()
    } else if let Some(pool) = &call.route.policy.pool {
        Box::pin(balancer::deliver(proxy, call, pool)).await
    } else if !call.fits_base_path() {
        report::refused(call, Code::HeadTooLarge.because(TOO_LONG))
    } else if let Some(remembered) = remembered::recall(proxy, call) {
        remembered
    } else {
        let outcome = attempt::until_settled(proxy, call).await;
        remembered::learn(proxy, call, &outcome);
        outcome
    };
    outcome.unknown = outcome.class != Class::Success && call.history().is_unknown();
    // For a round of the queue, its worker does the waiting.
    if outcome.unknown
        && outcome.attempts > 0
        && !call.is_round()
        && let Some(inquiry) = call.inquiry()
    {
        outcome = Box::pin(settle::for_caller(call, inquiry, outcome)).await;
    }
    outcome
}
