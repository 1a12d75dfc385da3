//! The path of a call:
//!
//! ```text
//! remembered refusal → [ breaker → pause and rate → slot → send → classify → decide ]* → fallback
//! ```
//!
//! A call that involves the store passes through `keyed`, which wraps all this in its claim.
//! Nothing here needs the caller's connection. Dropping the future cancels the call.

use std::sync::Arc;

use super::{Call, Code, Outcome, Proxy, attempt, fallback, remembered, report};

pub async fn run(proxy: &Arc<Proxy>, call: &Call) -> Outcome {
    let outcome = deliver(proxy, call).await;
    if call.route.policy.fallbacks.is_empty() {
        return outcome;
    }
    Box::pin(fallback::apply(proxy, call, outcome)).await
}

/// The call's own upstream's answer, with no fallback.
pub async fn deliver(proxy: &Proxy, call: &Call) -> Outcome {
    if !call.fits_base_path() {
        let message = "With the upstream's base path, the path and query are over 64 KiB.";
        return report::refused(call, Code::HeadTooLarge.because(message));
    }
    if !call.is_replay
        && let Some(refusal) = remembered::recall(proxy, call)
    {
        return refusal;
    }
    let outcome = attempt::until_settled(call).await;
    remembered::learn(proxy, call, &outcome);
    outcome
}
