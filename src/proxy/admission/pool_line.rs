//! The line in which a pool's calls wait while its members have no room.
//!
//! Only the few at its front stand in the members' own lines. Were all to, each member would take
//! the whole backlog for its own, and turn away calls that the pool has time for.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Candidate, Denied, Gate, MAX_WAITING, traits};
use crate::{
    guard::{Bulkhead, Cost, Traits},
    proxy::Call,
    util::Digest,
};

/// More than one, so that a call which some member will not have does not leave that member idle.
const FRONT_PER_MEMBER: usize = 4;

/// A place at the front, until it is dropped.
pub struct PoolLine(Arc<Gate<Bulkhead>>);

impl PoolLine {
    pub fn traits(call: &Call) -> Traits {
        traits::of_head(call, &call.view())
    }

    /// Calls that members may limit apart have lines apart. `None` while a member is overloaded:
    /// its own line must then see every call, to pick those that can still be answered in time.
    pub async fn reach_front(call: &Call, members: usize) -> Result<Option<Self>, Denied> {
        let (route, now, cost) = (&call.route, Instant::now(), Cost::of_call(0));
        let size = (FRONT_PER_MEMBER * members) as u32;
        let kind = traits::account_scope(call).mix(call.view().digest(&route.policy.throttle.per));
        let scope = kind.mix(Digest(size.into()));
        let gate = route.state.bulkheads.get_or_make(scope, now, || Gate::new(Bulkhead::new(size)));
        if gate.try_pass(now, cost).is_none() {
            if route.members.has_overloaded(now) {
                return Ok(None);
            }
            let deadline = call.wait_until().min(now + route.policy.throttle.max_wait);
            let candidate =
                Candidate { priority: call.priority, began: call.began, cost, deadline };
            let turn = call.wait_for(Box::pin(gate.wait(candidate, MAX_WAITING))).await;
            turn.ok_or(Denied::Abandoned)?.map_err(Denied::by_limit)?;
        }
        Ok(Some(Self(gate)))
    }
}

impl Drop for PoolLine {
    fn drop(&mut self) {
        self.0.update(Bulkhead::release);
    }
}
