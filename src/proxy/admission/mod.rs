//! What every attempt, retries included, must pass before it is sent:
//! the breaker, the configured limits, the pauses and learned limits, and a slot.

mod breaker;
mod gate;
mod narrow;
mod route_gates;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use breaker::{BreakerPermit, ScopedBreaker, Switch, SwitchCell};
use gate::{Candidate, TurnedAway};
pub use gate::{Gate, Priority};
pub use narrow::NarrowPauses;
pub use route_gates::RouteGates;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Call, Code, LiveRoute, ProxyError, SharedLimit, attempt::Attempt};
use crate::{
    classify::{self},
    guard::{Allowance, Bulkhead, Cost, Limiter, Meter, Pacer, Sent, ThrottleReport},
    policy::{Class, Pause},
    util::Digest,
};

/// In one line for a pause or a limit.
const MAX_WAITING: usize = 100_000;
/// A pause that grows by less is not worth telling the other replicas.
const MIN_SHARED_EXTENSION: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub enum Denied {
    Switch,
    Breaker { in_doubt: bool, until: Instant },
    Rate { until: Instant },
    Slots,
    Abandoned,
}

/// One call's gates, looked up once for all its attempts.
pub struct Admission {
    pub breaker: BreakerPermit,
    limits: SmallVec<[LimitGates; 2]>,
    pacer: Option<Arc<Gate<Pacer>>>,
    pacer_scope: Digest,
    cost: Cost,
}

/// A configured limit, as two buckets alike. Calls wait at the first, where they hold no slot.
/// The second keeps those that a pause or the slots held up since from leaving in a bunch.
struct LimitGates {
    entry: EntryGate,
    exit: Arc<Gate<Limiter>>,
}

enum EntryGate {
    Replica(Arc<Gate<Limiter>>),
    Fleet(Arc<Gate<dyn SharedLimit>>),
}

/// An admitted attempt's place among the calls in flight.
pub struct Permit {
    route: Arc<LiveRoute>,
    paced: Option<(Arc<Gate<Pacer>>, Sent)>,
    has_slot: bool,
}

impl Admission {
    pub fn new(call: &Call) -> Self {
        let LiveRoute { policy, state, gates, .. } = &*call.route;
        let (view, now) = (call.view(), call.began);
        let limits = gates.limits.iter().map(|(limit, salt)| {
            let make = || Gate::new(Limiter::new(limit, now));
            let bucket = |scope| state.limiters.get_or_make(scope, now, make);
            let scope = salt.mix(view.digest(&limit.per));
            let entry = match state.peers.as_ref().filter(|_| limit.fleet_wide) {
                Some(peers) => EntryGate::Fleet(peers.limit(scope, limit, now)),
                None => EntryGate::Replica(bucket(scope)),
            };
            LimitGates { entry, exit: bucket(scope.and(b"exit")) }
        });
        let mut pacer_scope = gates.pacer_salt;
        let pacer = policy.throttle.shared.then(|| {
            pacer_scope = pacer_scope.mix(view.digest(&policy.throttle.per));
            state.pacers.get_or_make(pacer_scope, now, || Gate::new(Pacer::default()))
        });
        let breaker_salt = match &call.host {
            Some(host) if *host != policy.target.authority => {
                gates.breaker_salt.and(host.as_str().as_bytes())
            }
            _ => gates.breaker_salt,
        };
        Self {
            breaker: BreakerPermit::new(call, &view, breaker_salt),
            limits: limits.collect(),
            pacer,
            pacer_scope,
            cost: Cost::of_call(if gates.counts_tokens { view.estimated_tokens() } else { 0 }),
        }
    }

    pub async fn admit(&mut self, call: &Call) -> Result<Permit, Denied> {
        if call.is_abandoned() {
            return Err(Denied::Abandoned);
        }
        let now = Instant::now();
        self.breaker.admit(now)?;
        let patience = now + call.route.policy.throttle.max_wait;
        let mut passage = Passage { call, cost: self.cost, patience, now, waited: false };
        let mut not_entered = &self.limits[..];
        loop {
            let permit = self.pass_gates(&mut passage, std::mem::take(&mut not_entered)).await?;
            // The world may change during any wait.
            if passage.waited && self.is_paused(call, passage.now) {
                continue;
            }
            for limit in &self.limits {
                passage.pass(&limit.exit).await?;
            }
            if passage.waited {
                self.breaker.confirm(passage.now)?;
                if self.is_paused(call, passage.now) {
                    continue;
                }
            }
            return Ok(permit);
        }
    }

    async fn pass_gates(
        &self,
        passage: &mut Passage<'_>,
        limits: &[LimitGates],
    ) -> Result<Permit, Denied> {
        let route = &passage.call.route;
        for pause in route.state.narrow_pauses.holding(passage.call, passage.now) {
            passage.pass(&pause).await?;
        }
        for limit in limits {
            // A call that its pause will turn away takes nothing from a limit that others share.
            if let Some(until) =
                self.paused_until(passage.now).filter(|&at| at > passage.deadline())
            {
                return Err(Denied::Rate { until });
            }
            match &limit.entry {
                EntryGate::Replica(gate) => passage.pass(gate).await?,
                EntryGate::Fleet(gate) => passage.pass_shared(gate).await?,
            }
        }
        let mut permit = Permit { route: Arc::clone(route), paced: None, has_slot: false };
        if let Some(pacer) = &self.pacer {
            permit.paced = Some((Arc::clone(pacer), passage.pass(pacer).await?));
        }
        passage.take_slot().await?;
        permit.has_slot = true;
        route.state.in_flight.raise();
        Ok(permit)
    }

    /// Lets an attempt's answer pause its scope, or teach it the provider's limits.
    pub fn learn(&self, call: &Call, permit: &Permit, attempt: &Attempt, now: Instant) {
        let (Some((pacer, sent)), policy) = (&permit.paced, &call.route.policy) else { return };
        let throttled = attempt.verdict.class == Class::Throttled;
        let mut allowances = match &attempt.result {
            Ok(answer) if policy.throttle.learn && !attempt.injected => {
                classify::allowances(policy, answer.headers(), SystemTime::now)
            }
            Err(_) if !throttled => return,
            _ => SmallVec::new(),
        };
        let state = &call.route.state;
        if let Some(peers) = &state.peers {
            peers.share_out(self.pacer_scope, &mut allowances, now);
        }
        let rule = attempt.verdict.rule.as_deref();
        if throttled && rule.is_none_or(|rule| rule.pause == Pause::Scope) {
            // A mere reset is among the allowances, where the pacer weighs it for itself.
            let is_left_to_pacer = attempt.verdict.wait_is_refill && !allowances.is_empty();
            let asked = attempt.wait().filter(|_| !is_left_to_pacer);
            let known = self.paused_until(now).map_or(now, |until| until + MIN_SHARED_EXTENSION);
            pacer.update(|pacer| pacer.throttled(now, *sent, asked, &allowances, &policy.throttle));
            pacer.turn_away_hopeless(now);
            if let Some(peers) = &state.peers
                && let Some(until) = self.paused_until(now).filter(|&until| until > known)
            {
                let report = || self.throttle_report(&allowances, asked.is_none());
                let report = policy.throttle.learn.then(report);
                peers.paused(&state.name, self.pacer_scope, until - now, report);
            }
            return;
        }
        pacer.update(|pacer| pacer.answered(now, *sent, &allowances));
        let narrow =
            rule.filter(|_| throttled).and_then(|r| NarrowPauses::scope(call, &call.view(), r));
        if let Some(scope) = narrow {
            let wait =
                attempt.wait().unwrap_or(policy.retry.base_delay).min(policy.throttle.max_wait);
            state.narrow_pauses.pause(scope, now, now + wait);
            state.peers.iter().for_each(|peers| peers.paused_narrowly(&state.name, scope, wait));
        }
    }

    pub fn is_paused(&self, call: &Call, now: Instant) -> bool {
        let narrow = call.route.state.narrow_pauses.holding(call, now);
        self.paused_until(now).is_some()
            || narrow.iter().any(|gate| gate.read(|pause| pause.holds(now)))
    }

    pub fn is_paused_until(&self, at: Instant) -> bool {
        self.paused_until(Instant::now()).is_some_and(|until| until >= at)
    }

    pub fn into_breaker(self) -> BreakerPermit {
        self.breaker
    }

    fn throttle_report(&self, allowances: &[Allowance], is_guess: bool) -> ThrottleReport {
        let tokens = self.cost.tokens.try_into().unwrap_or(u32::MAX);
        ThrottleReport { tokens, allowances: allowances.to_vec(), is_guess }
    }

    fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.pacer.as_ref()?.read(|pacer| pacer.paused_until(now))
    }
}

/// One attempt's way through the gates.
struct Passage<'c> {
    call: &'c Call,
    cost: Cost,
    /// The end of `throttle.max_wait`.
    patience: Instant,
    now: Instant,
    waited: bool,
}

impl Passage<'_> {
    fn deadline(&self) -> Instant {
        self.patience.min(self.call.wait_until())
    }

    async fn pass<M: Meter>(&mut self, gate: &Gate<M>) -> Result<M::Receipt, Denied> {
        if let Some(receipt) = gate.try_pass(self.now, self.cost) {
            return Ok(receipt);
        }
        Box::pin(self.wait(gate, self.deadline(), MAX_WAITING, Denied::by_limit)).await
    }

    async fn pass_shared(&mut self, gate: &Gate<dyn SharedLimit>) -> Result<(), Denied> {
        if gate.try_pass(self.now, self.cost).is_some() {
            return Ok(());
        }
        let latest = self.call.wait_until();
        let deadline = gate.update(|limit| limit.plan_wait(self.now, self.patience, latest));
        Box::pin(self.wait(gate, deadline, MAX_WAITING, Denied::by_limit)).await
    }

    async fn take_slot(&mut self) -> Result<(), Denied> {
        let route = &self.call.route;
        let (Some(gate), Some(slots)) = (&route.gates.bulkhead, &route.policy.concurrency) else {
            return Ok(());
        };
        if gate.try_pass(self.now, self.cost).is_some() {
            return Ok(());
        }
        let (deadline, most) = (self.call.wait_until(), slots.block.max_waiting as usize);
        Box::pin(self.wait(gate, deadline, most, |_| Denied::Slots)).await
    }

    async fn wait<M: Meter + ?Sized>(
        &mut self,
        gate: &Gate<M>,
        deadline: Instant,
        max_waiting: usize,
        turned_away: fn(TurnedAway) -> Denied,
    ) -> Result<M::Receipt, Denied> {
        let Call { priority, began, .. } = self.call;
        let candidate = Candidate { priority: *priority, began: *began, cost: self.cost, deadline };
        let result = self.call.wait_for(gate.wait(candidate, max_waiting)).await;
        (self.now, self.waited) = (Instant::now(), true);
        result.ok_or(Denied::Abandoned)?.map_err(turned_away)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some((pacer, _)) = &self.paced {
            pacer.update(Pacer::finished);
        }
        if self.has_slot {
            self.route.state.in_flight.lower();
            if let Some(bulkhead) = &self.route.gates.bulkhead {
                bulkhead.update(Bulkhead::release);
            }
        }
    }
}

impl Denied {
    fn by_limit(why: TurnedAway) -> Self {
        match why {
            TurnedAway::TooLate(until) => Self::Rate { until },
            TurnedAway::LineFull => Self::Slots,
        }
    }

    pub fn refusal(self) -> ProxyError {
        let now = Instant::now();
        match self {
            Self::Switch => Code::CircuitOpen
                .because("An operator has switched this provider off. The call was not sent."),
            Self::Breaker { until, .. } => Code::CircuitOpen
                .because("The provider is failing, so the call was not sent. Try again shortly.")
                .retry_after(until - now),
            Self::Rate { until } => Code::RateLimited
                .because("The rate limit leaves no room for this call in time, so it was not sent. Try again after Retry-After.")
                .retry_after(until - now),
            Self::Abandoned => Code::Overloaded.because("The call was given up before it was sent."),
            Self::Slots => Code::Overloaded
                .because("Too many calls are waiting on this provider, so this one was not sent. Try again later."),
        }
    }
}
