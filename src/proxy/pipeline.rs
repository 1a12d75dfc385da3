//! The path of a call:
//!
//! ```text
//! remembered refusal → [ breaker → pause and rate → slot → send → classify → decide ]* → fallback
//! ```
//!
//! A call that involves the store passes through `durable`, which wraps all this in its claim.
//! Nothing here needs the caller's connection. Dropping the future cancels the call.

use std::{sync::Arc, time::Duration};

use super::{Call, Code, Outcome, Proxy, Stop, attempt, fallback, remembered, report};
use crate::policy::Class;

pub async fn run(proxy: &Arc<Proxy>, call: &Call) -> Outcome {
    let outcome = deliver(proxy, call).await;
    if call.route.policy.fallbacks.is_empty() {
        return outcome;
    }
    Box::pin(fallback::apply(proxy, call, outcome)).await
}

/// Whether the call's history lets it go to its own upstream or to any spare.
pub fn may_send(proxy: &Proxy, call: &Call, age: Duration) -> bool {
    let allows = |call: &Call| call.history().allows(&call.destination(), age);
    allows(call) || fallback::at_spares(proxy, call).any(|moved| allows(&moved))
}

/// The call's own upstream's answer, with no fallback.
pub(super) async fn deliver(proxy: &Proxy, call: &Call) -> Outcome {
    let is_unsafe = call.history().is_unknown()
        && !call.history().allows(&call.destination(), call.began.elapsed());
    let mut outcome = if is_unsafe {
        let message = "Another send of this call may have been carried out, so it was not sent.";
        Outcome { stop: Some(Stop::UnsafeToResend), ..Code::OutcomeUnknown.because(message).into() }
    } else if !call.fits_base_path() {
        let message = "With the upstream's base path, the path and query are over 64 KiB.";
        report::refused(call, Code::HeadTooLarge.because(message))
    } else if let Some(remembered) = remembered::recall(proxy, call) {
        remembered
    } else {
        let outcome = attempt::until_settled(proxy, call).await;
        remembered::learn(proxy, call, &outcome);
        outcome
    };
    outcome.unknown = outcome.class != Class::Success && call.history().is_unknown();
    outcome
}
