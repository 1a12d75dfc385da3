//! Hedged requests: races a call's attempts against one more send, made when one of them is overdue.
//!
//! The hedge is a copy of the call, with an admission of its own. It never waits in line and is
//! never retried. Only its success counts: whatever else it meets, the attempts go on as they would
//! have. The loser is cancelled by being dropped.

use std::{pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{exchange, log::AttemptLog, succeed};
use crate::{
    guard::{HedgeBudget, MIN_HEDGE_DELAY},
    policy::{Class, Effect, HedgePolicy},
    proxy::{
        Call, Outcome, Proxy,
        admission::{Admission, Permit},
        balancer,
        latency::SendTimer,
        relay::{self, Names},
        report,
        usage::PendingUsage,
    },
    telemetry::Rescue,
    upstream::Freshness,
    util::Forgettable,
};

struct Hedge<'c> {
    proxy: &'c Proxy,
    call: &'c Call,
    policy: HedgePolicy,
    timer: &'c SendTimer<'c>,
}

pub enum Raced<T> {
    /// The call's own attempts ended it.
    Attempts {
        ending: T,
        hedges: u32,
    },
    Hedge(Box<Outcome>),
}

/// A copy of the call that may be sent at once.
struct Admitted {
    copy: Call,
    admission: Admission,
    permit: Permit,
    /// Not at the upstream of the send that is overdue.
    is_elsewhere: bool,
}

/// Awaits `attempts`, whose sends `timer` times. `may_pass` says whether they ran out on a failure
/// that may pass.
pub async fn race<T>(
    proxy: &Proxy,
    call: &Call,
    timer: Option<&SendTimer<'_>>,
    attempts: impl Future<Output = T> + Unpin,
    may_pass: fn(&T) -> bool,
) -> Raced<T> {
    let Some((policy, timer)) = call.route.policy.hedge.zip(timer) else {
        return Raced::Attempts { ending: attempts.await, hedges: 0 };
    };
    let raced = Box::pin(Hedge { proxy, call, policy, timer }.race(attempts, may_pass)).await;
    if matches!(raced, Raced::Hedge(_)) {
        timer.is_decided.store(true, Relaxed);
        report::hedge_won(call);
    }
    raced
}

impl Hedge<'_> {
    async fn race<T>(
        self,
        attempts: impl Future<Output = T> + Unpin,
        may_pass: fn(&T) -> bool,
    ) -> Raced<T> {
        self.call.route.hedge_budget.lock().earn(self.policy.budget);
        let (admitted, attempts) = match select(attempts, pin!(self.admit_when_due())).await {
            Either::Left((ending, _)) => return Raced::Attempts { ending, hedges: 0 },
            Either::Right(both) => both,
        };
        report::hedged(self.call, &admitted.copy);
        let (ending, won) = match select(attempts, Box::pin(self.send(admitted))).await {
            Either::Left((ending, hedge)) if may_pass(&ending) => (ending, hedge.await),
            Either::Left((ending, _loser)) => {
                self.timer.is_decided.store(true, Relaxed);
                (ending, None)
            }
            Either::Right((Some(outcome), _)) => return Raced::Hedge(outcome),
            Either::Right((None, attempts)) => (attempts.await, None),
        };
        won.map_or(Raced::Attempts { ending, hedges: 1 }, Raced::Hedge)
    }

    /// While something stands in the way, looks again each time the send is half as old again.
    async fn admit_when_due(&self) -> Admitted {
        loop {
            let Some(sent_at) = self.timer.sent_at() else {
                self.timer.next_start().await;
                continue;
            };
            let waited = sent_at.elapsed();
            let look_after = match self.policy.after.or_else(|| self.timer.learned_delay()) {
                Some(delay) if waited < delay => delay,
                delay => match delay.and_then(|delay| self.admit_within_budget(waited, delay)) {
                    Some(admitted) => return admitted,
                    None => waited + (waited / 2).max(MIN_HEDGE_DELAY),
                },
            };
            let _ = timeout_at(sent_at + look_after, self.timer.next_start()).await;
        }
    }

    fn admit_within_budget(&self, waited: Duration, delay: Duration) -> Option<Admitted> {
        let budget = &self.call.route.hedge_budget;
        budget.lock().try_spend(waited, delay).then_some(())?;
        let admitted = self.admit();
        if admitted.is_none() {
            budget.lock().refund();
        }
        admitted
    }

    /// At the first of its places that has room.
    fn admit(&self) -> Option<Admitted> {
        let (call, now) = (self.call, Instant::now());
        let time_left = call.deadline().checked_duration_since(now).filter(|it| !it.is_zero())?;
        if call.is_abandoned() || Admission::new(call).is_strained(call, now) {
            return None;
        }
        self.places().into_iter().find_map(|mut copy| {
            (copy.began, copy.timeout) = (now, Some(time_left));
            // The same call may be a write at a spare.
            (copy.effect() == Effect::None && copy.fits_base_path()).then_some(())?;
            let mut admission = Admission::new(&copy);
            (!admission.is_strained(&copy, now)).then_some(())?;
            let permit = admission.admit_at_once(&copy)?;
            let is_elsewhere = !self.timer.was_sent_to(&copy.route.upstream.name);
            copy.begin_trace();
            Some(Admitted { copy, admission, permit, is_elsewhere })
        })
    }

    /// The call as it would go to each other member or spare, and last to where it is overdue.
    fn places(&self) -> Vec<Call> {
        let (proxy, call) = (self.proxy, self.call);
        let route = &call.route.policy;
        if route.pool.is_some() {
            let mut members = Vec::from_iter(balancer::at_members(proxy, call));
            members.sort_by_key(|moved| self.timer.was_sent_to(&moved.route.upstream.name));
            return members;
        }
        // What a spare made could not be named together with anything that was made here.
        let is_bound = route.affinity.as_ref().is_some_and(|it| !it.made_in.is_empty())
            || Names::of(call).are_binding();
        let spares = (!is_bound).then(|| relay::at_spares(proxy, call)).into_iter().flatten();
        spares.filter(|moved| moved.route.policy.pool.is_none()).chain([call.copy(proxy)]).collect()
    }

    /// Gives the outcome only if it is a success.
    async fn send(&self, admitted: Admitted) -> Option<Box<Outcome>> {
        let Admitted { copy, mut admission, mut permit, is_elsewhere } = admitted;
        let is_moved = copy.route.upstream.name != self.call.route.upstream.name;
        permit.enter_race(&self.timer.is_decided);
        report::sending(&copy, 0);
        let is_paused = || admission.is_paused(&copy, Instant::now());
        let usage = PendingUsage::begin(&copy, &admission);
        let mut sent = exchange::run(&copy, Freshness::Recent, is_paused, || {}).await;
        usage.end(sent.as_mut());
        let Some(mut attempt) = sent else {
            admission.refund();
            return None;
        };
        admission.learn(&copy, &mut permit, &attempt, Instant::now());
        let class = attempt.verdict.class;
        if class == Class::Success {
            succeed(&copy, &mut attempt, 1, admission, permit);
        } else {
            // Where it is overdue the call counts once, by how its attempts end.
            if is_elsewhere && !attempt.is_excused() {
                admission.breaker.record(class, attempt.verdict.rule.as_deref(), false);
            }
            report::attempted(&copy, 1, &attempt, None);
        }
        let mut outcome = AttemptLog::outcome_of(&copy, attempt);
        if is_moved {
            relay::conclude(self.proxy, self.call, &copy, &mut outcome);
        } else {
            report::hedge_ended(&copy, &outcome);
        }
        (class == Class::Success)
            .then(|| Box::new(Outcome { rescued_by: Some(Rescue::Hedge), ..outcome }))
    }
}

/// A route holds its own for as long as it is in the policy.
impl Forgettable for Mutex<HedgeBudget> {
    fn is_at_rest(&self, _: Instant) -> bool {
        true
    }
}
