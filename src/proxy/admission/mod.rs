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

use super::{
    Call, Code, LiveRoute, ProxyError,
    attempt::Attempt,
    peers::{Event, Leased},
};
use crate::{
    classify::{self},
    guard::{Allowance, Bulkhead, Cost, LimitTerms, Limiter, Meter, Pacer, Sent, ThrottleReport},
    policy::{Class, Pause},
    util::Digest,
};

/// In one line for a pause or a limit.
const MAX_WAITING: usize = 100_000;
/// However short `throttle.max_wait` is, a call may wait out [`crate::guard::Lease::ANSWER_WITHIN`].
const LEASE_PATIENCE: Duration = Duration::from_millis(150);
/// A pause that grows by less is no news to the other replicas.
const NEWSWORTHY: Duration = Duration::from_millis(20);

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
    pub standing: BreakerPermit,
    limits: SmallVec<[Limit; 2]>,
    pacer: Option<Arc<Gate<Pacer>>>,
    pacer_scope: Digest,
    cost: Cost,
}

/// A configured limit, as two buckets alike. Calls wait at the first, where they hold no slot.
/// The second keeps those that a pause or the slots held up since from leaving in a bunch.
struct Limit {
    entry: Entry,
    exit: Arc<Gate<Limiter>>,
}

enum Entry {
    Replica(Arc<Gate<Limiter>>),
    Fleet(Arc<Gate<Leased>>),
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
                Some(peers) => Entry::Fleet(peers.lease(scope, LimitTerms::of(limit), now)),
                None => Entry::Replica(bucket(scope)),
            };
            Limit { entry, exit: bucket(scope.and(b"exit")) }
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
            standing: BreakerPermit::new(call, &view, breaker_salt),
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
        self.standing.admit(now)?;
        let patience = now + call.route.policy.throttle.max_wait;
        let mut line = Line { call, cost: self.cost, patience, now, waited: false };
        let mut not_entered = &self.limits[..];
        loop {
            let lease = self.pass_gates(&mut line, std::mem::take(&mut not_entered)).await?;
            if let Some(clearance) = &call.clearance {
                Box::pin(call.wait_for(clearance.obtain())).await.ok_or(Denied::Abandoned)?;
                (line.now, line.waited) = (Instant::now(), true);
            }
            // The world may change during any wait.
            if line.waited && self.is_paused(call, line.now) {
                continue;
            }
            for limit in &self.limits {
                line.pass(&limit.exit).await?;
            }
            if line.waited {
                self.standing.confirm(line.now)?;
                if self.is_paused(call, line.now) {
                    continue;
                }
            }
            return Ok(lease);
        }
    }

    async fn pass_gates(&self, line: &mut Line<'_>, limits: &[Limit]) -> Result<Permit, Denied> {
        let route = &line.call.route;
        for pause in route.state.narrow_pauses.holding(line.call, line.now) {
            line.pass(&pause).await?;
        }
        for limit in limits {
            // A call that its pause will turn away takes nothing from a limit that others share.
            if let Some(until) = self.paused_until(line.now).filter(|&at| at > line.deadline()) {
                return Err(Denied::Rate { until });
            }
            match &limit.entry {
                Entry::Replica(gate) => line.pass(gate).await?,
                Entry::Fleet(gate) => line.pass_lease(gate).await?,
            }
        }
        let mut lease = Permit { route: Arc::clone(route), paced: None, has_slot: false };
        if let Some(pacer) = &self.pacer {
            lease.paced = Some((Arc::clone(pacer), line.pass(pacer).await?));
        }
        line.take_slot().await?;
        lease.has_slot = true;
        route.state.in_flight.raise();
        Ok(lease)
    }

    /// Lets an attempt's answer pause its scope, or teach it the provider's limits.
    pub fn learn(&self, call: &Call, lease: &Permit, attempt: &Attempt, now: Instant) {
        let (Some((pacer, sent)), policy) = (&lease.paced, &call.route.policy) else { return };
        let throttled = attempt.verdict.class == Class::Throttled;
        let mut allowances = match &attempt.result {
            Ok(answer) if policy.throttle.learn && !attempt.injected => {
                classify::allowances(policy, answer.headers(), SystemTime::now)
            }
            Err(_) if !throttled => return,
            _ => SmallVec::new(),
        };
        if let Some(peers) = &call.route.state.peers {
            peers.share_out(self.pacer_scope, &mut allowances, now);
        }
        let rule = attempt.verdict.rule.as_deref();
        if throttled && rule.is_none_or(|rule| rule.pause == Pause::Scope) {
            // A mere reset is among the allowances, where the pacer weighs it for itself.
            let is_left_to_pacer = attempt.verdict.wait_is_refill && !allowances.is_empty();
            let asked = attempt.wait().filter(|_| !is_left_to_pacer);
            let known = self.paused_until(now).map_or(now, |until| until + NEWSWORTHY);
            pacer.update(|pacer| pacer.throttled(now, *sent, asked, &allowances, &policy.throttle));
            pacer.turn_away_hopeless(now);
            if let Some(until) = self.paused_until(now).filter(|&until| until > known) {
                let lesson = || self.lesson(&allowances, asked.is_none());
                let event = || Event::Pause(policy.throttle.learn.then(lesson));
                call.route.state.tell_peers(self.pacer_scope, until - now, event);
            }
            return;
        }
        pacer.update(|pacer| pacer.answered(now, *sent, &allowances));
        let narrow =
            rule.filter(|_| throttled).and_then(|r| NarrowPauses::scope(call, &call.view(), r));
        if let Some(scope) = narrow {
            let wait =
                attempt.wait().unwrap_or(policy.retry.base_delay).min(policy.throttle.max_wait);
            call.route.state.narrow_pauses.pause(scope, now, now + wait);
            call.route.state.tell_peers(scope, wait, || Event::NarrowPause);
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

    pub fn into_standing(self) -> BreakerPermit {
        self.standing
    }

    fn lesson(&self, allowances: &[Allowance], is_guess: bool) -> ThrottleReport {
        let tokens = self.cost.tokens.try_into().unwrap_or(u32::MAX);
        ThrottleReport { tokens, allowances: allowances.to_vec(), is_guess }
    }

    fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.pacer.as_ref()?.read(|pacer| pacer.paused_until(now))
    }
}

/// One attempt's way through the gates.
struct Line<'c> {
    call: &'c Call,
    cost: Cost,
    /// The end of `throttle.max_wait`.
    patience: Instant,
    now: Instant,
    waited: bool,
}

impl Line<'_> {
    fn deadline(&self) -> Instant {
        self.patience.min(self.call.wait_until())
    }

    async fn pass<M: Meter>(&mut self, gate: &Gate<M>) -> Result<M::Receipt, Denied> {
        if let Some(receipt) = gate.try_pass(self.now, self.cost) {
            return Ok(receipt);
        }
        Box::pin(self.wait(gate, self.deadline(), MAX_WAITING, Denied::by_limit)).await
    }

    async fn pass_lease(&mut self, gate: &Gate<Leased>) -> Result<(), Denied> {
        if gate.try_pass(self.now, self.cost).is_some() {
            return Ok(());
        }
        let deadline = self.patience.max(self.now + LEASE_PATIENCE).min(self.call.wait_until());
        gate.update(|leased| leased.lease.patience = deadline.duration_since(self.now));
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

    async fn wait<M: Meter>(
        &mut self,
        gate: &Gate<M>,
        deadline: Instant,
        most_waiting: usize,
        turned_away: fn(TurnedAway) -> Denied,
    ) -> Result<M::Receipt, Denied> {
        let Call { priority, began, .. } = self.call;
        let candidate = Candidate { priority: *priority, began: *began, cost: self.cost, deadline };
        let result = self.call.wait_for(gate.wait(candidate, most_waiting)).await;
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
