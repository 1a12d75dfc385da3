//! Where a route's state is kept within its upstream's.
//!
//! A salt tells one block's scopes from another's, and stays the same for as long as the block
//! does: across reloads, on every replica, and in later releases.

use std::{cmp::Reverse, sync::Arc};

use tokio::time::Instant;

use super::{Gate, OverloadMeter};
use crate::{
    guard::{Bulkhead, PacerKey},
    policy::{Owned, RateLimit, Route, Unit},
    proxy::UpstreamState,
    util::Digest,
};

pub struct RouteGates {
    pub(super) breaker_salt: Digest,
    pacer_salt: Digest,
    /// The narrowest first, so that a call which its own limit refuses takes nothing from a shared one.
    pub(super) limits: Vec<(Arc<RateLimit>, Digest)>,
    pub(super) bulkhead: Option<Arc<Gate<Bulkhead>>>,
    pub(super) overload: Option<Arc<Gate<OverloadMeter>>>,
    pub(super) counts_tokens: bool,
}

impl RouteGates {
    pub fn new(route: &Route, state: &UpstreamState) -> Self {
        let (upstream, address) = (&*state.name, route.target.authority.as_str().as_bytes());
        let bulkhead = route.concurrency.as_ref().map(|slots| {
            let make = || Gate::new(Bulkhead::new(slots.block.max));
            let gate = state.bulkheads.get_or_make(salt(upstream, slots), Instant::now(), make);
            gate.update(|bulkhead| bulkhead.resize(slots.block.max));
            gate
        });
        // A pool is no service: each of its members learns its own.
        let learned =
            route.concurrency.as_ref().filter(|it| it.block.is_learned && route.pool.is_none());
        let overload = learned.map(|slots| {
            let (scope, now) = (salt(upstream, slots).and(address), Instant::now());
            state.overloads.get_or_make(scope, now, || Gate::new(OverloadMeter::new(now)))
        });
        let salted =
            |limit: &Owned<RateLimit>| (Arc::clone(&limit.block), limit_salt(upstream, limit));
        let mut limits = Vec::from_iter(route.rate_limits.iter().map(salted));
        limits.sort_by_key(|(limit, _)| Reverse(limit.per.len()));
        let configured = route.rate_limits.iter().map(|limit| limit.block.unit);
        let reported = route.throttle.limit_headers.iter().filter(|_| route.throttle.learn);
        let breaker_salt = route.breaker.as_ref().map(|it| salt(upstream, it).and(address));
        Self {
            breaker_salt: breaker_salt.unwrap_or_default(),
            pacer_salt: Digest::of([upstream.as_bytes(), address]),
            limits,
            bulkhead,
            overload,
            counts_tokens: configured.chain(reported.map(|h| h.counts)).any(|u| u == Unit::Tokens),
        }
    }

    pub(super) fn pacer_scope(&self, [scope, endpoint]: PacerKey) -> Digest {
        self.pacer_salt.mix(Digest(u128::from(scope) << 64 | u128::from(endpoint)))
    }
}

fn salt<T>(upstream: &str, block: &Owned<T>) -> Digest {
    Digest::of([upstream, block.route.as_deref().unwrap_or_default()].map(str::as_bytes))
}

fn limit_salt(upstream: &str, limit: &Owned<RateLimit>) -> Digest {
    let RateLimit { unit, count, period, burst, per, fleet_wide } = &*limit.block;
    let unit = if *unit == Unit::Requests { "requests" } else { "tokens" };
    let terms = format!("{count} {unit} {} {burst} {fleet_wide}", period.as_nanos());
    let with_terms = salt(upstream, limit).and(terms.as_bytes());
    per.iter().fold(with_terms, |salt, selector| salt.and(selector.to_string().as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::{num::NonZeroU32, time::Duration};

    use super::*;
    use crate::policy::Selector;

    /// If this changed, old and new replicas would each take the whole limit during a rollout.
    #[test]
    fn a_limits_salt_never_changes() {
        let block = Arc::new(RateLimit {
            unit: Unit::Requests,
            count: NonZeroU32::new(100).unwrap(),
            period: Duration::from_secs(1),
            burst: NonZeroU32::new(20).unwrap(),
            per: vec![Selector::Credential],
            fleet_wide: true,
        });
        let salt = limit_salt("api", &Owned { route: None, block });
        assert_eq!(salt, Digest(0x6eb5b014852fd0c96ca8c004ffc63785));
    }
}
