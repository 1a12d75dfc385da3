//! What every attempt, retries included, must pass before it is sent:
//! the breaker, the configured limits, the pauses and learned limits, a place in an overloaded
//! service, and a slot.

mod breaker;
mod gate;
mod ledger;
mod limits;
mod narrow;
mod overload;
mod pacers;
mod pacing;
mod pool_line;
mod route_gates;
mod traits;

use std::{sync::Arc, time::Duration};

pub use breaker::{BreakerPermit, ScopedBreaker, Switch, SwitchCell};
use futures_util::FutureExt;
use gate::{Candidate, TurnedAway};
pub use gate::{Gate, Priority};
pub use ledger::LimitLedger;
pub use limits::Charge;
use limits::{EntryGate, LimitGates};
pub use narrow::NarrowPauses;
pub use overload::OverloadMeter;
use overload::Place;
pub use pacers::Pacers;
pub use pool_line::PoolLine;
pub use route_gates::RouteGates;
use smallvec::SmallVec;
use tokio::time::{Instant, sleep_until};
pub use traits::{account_scope, is_id};

use super::{Call, Code, LiveRoute, ProxyError, SharedLimit, Stop, usage};
use crate::{
    guard::{Bulkhead, Cost, Meter, Pacer, PacerKey, Sent, Trait},
    telemetry::TokenSeries,
};

/// In one line for a pause or a limit.
const MAX_WAITING: usize = 100_000;
const MIN_BREAKER_WAIT: Duration = Duration::from_millis(200);
const PROBE_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub enum Denied {
    Switch,
    Breaker {
        is_suspect: bool,
        /// A probe's result is about to come.
        is_probing: bool,
        until: Instant,
        /// When the latest send was made that is known to have failed.
        as_of: Instant,
    },
    Rate {
        until: Instant,
    },
    Slots,
    Abandoned,
    /// The call may belong in another line. [`Admission::admit`] tries again by itself.
    Recalled,
}

/// One call's gates, looked up once for all its attempts.
pub struct Admission {
    pub breaker: BreakerPermit,
    pub token_series: Option<Arc<TokenSeries>>,
    /// When the breaker took the last turn in the call's backoff schedule.
    pub last_turn: Option<Instant>,
    limits: SmallVec<[LimitGates; 2]>,
    /// How many of them the current attempt has been charged at, on entry and on exit.
    entered: usize,
    exited: usize,
    pacer: Option<Arc<Gate<Pacer>>>,
    pacer_key: PacerKey,
    was_throttled: bool,
    /// The end of `throttle.max_wait`, once the pacer has held the call.
    owed_until: Option<Instant>,
    cost: Cost,
}

/// An admitted attempt's place among the calls in flight.
pub struct Permit {
    route: Arc<LiveRoute>,
    paced: Option<PacedSend>,
    place: Option<Place>,
    has_slot: bool,
    /// Its call waited for a pause or a pace that throttles had brought about.
    pub was_delayed: bool,
}

struct PacedSend {
    gate: Arc<Gate<Pacer>>,
    sent: Sent,
    /// It had to keep to a pace.
    is_held: bool,
    /// Its number among the sends to a throttled upstream.
    number: Option<u64>,
}

impl Admission {
    pub fn new(call: &Call) -> Self {
        let LiveRoute { policy, state, gates, .. } = &*call.route;
        let (view, now) = (call.view(), call.began);
        let limits = gates.limits.iter().map(|(limit, salt)| {
            LimitGates::new(limit, salt.mix(view.digest(&limit.per)), state, now)
        });
        let traits = traits::of_head(call, &view);
        let endpoint = traits.get(Trait::Endpoint).unwrap_or_default();
        let pacer_key = [view.digest(&policy.throttle.per).0 as u64, endpoint.into()];
        let pacer = policy
            .throttle
            .shared
            .then(|| state.pacers.chain(gates.pacer_scope(pacer_key), now).next());
        let breaker_salt = match &call.host {
            Some(host) if *host != policy.target.authority => {
                gates.breaker_salt.and(host.as_str().as_bytes())
            }
            _ => gates.breaker_salt,
        };
        Self {
            breaker: BreakerPermit::new(call, &view, breaker_salt, traits),
            token_series: usage::known_series(&call.route, &view),
            last_turn: None,
            limits: limits.collect(),
            entered: 0,
            exited: 0,
            pacer: pacer.flatten(),
            pacer_key,
            was_throttled: false,
            owed_until: None,
            cost: limits::estimate(&call.route, &view),
        }
    }

    pub async fn admit(&mut self, call: &Call) -> Result<Permit, Denied> {
        let mut patience = None;
        loop {
            match self.pass_once(call, &mut patience).await {
                Err(Denied::Recalled) => {}
                Err(denied) if let Some(at) = self.wait_for_probe(call, denied) => {
                    Box::pin(call.wait_for(sleep_until(at))).await;
                }
                result => return result,
            }
        }
    }

    /// When a call that has no fallback asks the breaker again. It waits for a probe in flight. Its
    /// last turn might have succeeded, so it gives up only once a later send has failed. If the
    /// pacer held it into an outage that it would have missed, it waits for the next probe too.
    fn wait_for_probe(&self, call: &Call, denied: Denied) -> Option<Instant> {
        let Denied::Breaker { is_probing, until, as_of, .. } = denied else { return None };
        let now = Instant::now();
        let at = if is_probing || Some(as_of) < self.last_turn {
            now + PROBE_POLL
        } else {
            Some(until.max(now + MIN_BREAKER_WAIT)).filter(|&at| Some(at) < self.owed_until)?
        };
        (at < call.wait_until() && call.route.policy.fallbacks.is_empty()).then_some(at)
    }

    /// `patience` is set by the first pass, so that a recall does not lengthen the wait.
    async fn pass_once(
        &mut self,
        call: &Call,
        patience: &mut Option<Instant>,
    ) -> Result<Permit, Denied> {
        if call.is_abandoned() {
            return Err(Denied::Abandoned);
        }
        let now = Instant::now();
        self.breaker.admit(call, now)?;
        let patience = *patience.get_or_insert(now + call.route.policy.throttle.max_wait);
        let mut passage =
            Passage { call, arrived: call.began, cost: self.cost, patience, now, waited: false };
        self.pass_all(&mut passage).await.inspect_err(|_| self.refund())
    }

    /// For a send that is worth making only if it need not wait.
    pub fn admit_at_once(&mut self, call: &Call) -> Option<Permit> {
        let permit = self.admit(call).now_or_never().and_then(Result::ok);
        if permit.is_none() {
            self.refund();
        }
        permit
    }

    /// For an attempt that was sent, so that no later refund is for it.
    pub fn keep_charges(&mut self) {
        (self.entered, self.exited) = (0, 0);
    }

    /// Gives back what was taken from the limits for an attempt that is not sent after all.
    pub fn refund(&mut self) {
        for limit in &self.limits[..std::mem::take(&mut self.entered)] {
            match &limit.entry {
                EntryGate::Replica(gate) => gate.update(|it| it.refund(self.cost)),
                EntryGate::Fleet(gate) => gate.update(|it| it.refund(self.cost)),
            }
        }
        self.refund_exits();
    }

    fn refund_exits(&mut self) {
        for limit in &self.limits[..std::mem::take(&mut self.exited)] {
            limit.exit.update(|it| it.refund(self.cost));
        }
    }

    async fn pass_all(&mut self, passage: &mut Passage<'_>) -> Result<Permit, Denied> {
        let call = passage.call;
        (self.entered, self.exited) = (0, 0);
        loop {
            let mut permit = self.pass_gates(passage).await?;
            // The world may change during any wait.
            if passage.waited && self.is_paused(call, passage.now) {
                continue;
            }
            for limit in &self.limits {
                passage.pass(&limit.exit).await?;
                self.exited += 1;
            }
            if passage.waited && self.is_paused(call, passage.now) {
                self.refund_exits();
                continue;
            }
            self.breaker.confirm(call, passage.now, passage.waited)?;
            permit.start_flight(passage.now, passage.waited);
            return Ok(permit);
        }
    }

    async fn pass_gates(&mut self, passage: &mut Passage<'_>) -> Result<Permit, Denied> {
        let route = &passage.call.route;
        let mut was_delayed = false;
        for pause in route.state.narrow_pauses.holding(passage.call, passage.now) {
            passage.pass(&pause).await?;
            was_delayed = passage.waited;
        }
        while self.entered < self.limits.len() {
            // A call that its pause will turn away takes nothing from a limit that others share.
            let is_late = |until: &Instant| *until > passage.deadline();
            let late = |it: &Self| it.paused_until(passage.now).filter(is_late);
            if late(self).is_some() {
                self.find_pacer(passage.call, passage.now);
                late(self).map_or(Ok(()), |until| Err(Denied::Rate { until }))?;
            }
            match &self.limits[self.entered].entry {
                EntryGate::Replica(gate) => passage.pass(gate).await?,
                EntryGate::Fleet(gate) => passage.pass_shared(gate).await?,
            }
            self.entered += 1;
        }
        let mut permit = Permit {
            route: Arc::clone(route),
            paced: None,
            place: None,
            has_slot: false,
            was_delayed,
        };
        permit.paced = self.send_unless_held(passage.call, passage.now);
        if let (None, Some(gate)) = (&permit.paced, &self.pacer) {
            // While nothing gets through, a call that has not been throttled is the better probe.
            if self.was_throttled && self.paused_until(passage.now).is_some() {
                passage.arrived = passage.now;
            }
            let (before, sent) = (passage.now, passage.pass(gate).await?);
            if passage.now > before {
                self.owed_until.get_or_insert(passage.patience);
            }
            permit.paced = Some(self.noted_send(passage.call, gate, sent, true, passage.now));
        }
        permit.was_delayed |= self.owed_until.is_some();
        permit.place = passage.take_place(self.breaker.traits()).await?;
        passage.take_slot().await?;
        permit.has_slot = true;
        route.state.in_flight.raise();
        Ok(permit)
    }

    pub fn into_breaker(self) -> BreakerPermit {
        self.breaker
    }
}

/// One attempt's way through the gates.
struct Passage<'c> {
    call: &'c Call,
    arrived: Instant,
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
        let candidate = Candidate {
            priority: self.call.priority,
            began: self.arrived,
            cost: self.cost,
            deadline,
        };
        let result = self.call.wait_for(gate.wait(candidate, max_waiting)).await;
        (self.now, self.waited) = (Instant::now(), true);
        result.ok_or(Denied::Abandoned)?.map_err(turned_away)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.abandon_flight();
        if let Some(paced) = &self.paced {
            paced.gate.update(Pacer::finished);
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
            TurnedAway::Recalled => Self::Recalled,
        }
    }

    pub fn stop(self) -> Stop {
        match self {
            Self::Breaker { .. } | Self::Switch => Stop::CircuitOpen,
            Self::Rate { .. } => Stop::RateLimited,
            Self::Slots | Self::Recalled => Stop::Overloaded,
            Self::Abandoned => Stop::Abandoned,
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
            Self::Slots | Self::Recalled => Code::Overloaded
                .because("Too many calls are waiting on this provider, so this one was not sent. Try again later."),
        }
    }
}
