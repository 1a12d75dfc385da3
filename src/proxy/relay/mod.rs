//! Has another upstream make a call: a spare, or a member of a pool.
//!
//! The call is [translated](translate) into a call of that upstream's own, which passes its guards
//! like any other. The two share one history, so what `resend` forbids holds across upstreams.

mod affinity;
mod translate;

pub(super) use affinity::{Holder, Holders, Names};
use http::header::LOCATION;
pub(super) use translate::translate;

use super::{Call, Outcome, Proxy, Source, address, headers, pipeline, report};
use crate::policy::Fallback;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Spare,
    /// The first member of a pool stands where the provider would with no pool.
    FirstMember,
    Member,
}

/// The call as each of its spares would get it.
pub fn at_spares(proxy: &Proxy, call: &Call) -> impl Iterator<Item = Call> {
    let spares = call.route.policy.fallbacks.iter().filter_map(Fallback::spare);
    spares.filter_map(move |spare| translate(proxy, call, spare, Role::Spare))
}

/// The call as the pool's member of this number would get it.
pub fn at_member(proxy: &Proxy, call: &Call, number: usize) -> Option<Call> {
    let member = call.route.policy.pool.as_ref()?.members.get(number)?;
    translate(
        proxy,
        call,
        &member.relay,
        if number == 0 { Role::FirstMember } else { Role::Member },
    )
}

/// Makes `moved`, a translation of `call`, with all its attempts.
pub async fn deliver(proxy: &Proxy, call: &Call, moved: &Call) -> Outcome {
    let outcome = Box::pin(pipeline::deliver(proxy, moved)).await;
    call.set_history(moved.history());
    outcome
}

/// Readies the outcome of `moved` for the caller of `call`, who asked another upstream.
pub fn adopt(proxy: &Proxy, call: &Call, moved: &Call, outcome: &mut Outcome) {
    proxy.holders.learn(call, outcome, &moved.route.upstream.name);
    mark(moved, outcome);
}

/// Says in an outcome of `moved` where it came from.
pub fn mark(moved: &Call, outcome: &mut Outcome) {
    if !moved.is_of_pool() {
        outcome.source = Some(Source::Failover);
    }
    let Ok(answer) = &mut outcome.result else { return };
    if let Some(location) = answer.headers_mut().get_mut(LOCATION)
        && let Some(absolute) = address::away_from_seawall(location, moved)
    {
        *location = absolute;
    }
    if let Ok(name) = moved.route.upstream.name.parse() {
        answer.headers_mut().insert(&headers::UPSTREAM, name);
    }
}

/// As [`adopt`], and counts the call at the upstream that made it.
pub fn conclude(proxy: &Proxy, call: &Call, moved: &Call, outcome: &mut Outcome) {
    report::ended(moved, outcome);
    adopt(proxy, call, moved, outcome);
}
