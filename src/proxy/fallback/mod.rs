//! What a caller gets in place of a failure, where the policy offers something.

mod failover;
mod last_good;

use std::sync::Arc;

pub(super) use failover::{at_spares, mark_as_spares};
use http::StatusCode;
pub use last_good::LastGood;

use super::{Call, Outcome, Proxy, Source};
use crate::policy::{Class, Effect, Fallback};

pub async fn apply(proxy: &Arc<Proxy>, call: &Call, mut outcome: Outcome) -> Outcome {
    let fallbacks = &call.route.policy.fallbacks;
    if fallbacks.iter().any(|fallback| matches!(fallback, Fallback::Stale(_))) {
        proxy.last_good.learn(call, &mut outcome);
    }
    if !deserves_fallback(&outcome) {
        return outcome;
    }
    for fallback in fallbacks.iter() {
        let stand_in = match fallback {
            Fallback::Stale(oldest) if outcome.class != Class::Critical => {
                proxy.last_good.recall(call, *oldest).map(|answer| (answer, Source::Stale))
            }
            Fallback::Respond { answer, for_writes }
                if *for_writes || call.effect() == Effect::None =>
            {
                Some((answer.clone(), Source::Default))
            }
            Fallback::Upstream(spare) => {
                outcome = failover::run(proxy, call, spare, outcome).await;
                None
            }
            _ => None,
        };
        if let Some((answer, source)) = stand_in {
            // The class stays the failure's: the provider is no better for the caller being served.
            outcome = Outcome { result: Ok(answer.into()), source: Some(source), ..outcome };
        }
        if let Some(source @ (Source::Stale | Source::Default | Source::Failover)) = outcome.source
        {
            call.route.state.metrics.count_fallback(source.into());
            break;
        }
    }
    outcome
}

/// A refusal of the request, or of who sent it, is the true answer.
fn deserves_fallback(outcome: &Outcome) -> bool {
    match outcome.class {
        Class::Transient | Class::Throttled => true,
        Class::Critical => {
            !matches!(outcome.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        }
        Class::Success | Class::Permanent | Class::Business => false,
    }
}
