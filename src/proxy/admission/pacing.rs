//! What an answer teaches the pacer and the narrow pauses.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::{Admission, NarrowPauses, Permit};
use crate::{
    classify,
    guard::Throttle,
    policy::{Class, Pause, Rule},
    proxy::{Call, attempt::Attempt},
};

/// A pause that grows by less is not worth telling the other replicas.
const MIN_SHARED_EXTENSION: Duration = Duration::from_millis(20);
/// Keeps one call from spending all its attempts as the probe at the head of the line.
const PROBE_SETBACK: Duration = Duration::from_secs(2);
/// Bounds the harm of a wrong hint.
const MAX_NARROW_PAUSE: Duration = Duration::from_hours(1);
/// A scope counts as throttled for this long after a throttle, though no pace came of it.
const STRAIN_LASTS: Duration = Duration::from_secs(1);

impl Admission {
    pub fn learn(&mut self, call: &Call, permit: &mut Permit, attempt: &Attempt, now: Instant) {
        permit.end_flight(call, attempt, now);
        let (class, policy) = (attempt.verdict.class, &call.route.policy);
        if matches!(class, Class::Transient | Class::Throttled) {
            self.breaker.read_body(call);
        }
        let Some(paced) = &permit.paced else { return };
        let allowances = || match &attempt.result {
            Ok(answer) if policy.throttle.learn && !attempt.injected => {
                classify::allowances(policy, answer.headers(), SystemTime::now)
            }
            _ => Default::default(),
        };
        if class != Class::Throttled {
            if paced.is_held {
                let allowances = allowances();
                paced.gate.update(|pacer| pacer.accepted(paced.sent, &allowances));
            }
            return;
        }
        if let Some(rule) = attempt.verdict.rule.as_deref().filter(|it| it.pause != Pause::Scope) {
            return pause_narrowly(call, rule, attempt.wait(), now);
        }
        let known = self.paused_until(now).map_or(now, |until| until + MIN_SHARED_EXTENSION);
        let throttle = Throttle {
            sent: paced.sent,
            traits: self.breaker.traits(),
            asked: attempt.wait().filter(|_| !attempt.verdict.wait_is_refill),
            allowances: &allowances(),
        };
        paced.gate.update(|pacer| pacer.throttled(now, &throttle, policy.throttle.learn));
        paced.gate.turn_away_hopeless(now);
        let Some(until) = self.paused_until(now) else { return };
        self.setback += PROBE_SETBACK;
        if let Some(peers) = call.route.state.peers.as_ref().filter(|_| until > known) {
            let footprint = paced.gate.read(|pacer| pacer.footprint());
            peers.paused(&call.route.state.name, self.pacer_scope, until - now, footprint);
        }
    }

    /// Whether the provider wants fewer calls like this one, so that none should be sent for speed.
    pub fn is_strained(&self, call: &Call, now: Instant) -> bool {
        let throttled = self.pacer.as_ref().and_then(|gate| gate.read(|it| it.last_throttled()));
        throttled.is_some_and(|at| now < at + STRAIN_LASTS)
            || self.is_paced(now)
            || self.is_paused(call, now)
            || call.route.overload_limit(now).is_some()
    }

    pub fn is_paused(&self, call: &Call, now: Instant) -> bool {
        self.pauses_end(call, now).is_some()
    }

    /// When the last of the pauses that hold the call ends.
    pub fn pauses_end(&self, call: &Call, now: Instant) -> Option<Instant> {
        let narrow = call.route.state.narrow_pauses.holding(call, now);
        let ends = narrow.iter().filter_map(|gate| gate.read(|pause| pause.paused_until(now)));
        ends.max().max(self.paused_until(now))
    }

    pub fn is_paced(&self, now: Instant) -> bool {
        let traits = self.breaker.traits();
        self.pacer.as_ref().is_some_and(|gate| gate.read(|pacer| pacer.holds(now, &traits)))
    }

    pub(super) fn paused_until(&self, now: Instant) -> Option<Instant> {
        let traits = self.breaker.traits();
        self.pacer.as_ref()?.read(|it| it.paused_until(now).filter(|_| it.holds(now, &traits)))
    }
}

/// The rule says who must wait, so no more evidence is needed.
fn pause_narrowly(call: &Call, rule: &Rule, asked: Option<Duration>, now: Instant) {
    let Some(scope) = NarrowPauses::scope(call, &call.view(), rule) else { return };
    let state = &call.route.state;
    let wait = asked.unwrap_or(call.route.policy.retry.base_delay).min(MAX_NARROW_PAUSE);
    state.narrow_pauses.pause(scope, now, now + wait);
    state.peers.iter().for_each(|peers| peers.paused_narrowly(&state.name, scope, wait));
}
