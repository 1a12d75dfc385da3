//! Shares a pool's calls among its members. `docs/pools.md` explains it.
//!
//! A call that any member could serve is [dispatched](dispatch) attempt by attempt. One that names
//! something which a member holds goes to the members in turn, as a failover goes to spares.

mod dispatch;
mod members;
mod results;

use dispatch::Dispatch;
pub(super) use members::PoolState;
pub(super) use results::NO_MEMBER;
use results::Results;
use tokio::time::Instant;

use super::{
    Body, Call, Outcome, Proxy,
    attempt::Attempts,
    relay::{self, Holder, Names},
};
use crate::policy::{Class, Member, PoolPolicy};

pub async fn deliver(proxy: &Proxy, call: &Call, pool: &PoolPolicy) -> Outcome {
    // The pool's own limits and kill switch count a call once, however many members it tries.
    let mut own = Attempts::new(call);
    let permit = match own.admitted(call).await {
        Ok(permit) => permit,
        Err(stop) => return own.into_outcome(call, Err(stop)),
    };
    own.charge_pool(call);
    let names = Names::of(call);
    let mut outcome = match names.are_binding() {
        true => at_holder(proxy, call, pool, names).await,
        false => Dispatch::new(proxy, call, pool).until_settled().await,
    };
    if let Ok(Body::Streaming(flow)) = outcome.result.as_mut().map(|answer| answer.body_mut()) {
        flow.keep(permit);
    }
    outcome
}

/// The call as each member would get it, those that it prefers first.
pub fn at_members(proxy: &Proxy, call: &Call) -> impl Iterator<Item = Call> {
    let numbers = members::in_order_for(call).into_iter();
    numbers.filter_map(move |number| relay::at_member(proxy, call, number))
}

/// The call at one member, chosen with no regard to load or health.
pub fn at_first_member(proxy: &Proxy, call: &Call, pool: &PoolPolicy) -> Option<Call> {
    let members = holder_first(pool, proxy.holders.find(call, Names::of(call)).as_ref());
    members.into_iter().find_map(|(number, _)| relay::at_member(proxy, call, number))
}

/// Each member's number, and whether it is the holder.
fn holder_first(pool: &PoolPolicy, holder: Option<&Holder>) -> Vec<(usize, bool)> {
    let holds = |member: &Member| holder.is_some_and(|it| it.upstream == member.relay.upstream);
    let mut members = Vec::from_iter(pool.members.iter().map(holds).enumerate());
    members.sort_by_key(|(_, is_holder)| !is_holder);
    members
}

/// Whatever names nothing, and is yet bound, goes to the first member that can take it. So all files
/// and the like are made and listed in one place, and one call can name any two of them.
async fn at_holder(proxy: &Proxy, call: &Call, pool: &PoolPolicy, names: &Names) -> Outcome {
    let holder = proxy.holders.find(call, names);
    let mut results = Results::default();
    for (number, is_holder) in holder_first(pool, holder.as_ref()) {
        let Some(mut moved) = relay::at_member(proxy, call, number) else { continue };
        moved.share_trace(call);
        if results.attempts > 0 && Instant::now() > moved.last_start() {
            break;
        }
        let outcome = relay::deliver(proxy, call, &moved).await;
        let is_last = matches!(outcome.class, Class::Success | Class::Business)
            || names.is_empty()
            || is_holder && holder.as_ref().is_some_and(|it| it.is_maker)
            || call.payload.why_spent().is_some();
        let is_missing = names.are_missing_in(&outcome);
        results.add(moved, outcome, is_missing);
        if is_last {
            break;
        }
    }
    results.into_outcome(proxy, call)
}
