//! Makes a call at a spare: one that has failed, or that names something which a spare made.

use crate::{
    policy::{Class, Fallback, Relay},
    proxy::{
        Call, Outcome, Proxy, Source, Stop, pipeline,
        relay::{self, Names, Role},
        report,
    },
    telemetry::Rescue,
};

/// The answer of the call's own upstream, unless it is a spare that holds what the call names.
pub async fn at_holder(proxy: &Proxy, call: &Call, names: &Names) -> Outcome {
    let spares = || call.route.policy.fallbacks.iter().filter_map(Fallback::spare);
    let holder = proxy.holders.find(call, names);
    let spare = holder.as_ref().and_then(|it| spares().find(|spare| spare.upstream == it.upstream));
    if let Some(moved) =
        spare.filter(|it| !it.forward_credentials).and_then(|it| moved_to(proxy, call, it))
    {
        let mut outcome = relay::deliver(proxy, call, &moved).await;
        relay::conclude(proxy, call, &moved, &mut outcome);
        return outcome;
    }
    let mut outcome = pipeline::deliver(proxy, call).await;
    if call.route.policy.pool.is_none() && spares().next().is_some() {
        proxy.holders.learn(call, &outcome, &call.route.upstream.name);
    }
    for spare in spares() {
        if holder.as_ref().is_some_and(|it| it.is_maker) && spare_is_apart(spare, names)
            || !names.are_missing_in(&outcome)
        {
            break;
        }
        outcome = run(proxy, call, spare, outcome).await;
    }
    outcome
}

/// Whether the spare is taken to lack what the call names. Under the caller's own credentials it may
/// be the same account.
pub fn spare_is_apart(spare: &Relay, names: &Names) -> bool {
    !names.is_empty() && !spare.forward_credentials
}

/// The spare's outcome if it is any better, and otherwise the first failure with the spare's sends added.
pub async fn run(proxy: &Proxy, call: &Call, spare: &Relay, failure: Outcome) -> Outcome {
    let Some(moved) = moved_to(proxy, call, spare) else { return failure };
    let mut outcome = relay::deliver(proxy, call, &moved).await;
    report::ended(&moved, &mut outcome);
    let attempts = failure.attempts + outcome.attempts;
    if !matches!(outcome.class, Class::Success | Class::Business) {
        // An upstream that the call had to keep away from has no failure of its own to give.
        let was_passed_over = failure.attempts == 0 && failure.stop == Some(Stop::UnsafeToResend);
        let unknown = outcome.unknown;
        return Outcome { attempts, unknown, ..if was_passed_over { outcome } else { failure } };
    }
    relay::adopt(proxy, call, &moved, &mut outcome);
    call.route.state.metrics.count_fallback(Source::Failover.into());
    let (failed_attempts, rescued_by) = (failure.failed_attempts, Some(Rescue::Failover));
    Outcome { attempts, failed_attempts, rescued_by, ..outcome }
}

fn moved_to(proxy: &Proxy, call: &Call, spare: &Relay) -> Option<Call> {
    let mut moved = relay::translate(proxy, call, spare, Role::Spare)?;
    pipeline::may_deliver(proxy, &moved, call.began.elapsed()).then_some(())?;
    moved.begin_trace();
    Some(moved)
}
