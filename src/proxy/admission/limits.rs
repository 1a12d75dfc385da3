//! The buckets of the configured limits, and the correction of what a send was charged at them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::Instant;

use super::{Admission, Gate, LimitLedger};
use crate::{
    classify::{RequestView, Usage},
    guard::{Cost, Limiter},
    policy::{RateLimit, Unit},
    proxy::{LiveRoute, SharedLimit, UpstreamState},
    util::Digest,
};

/// A configured limit, as two buckets alike. Calls wait at the first, where they hold no slot.
/// The second keeps those that a pause or the slots held up since from leaving in a bunch.
#[derive(Clone)]
pub(super) struct LimitGates {
    pub entry: EntryGate,
    pub exit: Arc<Gate<Limiter>>,
    unit: Unit,
    /// Where the bucket is noted, and under which scope, if it outlasts the process.
    ledger: Option<(Arc<LimitLedger>, Digest)>,
}

#[derive(Clone)]
pub(super) enum EntryGate {
    Replica(Arc<Gate<Limiter>>),
    Fleet(Arc<Gate<dyn SharedLimit>>),
}

/// What a call was charged at its limits on tokens.
pub struct Charge {
    limits: Vec<LimitGates>,
    estimate: Cost,
    /// A pool charges once for all the sends of a call, so only the first replaces the estimate.
    is_corrected: AtomicBool,
}

/// What a call is charged before it is sent.
pub(super) fn estimate(route: &LiveRoute, view: &RequestView) -> Cost {
    // A call whose body says nothing of its cost must still wait out a limit that is overdrawn.
    let least = u32::from(route.policy.spends_tokens().is_some());
    Cost::of_call(if route.gates.counts_tokens { view.estimated_tokens().max(least) } else { 0 })
}

impl LimitGates {
    pub fn new(limit: &RateLimit, scope: Digest, state: &UpstreamState, now: Instant) -> Self {
        let is_noted = limit.is_lasting() && state.peers.is_none();
        let ledger = is_noted.then(|| (Arc::clone(&state.ledger), scope));
        let make = || {
            let full_at = ledger.as_ref().and_then(|(ledger, _)| ledger.full_at(scope));
            Gate::new(Limiter::new(limit, now).full_by(full_at.unwrap_or(now)))
        };
        let bucket = |scope| state.limiters.get_or_make(scope, now, make);
        let entry = match state.peers.as_ref().filter(|_| limit.fleet_wide) {
            Some(peers) => EntryGate::Fleet(peers.limit(scope, limit, now)),
            None => EntryGate::Replica(bucket(scope)),
        };
        Self { entry, exit: bucket(scope.and(b"exit")), unit: limit.unit, ledger }
    }

    fn note(&self) {
        if let (Some((ledger, scope)), EntryGate::Replica(gate)) = (&self.ledger, &self.entry) {
            // Under the gate's lock, so that an older level never replaces a newer one.
            gate.read(|limiter| ledger.note(*scope, limiter.full_at()));
        }
    }
}

impl Admission {
    /// For an admitted call that is about to be sent. `None` if no limit counts its tokens.
    pub fn charge(&self) -> Option<Arc<Charge>> {
        self.limits.iter().for_each(LimitGates::note);
        let limits = self.limits.iter().filter(|limit| limit.unit == Unit::Tokens);
        let limits = Vec::from_iter(limits.cloned());
        let charge = Charge { limits, estimate: self.cost, is_corrected: false.into() };
        (!charge.limits.is_empty()).then(|| charge.into())
    }
}

impl Charge {
    /// An estimate of usage may miss tokens that were not shown, so it only ever adds to a charge.
    pub fn correct(&self, usage: &Usage) {
        let is_first = !self.is_corrected.swap(true, Relaxed);
        let (charged, now) =
            (if is_first { self.estimate } else { Cost::default() }, Instant::now());
        let used = usage.total();
        if !usage.is_exact && used <= charged.tokens {
            return;
        }
        for limit in &self.limits {
            let correct = |gate: &Gate<Limiter>| gate.update(|it| it.correct(now, charged, used));
            match &limit.entry {
                EntryGate::Replica(gate) => correct(gate),
                EntryGate::Fleet(gate) => gate.update(|it| it.correct(charged, used)),
            }
            correct(&limit.exit);
            limit.note();
        }
    }
}
