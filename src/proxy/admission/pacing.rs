//! What an answer teaches the pacer and the narrow pauses.

use std::{
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{Admission, Gate, NarrowPauses, PacedSend, Permit};
use crate::{
    classify,
    guard::{Pacer, Sent, Throttle},
    policy::{Class, Pause, Rule},
    proxy::{Call, attempt::Attempt},
    util::Digest,
};

/// A pause that grows by less is not worth telling the other replicas.
const MIN_SHARED_EXTENSION: Duration = Duration::from_millis(20);
/// Bounds the harm of a wrong hint.
const MAX_NARROW_PAUSE: Duration = Duration::from_hours(1);
/// A scope counts as throttled for this long after a throttle, though no pace came of it.
const STRAIN_LASTS: Duration = Duration::from_secs(1);

impl Admission {
    /// `None` if the call must wait at its pacer, or has none.
    pub(super) fn send_unless_held(&mut self, call: &Call, now: Instant) -> Option<PacedSend> {
        let gate = self.pacer.as_ref()?;
        if !call.route.state.pacers.is_throttled()
            && let Some(sent) = gate.update(|it| it.send_unless_throttled(now, self.cost))
        {
            return Some(PacedSend { gate: Arc::clone(gate), sent, is_held: false, number: None });
        }
        self.find_pacer(call, now);
        let (gate, traits) = (self.pacer.as_ref()?, self.breaker.traits());
        let sent = gate.update(|it| {
            (!it.holds(now, &traits, self.was_throttled)).then(|| it.send(now, self.cost))
        })?;
        Some(self.noted_send(call, gate, sent, false, now))
    }

    /// While there are throttles, each send is evidence of what they have in common.
    pub(super) fn noted_send(
        &self,
        call: &Call,
        gate: &Arc<Gate<Pacer>>,
        sent: Sent,
        is_held: bool,
        now: Instant,
    ) -> PacedSend {
        gate.update(|pacer| pacer.note_send(sent, self.breaker.traits()));
        let number = call.route.state.pacers.note_send(self.pacer_key, self.was_throttled, now);
        PacedSend { gate: Arc::clone(gate), sent, is_held, number }
    }

    /// Reads the body, which may show that the call belongs to another pacer. Gives their scope.
    pub(super) fn find_pacer(&mut self, call: &Call, now: Instant) -> Digest {
        self.breaker.read_body(call);
        let (traits, pacers) = (self.breaker.traits(), &call.route.state.pacers);
        let scope = call.route.gates.pacer_scope(pacers.widen(self.pacer_key, now));
        let is_owner = |gate: &Arc<Gate<Pacer>>| gate.read(|pacer| traits.fit(&pacer.pins(now)));
        self.pacer = pacers.chain(scope, now).find(is_owner);
        scope
    }

    pub fn learn(&mut self, call: &Call, permit: &mut Permit, attempt: &Attempt, now: Instant) {
        permit.end_flight(call, attempt, now);
        let (class, policy) = (attempt.verdict.class, &call.route.policy);
        if matches!(class, Class::Transient | Class::Throttled) {
            self.breaker.read_body(call);
        }
        let Some(paced) = &permit.paced else { return };
        let pacers = &call.route.state.pacers;
        let allowances = || match &attempt.result {
            Ok(answer) if policy.throttle.learn && !attempt.injected => {
                classify::allowances(policy, answer.headers(), SystemTime::now)
            }
            _ => Default::default(),
        };
        if class != Class::Throttled {
            if class == Class::Transient {
                paced.gate.update(|pacer| pacer.failed(paced.sent));
            } else if paced.is_held || paced.sent.is_sampled() {
                let allowances = allowances();
                let room =
                    paced.gate.update(|it| it.accepted(paced.sent, &allowances, paced.is_held));
                room.inspect(|&have_room| pacers.note_limits(have_room));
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
            is_repeat: mem::replace(&mut self.was_throttled, true),
            asked: attempt.wait().filter(|_| !attempt.verdict.wait_is_refill),
            allowances: &allowances(),
            is_plausible: !pacers.has_soft_limit(),
        };
        let report = |gate: &Gate<Pacer>, throttle: &Throttle| match gate
            .update(|pacer| pacer.throttled(now, throttle, policy.throttle.learn))
        {
            true => gate.recall_all(),
            false => gate.turn_away_hopeless(now),
        };
        report(&paced.gate, &throttle);
        if policy.throttle.learn {
            let is_at_limit = throttle.claims_limit() || paced.gate.read(Pacer::has_pace);
            pacers.note_throttle(paced.number, is_at_limit, now);
        }
        // A burst's throttles are news to the pacer that its retries will meet, too.
        let scope = self.find_pacer(call, now);
        let is_news = |gate: &&Arc<_>| {
            !Arc::ptr_eq(gate, &paced.gate)
                && !throttle.traits.fit(&paced.gate.read(|it| it.pins(now)))
        };
        if let Some(gate) = self.pacer.as_ref().filter(is_news) {
            let sent = gate.update(|pacer| pacer.send(now, self.cost));
            report(gate, &Throttle { sent, is_plausible: false, ..throttle });
            gate.update(Pacer::finished);
        }
        let Some(until) = self.paused_until(now) else { return };
        if let Some(peers) = call.route.state.peers.as_ref().filter(|_| until > known) {
            let footprint =
                self.pacer.as_ref().map(|it| it.read(Pacer::footprint)).unwrap_or_default();
            peers.paused(&call.route.state.name, scope, until - now, footprint);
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

    pub fn has_soft_limit(&self) -> bool {
        self.pacer.as_ref().is_some_and(|gate| gate.read(Pacer::has_soft_limit))
    }

    pub fn is_paced(&self, now: Instant) -> bool {
        let traits = self.breaker.traits();
        self.pacer
            .as_ref()
            .is_some_and(|gate| gate.read(|pacer| pacer.holds(now, &traits, self.was_throttled)))
    }

    pub(super) fn paused_until(&self, now: Instant) -> Option<Instant> {
        let traits = self.breaker.traits();
        self.pacer
            .as_ref()?
            .read(|it| it.paused_until(now).filter(|_| it.holds(now, &traits, self.was_throttled)))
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
