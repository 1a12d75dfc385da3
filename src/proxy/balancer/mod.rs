//! Shares a pool's calls among its members. `docs/pools.md` explains it.
//!
//! A call that any member could serve is [dispatched](dispatch) attempt by attempt. One that names
//! something which a member holds goes to the members in turn, as a failover goes to spares.

mod dispatch;
mod members;
mod results;

use dispatch::Dispatch;
pub(super) use members::PoolState;
use results::Results;
use tokio::time::Instant;

use super::{
    Body, Call, Outcome, Proxy,
    attempt::Attempts,
    relay::{self, Names},
};
use crate::policy::{Class, PoolPolicy};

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
        true => at_holder(proxy, call, pool, &names).await,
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

/// Whatever names nothing, and is yet bound, goes to the first member that can take it. So all files
/// and the like are made and listed in one place, and one call can name any two of them.
async fn at_holder(proxy: &Proxy, call: &Call, pool: &PoolPolicy, names: &Names) -> Outcome {
    let holder = proxy.holders.find(call, names);
    let is_holder = |number: &usize| {
        holder.as_ref().is_some_and(|it| it.upstream == pool.members[*number].relay.upstream)
    };
    let mut numbers = Vec::from_iter(0..pool.members.len());
    numbers.sort_by_key(|number| !is_holder(number));
    let mut results = Results::default();
    for number in numbers {
        let Some(mut moved) = relay::at_member(proxy, call, number) else { continue };
        moved.share_trace(call);
        if results.attempts > 0 && Instant::now() > moved.last_start() {
            break;
        }
        let outcome = relay::deliver(proxy, call, &moved).await;
        let is_last = matches!(outcome.class, Class::Success | Class::Business)
            || names.is_empty()
            || is_holder(&number) && holder.as_ref().is_some_and(|it| it.is_maker)
            || call.payload.why_spent().is_some();
        let is_missing = names.are_missing_in(&outcome);
        results.add(moved, outcome, is_missing);
        if is_last {
            break;
        }
    }
    results.into_outcome(proxy, call)
}
