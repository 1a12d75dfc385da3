//! A call's permit from its breaker, and the kill switch above all breakers.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Denied, traits};
use crate::{
    classify::RequestView,
    guard::{Admit, Breaker, BreakerOutcome, BreakerState, BreakerTicket, Traits, Transition},
    policy::{self, Class, Rule, Selector},
    proxy::{Call, LiveRoute, report},
    util::{Digest, Forgettable, Scopes},
};

const MAX_LABEL: usize = 80;

/// An operator's override of an upstream's breakers.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Switch {
    Auto,
    Open,
    Closed,
}

#[derive(Default)]
pub struct SwitchCell(AtomicU8);

pub struct ScopedBreaker {
    pub scope: Digest,
    /// The route, host and `per` values that it stands for. It is callers' text: never log it.
    pub label: String,
    pub breaker: Mutex<Breaker>,
    origin: Digest,
}

/// Dropped with no result, it tells the breaker so, which frees a probe's place.
pub struct BreakerPermit {
    route: Arc<LiveRoute>,
    scope: Option<Arc<ScopedBreaker>>,
    ticket: BreakerTicket,
    is_overdue: std::sync::atomic::AtomicBool,
}

impl SwitchCell {
    pub fn get(&self) -> Switch {
        Switch::from_repr(self.0.load(Relaxed)).unwrap_or(Switch::Auto)
    }

    pub fn set(&self, switch: Switch) {
        self.0.store(switch as u8, Relaxed);
    }
}

impl ScopedBreaker {
    /// After an edit, drops those that no call can reach, which would show as open to no purpose.
    pub fn drop_orphans(breakers: &Scopes<Self>, upstream: &policy::Upstream) {
        let in_use = BTreeSet::from_iter(upstream.routes.iter().filter_map(|route| origin(route)));
        breakers.retain(|breaker| in_use.contains(&breaker.origin));
    }
}

impl Forgettable for ScopedBreaker {
    fn is_at_rest(&self, now: Instant) -> bool {
        self.breaker.lock().is_at_rest(now)
    }
}

impl BreakerPermit {
    pub(super) fn new(call: &Call, view: &RequestView, salt: Digest, traits: Traits) -> Self {
        let scope = call.route.policy.breaker.as_ref().map(|policy| {
            let scope = salt.mix(view.digest(&policy.block.per));
            call.route.state.breakers.get_or_make(scope, call.began, || ScopedBreaker {
                scope,
                label: label(call, view, policy),
                breaker: Mutex::new(Breaker::new(call.began)),
                origin: origin(&call.route.policy).unwrap_or_default(),
            })
        });
        Self {
            route: Arc::clone(&call.route),
            scope,
            ticket: BreakerTicket::new(traits),
            is_overdue: false.into(),
        }
    }

    pub fn traits(&self) -> Traits {
        self.ticket.traits
    }

    /// Completes the call's traits. A healthy call on a healthy upstream never needs to.
    pub(super) fn read_body(&mut self, call: &Call) {
        traits::add_body(&mut self.ticket.traits, call);
    }

    pub(super) fn admit(&mut self, call: &Call, now: Instant) -> Result<(), Denied> {
        let (scope, policy) =
            match (self.route.state.switch.get(), &self.scope, &self.route.policy.breaker) {
                (Switch::Open, ..) => return Err(Denied::Switch),
                (Switch::Auto, Some(scope), Some(policy)) => (scope, &policy.block),
                _ => return Ok(()),
            };
        let mut breaker = scope.breaker.lock();
        if breaker.is_troubled() {
            MutexGuard::unlocked(&mut breaker, || traits::add_body(&mut self.ticket.traits, call));
        }
        let admit = breaker.admit(now, policy, &mut self.ticket);
        let until = match admit {
            Admit::Go => return Ok(()),
            Admit::Hold => now,
            Admit::Await { until } | Admit::Refuse { until } => until,
        };
        Err(Denied::Breaker {
            is_suspect: admit == Admit::Hold,
            is_probing: matches!(admit, Admit::Await { .. }),
            until,
            as_of: breaker.failing_as_of(now, &self.ticket),
        })
    }

    /// The last step before a send.
    pub(super) fn confirm(
        &mut self,
        call: &Call,
        now: Instant,
        waited: bool,
    ) -> Result<(), Denied> {
        if (waited || self.ticket.is_probe()) && !self.still_stands(now) {
            self.admit(call, now)?;
            self.still_stands(now);
        }
        Ok(())
    }

    fn still_stands(&mut self, now: Instant) -> bool {
        let admits = |it: &ScopedBreaker| it.breaker.lock().still_admits(now, &mut self.ticket);
        self.route.state.switch.get() == Switch::Auto && self.scope.as_deref().is_none_or(admits)
    }

    pub fn record(&mut self, class: Class, rule: Option<&Rule>, will_retry: bool) {
        self.tell(match class {
            Class::Success => BreakerOutcome::Success,
            Class::Transient if rule.is_some_and(|rule| !rule.breaker) => BreakerOutcome::Neutral,
            Class::Transient if will_retry => BreakerOutcome::Failing,
            Class::Transient => BreakerOutcome::Failed,
            Class::Throttled => BreakerOutcome::Throttled,
            _ => BreakerOutcome::Neutral,
        });
    }

    pub fn is_open(&self, now: Instant) -> bool {
        self.scope.as_ref().is_some_and(|it| it.breaker.lock().state(now) == BreakerState::Open)
    }

    /// For a send that must neither count nor take a probe's place. The kill switch still stops it.
    pub fn stand_aside(&mut self) {
        self.scope = None;
    }

    /// For a failure that was not the provider's.
    pub fn excuse(&mut self) {
        self.tell(BreakerOutcome::Neutral);
    }

    /// For a call that goes elsewhere for now. One that has failed here still has its say.
    pub fn withdraw(&mut self) {
        if self.ticket.parting_outcome() == Some(BreakerOutcome::Neutral) {
            self.excuse();
        }
    }

    /// A good head is answer enough for a probe: its stream may go on for minutes.
    pub fn close_if_probing(&mut self) {
        if self.ticket.is_probe() {
            self.tell(BreakerOutcome::Success);
        }
    }

    /// A send has outlasted `timeout.attempt`. If its caller now gives up, the call has failed.
    pub fn mark_overdue(&self) {
        self.is_overdue.store(true, Relaxed);
    }

    fn tell(&mut self, outcome: BreakerOutcome) {
        *self.is_overdue.get_mut() = false;
        let (Some(scope), Some(policy)) = (&self.scope, &self.route.policy.breaker) else { return };
        let change =
            scope.breaker.lock().record(Instant::now(), &policy.block, &mut self.ticket, outcome);
        if let Some(change) = change {
            report::breaker_changed(&self.route, change);
            if let Some(peers) = &self.route.state.peers
                && change != Transition::Closed
            {
                peers.breaker_opened(&self.route.state.name, scope.scope);
            }
        }
    }
}

impl Drop for BreakerPermit {
    fn drop(&mut self) {
        let given_up = self.is_overdue.get_mut().then_some(BreakerOutcome::Failed);
        if let Some(outcome) = given_up.or_else(|| self.ticket.parting_outcome()) {
            self.tell(outcome);
        }
    }
}

/// The part of a breaker's scope that comes from the policy.
fn origin(route: &policy::Route) -> Option<Digest> {
    let breaker = route.breaker.as_ref()?;
    let identity = (&breaker.route, &route.target.authority, &breaker.block.per);
    Some(Digest::of([format!("{identity:?}").as_bytes()]))
}

fn label(call: &Call, view: &RequestView, policy: &policy::Owned<policy::BreakerPolicy>) -> String {
    let is_secret = |selector: &&Selector| {
        **selector == Selector::Credential || call.route.policy.identity.contains(selector)
    };
    let values = policy.block.per.iter().filter(|s| !is_secret(s)).filter_map(|s| view.get(s));
    let values = values
        .map(|value| String::from_utf8_lossy(&value[..value.len().min(MAX_LABEL)]).into_owned());
    let names = [policy.route.as_deref(), call.host.as_ref().map(|host| host.as_str())];
    Vec::from_iter(names.into_iter().flatten().map(str::to_owned).chain(values)).join(" ")
}
