//! What a pool's route knows of its members, and which of them a call prefers.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::quality::FixedState;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    guard::{Lot, MemberRecord, preference},
    policy::{Class, PoolPolicy},
    proxy::{Call, LiveRoute},
};

/// Calls whose bodies begin with the same so many bytes prefer the same member. Providers cache no
/// shorter prompt.
const PREFIX: usize = 2 << 10;

#[derive(Default)]
pub struct PoolState {
    records: Box<[Mutex<MemberRecord>]>,
    /// Each route of a member that a call has needed, and the same with the pool's settings over it.
    routes: Mutex<Vec<[Arc<LiveRoute>; 2]>>,
}

/// One send to a member. If it is dropped with no result, the member was too slow for someone.
pub struct Trial<'p> {
    record: Option<&'p Mutex<MemberRecord>>,
    began: Instant,
}

impl PoolState {
    pub fn new(pool: &PoolPolicy) -> Self {
        Self { records: pool.members.iter().map(|_| Mutex::default()).collect(), ..Self::default() }
    }

    pub fn route_at(
        &self,
        own: Arc<LiveRoute>,
        make: impl FnOnce() -> Arc<LiveRoute>,
    ) -> Arc<LiveRoute> {
        let mut routes = self.routes.lock();
        if let Some([_, route]) = routes.iter().find(|[known, _]| Arc::ptr_eq(known, &own)) {
            return Arc::clone(route);
        }
        let route = make();
        routes.push([own, Arc::clone(&route)]);
        route
    }

    pub fn has_overloaded(&self, now: Instant) -> bool {
        self.routes.lock().iter().any(|[_, route]| route.overload_limit(now).is_some())
    }

    pub(super) fn trial(&self, member: usize) -> Trial<'_> {
        Trial { record: self.records.get(member), began: Instant::now() }
    }
}

impl Trial<'_> {
    /// `None` if nothing was sent after all.
    pub fn end(mut self, class: Option<Class>) {
        let (Some(record), now) = (self.record.take(), Instant::now()) else { return };
        match class {
            Some(Class::Success) => record.lock().succeeded(now, now - self.began),
            Some(class) if class.is_failure() => record.lock().failed(now),
            _ => {}
        }
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let now = Instant::now();
        self.record.inspect(|record| record.lock().given_up(now, now - self.began));
    }
}

/// The numbers of the members, the preferred first. Every replica hashes alike.
pub fn in_order_for(call: &Call) -> Vec<usize> {
    let Some(pool) = &call.route.policy.pool else { return Vec::new() };
    let hasher = FixedState::with_seed(0);
    let prefix = call.payload.bytes().and_then(|body| body.get(..PREFIX));
    let draw = prefix.map_or_else(|| fastrand::u64(..), |prefix| hasher.hash_one(prefix));
    let lots = pool.members.iter().zip(&call.route.members.records).map(|(member, record)| Lot {
        weight: member.weight,
        record: *record.lock(),
        hash: hasher.hash_one((draw, &member.relay.upstream)),
    });
    preference(Instant::now(), &Vec::from_iter(lots))
}
