//! Pauses that a rule narrows to the calls that share some fields, such as one sender's.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Gate;
use crate::{
    classify::RequestView,
    guard::PauseMeter,
    policy::{self, Rule},
    proxy::Call,
    util::{Digest, Scopes},
};

#[derive(Default)]
pub struct NarrowPauses {
    scopes: Scopes<Gate<PauseMeter>>,
    /// While this is false, no call needs its fields read.
    any: AtomicBool,
    all_rest_at: Mutex<Option<Instant>>,
}

impl NarrowPauses {
    pub fn scope(call: &Call, view: &RequestView, rule: &Rule) -> Option<Digest> {
        let policy::Pause::By(fields) = &rule.pause else { return None };
        let whose = view.credential().and(call.host_name().as_bytes()).and(rule.name.as_bytes());
        Some(whose.mix(view.digest(fields)))
    }

    pub fn pause(&self, scope: Digest, now: Instant, until: Instant) {
        let gate = self.scopes.get_or_make(scope, now, || Gate::new(PauseMeter::new(now)));
        gate.update(|pause| pause.extend(until));
        gate.turn_away_hopeless(now);
        let mut all_rest_at = self.all_rest_at.lock();
        *all_rest_at = (*all_rest_at).max(Some(PauseMeter::rests_at(until)));
        self.any.store(true, Relaxed);
    }

    pub fn holding(&self, call: &Call, now: Instant) -> Vec<Arc<Gate<PauseMeter>>> {
        if !self.any.load(Relaxed) {
            return Vec::new();
        }
        let all_rest_at = self.all_rest_at.lock();
        self.any.store(Some(now) < *all_rest_at, Relaxed);
        drop(all_rest_at);

        let view = call.view();
        let rules = &call.route.policy.dialect.rules;
        // A route's rule takes its calls out of the pause of the upstream's rule of that name.
        let is_first = |&(place, rule): &(usize, &Arc<Rule>)| {
            rules[..place].iter().all(|it| it.name != rule.name)
        };
        let pausing =
            rules.iter().enumerate().filter(|(_, rule)| matches!(rule.pause, policy::Pause::By(_)));
        pausing
            .filter(is_first)
            .filter_map(|(_, rule)| self.scopes.get(Self::scope(call, &view, rule)?))
            .collect()
    }

    /// When each pause that is in force ends.
    pub fn ends(&self, now: Instant) -> impl Iterator<Item = Instant> {
        self.scopes.iter().filter_map(move |gate| gate.read(|pause| pause.paused_until(now)))
    }
}
