//! The circuit breaker.
//!
//! It refuses only the calls that a run of failures speaks for: those of one credential, endpoint,
//! model, resource or request, or all of them once many have failed. Each such belief is a [`Trip`],
//! which one success ends. A written `failures` or `failure_rate` stays exact, and trips it for all.
//!
//! A call counts once, however many attempts it makes, so one poison request cannot open it. But
//! waiting for calls to run out of attempts would let seconds of traffic hit a dead upstream, and
//! opening on first attempts would fail every caller in a blip. So a trip begins as *suspect*: a
//! few probes go, and other calls keep to their backoff schedule. It opens when enough calls have
//! failed for good.

mod ledger;
#[cfg(test)]
mod tests;
mod trip;
mod window;

use std::{fmt, time::Duration};

pub use ledger::BreakerOutcome;
use ledger::{Ledger, Run};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use trip::{Phase, Trip};
use window::Window;

use super::{Footprint, MIN_RUN, Trait, Traits, chance_of_run};
use crate::policy::{BreakerPolicy, Failures};

/// Where runs are looked for: among the calls that share these traits with one that failed.
const SCOPES: [&[Trait]; 7] = [
    &[],
    &[Trait::Credential],
    &[Trait::Endpoint],
    &[Trait::Model],
    &[Trait::Credential, Trait::Endpoint],
    &[Trait::Endpoint, Trait::Resource],
    &[Trait::Request],
];
/// The chance, in all the calls of the ledger, below which a run is more than bad luck.
const SIGNIFICANCE: f64 = 1e-3;
/// Replaces `MIN_RUN` for a while after another replica's breaker has opened.
const WARNED_RUN: u32 = 2;
const WARNING_LASTS: Duration = Duration::from_secs(30);
/// Past this, the oldest trip makes way.
const MAX_TRIPS: usize = 64;
/// A success is overdue after twice the usual time, and this.
const OVERDUE_MARGIN: Duration = Duration::from_millis(100);

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BreakerState {
    Closed,
    HalfOpen,
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admit {
    Go,
    /// The upstream is suspect: ask again after a backoff.
    Hold,
    /// As `Refuse`, but a probe will soon say more: ask again in a moment.
    Await {
        until: Instant,
    },
    Refuse {
        until: Instant,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Opened(TripReason),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TripReason {
    InARow(u32),
    Rate { failed: u64, of: u64 },
    ProbeFailed,
}

/// One call's state in a breaker, kept across its attempts.
#[derive(Debug, Default)]
pub struct BreakerTicket {
    pub traits: Traits,
    /// Its number in the ledger.
    call: Option<u64>,
    /// When its current attempt was admitted, until that has a result.
    sent: Option<Instant>,
    failing: bool,
    /// It has been turned away, so asking again is no sign of more traffic.
    was_stopped: bool,
    /// The trip that let its current attempt through as a probe.
    probe: Option<u64>,
    /// The call whose probe it waits for. Probes may overlap without end, so there is only one.
    awaited: Option<u64>,
}

#[derive(Debug)]
pub struct Breaker {
    ledger: Ledger,
    window: Window,
    trips: Vec<Trip>,
    trips_made: u64,
    /// How long a success takes: an exponentially weighted moving average.
    usual: Option<Duration>,
    /// The policy's `window`, and when that ends if no call comes.
    memory: Duration,
    forget_at: Instant,
    warned_until: Option<Instant>,
}

impl Breaker {
    pub fn new(now: Instant) -> Self {
        Self {
            ledger: Ledger::default(),
            window: Window::new(now),
            trips: Vec::new(),
            trips_made: 0,
            usual: None,
            memory: Duration::ZERO,
            forget_at: now,
            warned_until: None,
        }
    }

    /// While this is false, tickets may leave out the traits that cost a read of the body.
    pub fn is_troubled(&self) -> bool {
        !self.trips.is_empty() || self.ledger.has_failure()
    }

    pub fn admit(
        &mut self,
        now: Instant,
        policy: &BreakerPolicy,
        ticket: &mut BreakerTicket,
    ) -> Admit {
        if self.ledger.open_calls == 0 && now >= self.forget_at {
            self.ledger.explain(&Footprint::ALL);
        }
        (self.memory, self.forget_at) = (policy.window, now + policy.window);
        self.trips.retain(|trip| !trip.is_forgotten(now, policy.window));

        (ticket.sent, ticket.probe) = (None, None);
        let mut trip = self.covering(&ticket.traits).map(|at| &mut self.trips[at]);
        let overdue = 2 * self.usual.unwrap_or_default() + OVERDUE_MARGIN;
        let admit = |trip: &mut &mut Trip| trip.admit(now, ticket, overdue, policy.open_for);
        let admit = trip.as_mut().map_or(Admit::Go, admit);
        ticket.was_stopped = admit != Admit::Go;
        if admit == Admit::Go {
            let min_calls = if let Failures::Exactly(count) = policy.failures { count } else { 0 };
            let call =
                *ticket.call.get_or_insert_with(|| self.ledger.begin(ticket.traits, min_calls));
            trip.iter_mut().for_each(|trip| trip.probed_by(call));
            (ticket.sent, ticket.probe) = (Some(now), trip.map(|trip| trip.id));
        }
        admit
    }

    /// For a call that was not admitted: when a send like it was last known to fail.
    pub fn failing_as_of(&self, now: Instant, ticket: &BreakerTicket) -> Instant {
        self.covering(&ticket.traits).and_then(|at| self.trips[at].failing_as_of()).unwrap_or(now)
    }

    /// Another replica's breaker has opened. The fault may be in that replica's network, so this
    /// only shortens the run that is needed here, and one success restores it.
    pub fn warn(&mut self, now: Instant) {
        self.warned_until = Some(now + WARNING_LASTS);
    }

    /// Whether an admission still stands. It is asked just before a probe is sent, or a call that
    /// has waited in line.
    pub fn still_admits(&mut self, now: Instant, ticket: &mut BreakerTicket) -> bool {
        ticket.sent = Some(now);
        self.covering(&ticket.traits).is_none_or(|at| {
            let trip = &mut self.trips[at];
            trip.probe_sent(ticket.call, now);
            Some(trip.id) == ticket.probe
        })
    }

    /// Every outcome but [`BreakerOutcome::Failing`] ends the ticket.
    pub fn record(
        &mut self,
        now: Instant,
        policy: &BreakerPolicy,
        ticket: &mut BreakerTicket,
        outcome: BreakerOutcome,
    ) -> Option<Transition> {
        let BreakerTicket { traits, call, sent, probe, .. } = std::mem::take(ticket);
        // A written count is of failed calls with no success between.
        let is_neutral = outcome == BreakerOutcome::Throttled && policy.failures != Failures::Auto;
        let outcome = if is_neutral { BreakerOutcome::Neutral } else { outcome };
        let (call, failing) = (call?, outcome == BreakerOutcome::Failing);
        *ticket =
            BreakerTicket { traits, call: failing.then_some(call), failing, ..Default::default() };
        self.forget_at = now + policy.window;
        self.warned_until.take_if(|until| outcome == BreakerOutcome::Success || now >= *until);

        self.trips.iter_mut().for_each(|trip| trip.answered(call));
        let speaks_for = |trip: &Trip| {
            trip.footprint.covers(&traits) && (call >= trip.first_call || probe == Some(trip.id))
        };
        let is_explained = self.covering(&traits).is_some();
        let is_failure = failing || outcome == BreakerOutcome::Failed;
        self.ledger.mark(call, traits, outcome, is_failure && sent.is_some() && !is_explained);
        let counts = self.window.advance(now, policy.window);
        counts.succeeded += u64::from(outcome == BreakerOutcome::Success);
        counts.failed += u64::from(outcome == BreakerOutcome::Failed);

        let trip = self.trips.iter().position(speaks_for);
        match (outcome, trip) {
            (BreakerOutcome::Success, _) => {
                let took = sent.map(|sent| now - sent);
                self.usual =
                    self.usual.zip(took).map(|(usual, took)| (7 * usual + took) / 8).or(took);
                let ended = self.trips.extract_if(.., |trip| speaks_for(trip));
                let was_open = ended.filter(|trip| trip.trouble().is_some()).count() > 0;
                was_open.then(|| self.window = Window::new(now)).map(|()| Transition::Closed)
            }
            (BreakerOutcome::Neutral | BreakerOutcome::Throttled, trip) => {
                let trip =
                    trip.map(|index| &mut self.trips[index]).filter(|it| probe == Some(it.id));
                trip?.probe_said_nothing(now);
                None
            }
            (_, Some(index)) => {
                sent.inspect(|&sent| self.trips[index].confirm(traits, sent, now));
                self.confirm(index, now, policy, outcome, probe)
            }
            _ if is_explained => None,
            _ => self.judge(now, policy, (call, traits), sent, outcome),
        }
    }

    /// The worst of its trips.
    pub fn state(&self, now: Instant) -> BreakerState {
        self.live_trips(now).map(|trip| trip.state(now)).max().unwrap_or(BreakerState::Closed)
    }

    /// Why it is not closed, and when a probe is next due.
    pub fn trouble(&self, now: Instant) -> Option<(TripReason, Instant)> {
        self.live_trips(now).max_by_key(|trip| trip.state(now))?.trouble()
    }

    /// True when it has no failure to remember.
    pub fn is_at_rest(&self, now: Instant) -> bool {
        self.live_trips(now).next().is_none()
            && (now >= self.forget_at || !self.ledger.has_failure())
    }

    /// The index of the oldest trip that speaks for a call.
    fn covering(&self, call: &Traits) -> Option<usize> {
        self.trips.iter().position(|trip| trip.footprint.covers(call))
    }

    fn live_trips(&self, now: Instant) -> impl Iterator<Item = &Trip> {
        self.trips.iter().filter(move |trip| !trip.is_forgotten(now, self.memory))
    }

    /// The calls in a row that must have failed.
    fn min_calls(&self, policy: &BreakerPolicy) -> Option<u32> {
        match policy.failures {
            Failures::Off => None,
            Failures::Exactly(count) => Some(count),
            Failures::Auto => Some(if self.warned_until.is_some() { WARNED_RUN } else { MIN_RUN }),
        }
    }

    /// For a failure that a trip covers.
    fn confirm(
        &mut self,
        index: usize,
        now: Instant,
        policy: &BreakerPolicy,
        outcome: BreakerOutcome,
        probe: Option<u64>,
    ) -> Option<Transition> {
        let (min_calls, trip) = (self.min_calls(policy).unwrap_or(0), &mut self.trips[index]);
        let reason = match &mut trip.phase {
            Phase::Suspect { failed } => {
                *failed += u32::from(outcome == BreakerOutcome::Failed);
                (*failed >= min_calls).then_some(TripReason::InARow(*failed))
            }
            Phase::Timed { .. } => (probe == Some(trip.id)).then_some(TripReason::ProbeFailed),
            Phase::Open(_) => None,
        };
        self.open(index, now, policy, reason?)
    }

    /// For a failure that no trip covers.
    fn judge(
        &mut self,
        now: Instant,
        policy: &BreakerPolicy,
        (call, traits): (u64, Traits),
        sent: Option<Instant>,
        outcome: BreakerOutcome,
    ) -> Option<Transition> {
        let by_rate =
            (outcome == BreakerOutcome::Failed).then(|| self.judge_rate(policy)).flatten();
        let (run, footprint, reason) = match (self.find_run(policy, call, &traits), by_rate) {
            (_, Some(_)) => (Run::of(call), Footprint::ALL, by_rate),
            (found, None) => {
                let (run, footprint) = found?;
                let has_failed = Some(run.failed) >= self.min_calls(policy);
                let reason = has_failed.then_some(TripReason::InARow(run.failed));
                (run, footprint, reason)
            }
        };
        self.ledger.explain(&footprint);
        self.trips_made += 1;
        let mut trip = Trip::new(self.trips_made, footprint, run.first, call, now);
        (trip.phase, trip.is_minor) = (Phase::Suspect { failed: run.failed }, run.is_minor);
        trip.allow_for_noise(run.noise);
        trip.confirm(traits, sent.unwrap_or(now), now);
        if self.trips.len() == MAX_TRIPS {
            self.trips.remove(0);
        }
        self.trips.push(trip);
        self.open(self.trips.len() - 1, now, policy, reason?)
    }

    /// The widest run around a failed call that is more than chance, and the calls it speaks for.
    fn find_run(
        &self,
        policy: &BreakerPolicy,
        call: u64,
        traits: &Traits,
    ) -> Option<(Run, Footprint)> {
        let min_calls = self.min_calls(policy)?;
        if policy.failures != Failures::Auto {
            return Some((self.ledger.run(call, &[], min_calls)?, Footprint::ALL));
        }
        SCOPES.iter().find_map(|scope| {
            let mut run = self.ledger.run(call, scope, min_calls)?;
            // The least clean record decides. Later sends look clean while they are in flight.
            let records = [(&[][..], true), (&[], false), (scope, true), (scope, false)]
                .map(|(scope, and_after)| self.ledger.record(&run, traits, scope, and_after));
            let chance = |&(failed, sent)| chance_of_run(run.sends.len() as u32, failed, sent);
            let chance = records.iter().map(chance).fold(0.0, f64::max);
            let share =
                |&(failed, sent): &(u64, u64)| failed as f64 / (sent + u64::from(MIN_RUN)) as f64;
            run.noise = records[2..].iter().map(share).fold(0.0, f64::max);
            let is_warned = self.warned_until.is_some();
            let is_telling = is_warned
                || chance * (self.ledger.len() as f64) < SIGNIFICANCE
                // A new upstream has no record to go by.
                || run.failed >= min_calls && records[0].0 == 0;
            let failed = is_telling.then(|| run.sends.iter().copied())?;
            let footprint = Footprint::of(failed, if is_warned { 1 } else { 2 });
            (!footprint.is_empty()).then_some((run, footprint))
        })
    }

    fn judge_rate(&self, policy: &BreakerPolicy) -> Option<TripReason> {
        let total = self.window.total();
        let ended = total.succeeded + total.failed;
        let of = ended + u64::from(self.ledger.open_calls);
        let too_high = total.failed as f64 > policy.failure_rate? * of as f64;
        (too_high && ended >= policy.min_calls.into())
            .then_some(TripReason::Rate { failed: total.failed, of })
    }

    fn open(
        &mut self,
        index: usize,
        now: Instant,
        policy: &BreakerPolicy,
        reason: TripReason,
    ) -> Option<Transition> {
        let trip = &mut self.trips[index];
        trip.open(reason, now, policy.open_for);
        if policy.open_for.is_some() {
            trip.first_call = self.ledger.next_call();
        }
        if policy.failures != Failures::Auto {
            // The user's count is reached, however long ago those calls were sent.
            trip.renew(now);
        }
        if !trip.is_minor {
            self.window = Window::new(now);
        }
        (!trip.is_minor).then_some(Transition::Opened(reason))
    }
}

impl BreakerTicket {
    pub fn new(traits: Traits) -> Self {
        Self { traits, ..Self::default() }
    }

    pub fn is_probe(&self) -> bool {
        self.probe.is_some()
    }

    /// What to record for a call that ends with no further result, unless there is nothing.
    pub fn parting_outcome(&mut self) -> Option<BreakerOutcome> {
        self.sent = None;
        self.call
            .map(|_| if self.failing { BreakerOutcome::Failed } else { BreakerOutcome::Neutral })
    }
}

impl fmt::Display for TripReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InARow(count) => write!(f, "{count} calls in a row failed"),
            Self::Rate { failed, of } => write!(f, "{failed} of {of} recent calls failed"),
            Self::ProbeFailed => f.write_str("the probe failed"),
        }
    }
}
