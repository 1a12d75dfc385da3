//! What a caller gets in place of a failure, where the policy offers something.

mod failover;
mod last_good;

use std::sync::Arc;

use http::StatusCode;
pub use last_good::LastGood;

use super::{Call, Outcome, Proxy, Source, relay::Names};
use crate::policy::{Class, Effect, Fallback};

pub async fn deliver(proxy: &Arc<Proxy>, call: &Call) -> Outcome {
    let fallbacks = &call.route.policy.fallbacks;
    let has_spare = fallbacks.iter().any(|fallback| fallback.spare().is_some());
    let names = if has_spare { Names::of(call) } else { &Names::default() };
    let mut outcome = failover::at_holder(proxy, call, names).await;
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
            Fallback::Upstream(spare) if !failover::spare_is_apart(spare, names) => {
                outcome = failover::run(proxy, call, spare, outcome).await;
                None
            }
            _ => None,
        };
        if let Some((answer, source)) = stand_in {
            // The class stays the failure's: the provider is no better for the caller being served.
            call.route.state.metrics.count_fallback(source.into());
            return Outcome { result: Ok(answer.into()), source: Some(source), ..outcome };
        }
        if !deserves_fallback(&outcome) && outcome.source == Some(Source::Failover) {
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
