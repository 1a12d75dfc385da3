//! Adaptive rate limiting: keeps one endpoint of one throttle scope within the provider's limits,
//! with nothing configured. `docs/throttling.md` explains it.
//!
//! A throttle delays only its own call until there is [evidence](evidence) of a limit. Then the
//! calls that the evidence speaks for keep to a [`Pace`], for as long as that lessens the throttles
//! and some call has to wait for it.

mod cap;
mod evidence;
mod pace;
mod reports;
mod sharing;
#[cfg(test)]
mod tests;

use std::{mem, time::Duration};

use serde::Serialize;
use tokio::time::Instant;

pub use self::sharing::{PacerKey, Sharing};
use self::{
    evidence::Throttles,
    pace::{Ceiling, Pace},
    reports::{Credit, LimitReports},
};
use super::{
    Allowance, Blocked, Cost, Footprint, MAX_PRESUMED_SHARE, MIN_RUN, Meter, Trait, Traits,
};
use crate::policy::Unit;

/// How long a scope's throttles are remembered after the last.
const RETENTION: Duration = Duration::from_secs(30);
/// A limit that counted down may still not be enforced. Unless its reset is near, so many throttles
/// in a row must bear it out.
const SHORT_RESET: Duration = Duration::from_secs(5);
const RESET_RUN: usize = 3;
/// So many throttles in a row end slow start with no limit reported spent, and bear out a spent
/// limit that no accepted call has confirmed.
const SURE_RUN: usize = 8;
/// Where chance throttles a larger share of sends, such a run bears out no limit.
const QUIET: f64 = 0.25;
/// Bounds a pause that another replica tells of.
const MAX_SHARED_PAUSE: Duration = Duration::from_secs(5);
/// Above this share, throttles are evidence however often slowing down has failed.
const MAX_NOISE: f64 = 0.9;

#[derive(Debug, Default)]
pub struct Pacer {
    /// All that was sent, throttled or not.
    total: Cost,
    in_flight: u32,
    /// The most in flight at any send since the last throttle.
    peak: u32,
    reports: LimitReports,
    /// Boxed, since most scopes are never throttled.
    throttled: Option<Box<Throttled>>,
}

#[derive(Debug)]
struct Throttled {
    throttles: Throttles,
    last_at: Instant,
    pace: Option<Pace>,
    /// The values that a call must have to be this pacer's. Others go to the next in its chain.
    pins: Traits,
    /// Those of its calls that keep to the pace.
    footprint: Footprint,
    /// Until when the provider has asked for nothing to be sent, while nothing gets through.
    asked_until: Option<Instant>,
    /// The share of sends that were throttled when a pace last failed to lessen it.
    noise: Option<f64>,
}

/// The receipt for one send.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    at: Instant,
    cost: Cost,
    /// The scope's total before this call.
    before: Cost,
    /// The other calls in flight, and the most that there were at any earlier send.
    in_flight: u32,
    peak: u32,
}

/// A throttle, and what the provider said with it.
pub struct Throttle<'a> {
    pub sent: Sent,
    pub traits: Traits,
    /// The call has been throttled before.
    pub is_repeat: bool,
    /// The wait that was asked for in so many words.
    pub asked: Option<Duration>,
    pub allowances: &'a [Allowance],
    /// Nothing outside this pacer speaks against them.
    pub is_plausible: bool,
}

/// The limits that a pacer is keeping to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Learned {
    pub requests_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub concurrency: Option<u32>,
}

impl Sent {
    /// Counts from 0, in the order sent.
    fn serial(&self) -> u64 {
        self.before.requests
    }
}

impl Throttle<'_> {
    /// Whether it reports a spent limit that may well be enforced.
    pub fn claims_limit(&self) -> bool {
        self.is_plausible && self.sent.spent_limit(self.allowances).is_some()
    }
}

impl Pacer {
    /// False for a call that need not wait in line.
    pub fn holds(&self, now: Instant, call: &Traits, is_repeat: bool) -> bool {
        let Some(state @ Throttled { pace: Some(pace), .. }) = self.throttled.as_deref() else {
            return false;
        };
        (is_repeat || pace.binds_new_calls(now))
            && !pace.is_idle(now)
            && state.footprint.covers(call)
    }

    pub fn has_pace(&self) -> bool {
        self.pace().is_some()
    }

    /// Whether calls are accepted while a limit is reported spent.
    pub fn has_soft_limit(&self) -> bool {
        self.reports.is_soft()
    }

    pub fn pins(&self, now: Instant) -> Traits {
        self.throttled.as_ref().filter(|it| !it.is_over(now)).map(|it| it.pins).unwrap_or_default()
    }

    pub fn footprint(&self) -> Footprint {
        self.throttled.as_ref().map(|state| state.footprint.clone()).unwrap_or_default()
    }

    /// The way of a healthy call, which needs no traits.
    pub fn send_unless_throttled(&mut self, now: Instant, cost: Cost) -> Option<Sent> {
        self.forget(now);
        self.throttled.is_none().then(|| self.send(now, cost))
    }

    /// For each other send, so that throttled calls can be compared with the rest.
    pub fn note_send(&mut self, sent: Sent, traits: Traits) {
        self.throttled.iter_mut().for_each(|state| state.throttles.note_send(sent, traits));
    }

    /// Counts a send. [`Self::finished`] must follow, however it ends.
    pub fn send(&mut self, now: Instant, cost: Cost) -> Sent {
        let Self { total: before, in_flight, peak, .. } = *self;
        (self.total, self.in_flight, self.peak) =
            (before + cost, in_flight + 1, peak.max(in_flight));
        Sent { at: now, cost, before, in_flight, peak }
    }

    /// Takes in the limits that came with an accepted call. Says whether they have room, if any came.
    pub fn accepted(&mut self, sent: Sent, limits: &[Allowance], was_paced: bool) -> Option<bool> {
        if let Some(Throttled { pace: Some(pace), throttles, .. }) = self.throttled.as_deref_mut()
            && was_paced
            && let Some(limit) =
                limits.iter().filter(|it| it.unit == pace.unit).min_by_key(|it| it.remaining)
        {
            pace.read(sent, limit, throttles);
        }
        self.reports.accepted(sent, limits, was_paced)
    }

    /// A send that failed in some other way shows neither room nor a limit.
    pub fn failed(&mut self, sent: Sent) {
        if let Some(Throttled { pace, throttles, .. }) = self.throttled.as_deref_mut() {
            throttles.note_failure(sent);
            pace.iter_mut().for_each(|pace| pace.void(sent));
        }
    }

    pub fn finished(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    /// With `learns` false, calls only pause while nothing gets through. True if the calls in line
    /// should look again for their pacer.
    pub fn throttled(&mut self, now: Instant, throttle: &Throttle, learns: bool) -> bool {
        self.forget(now);
        self.peak = 0;
        let is_latest = throttle.sent.serial() + 1 == self.total.requests;
        let spent = throttle.sent.spent_limit(throttle.allowances);
        let credit = self.reports.throttled(throttle.sent, spent);
        let (state, sent) = (self.state(now), throttle.sent);
        state.last_at = now;
        state.throttles.add(throttle);
        let run = state.throttles.run();
        let spent = spent.filter(|limit| match credit {
            Credit::Confirmed => limit.reset <= Some(SHORT_RESET) || run >= RESET_RUN,
            Credit::Unconfirmed if throttle.is_plausible => {
                run >= SURE_RUN && state.throttles.noise() < QUIET
                    || run >= RESET_RUN && state.throttles.just_began_at(limit)
            }
            _ => false,
        });
        let confirmed = spent.filter(|_| learns && credit == Credit::Confirmed);
        let ceiling =
            confirmed.and_then(|it| Ceiling::of(it, state.throttles.are_like(&throttle.traits)));
        if let Some(pace) = state.pace.as_mut().filter(|pace| !pace.has_given_up()) {
            pace.ceiling = ceiling.filter(|_| spent.is_some_and(|it| it.unit == pace.unit));
            let is_doubtful = spent.is_none() && run < SURE_RUN;
            pace.throttled(now, sent, is_doubtful, learns.then_some(&state.throttles));
            if pace.has_given_up() {
                state.noise = Some(state.throttles.noise().min(MAX_NOISE));
            }
        } else if let Some((unit, rate)) = state.evidence(spent) {
            let noise = state.throttles.noise().min(MAX_PRESUMED_SHARE);
            let pace = Pace::new(now, sent, unit, rate.filter(|_| learns), noise);
            state.pace = Some(pace.under(now, ceiling));
        }
        let pins = state.pins;
        state.throttles.pin(&mut state.pins);
        let footprint = mem::replace(&mut state.footprint, state.throttles.footprint(&state.pins));
        if confirmed.is_some() && state.pins.get(Trait::Request).is_none() {
            state.footprint = mem::take(&mut state.footprint).without(Trait::Request);
        }
        let is_stalled = state.pace.as_ref().is_some_and(Pace::is_stalled);
        if let Some(asked) = throttle.asked.filter(|_| is_stalled) {
            state.asked_until = state.asked_until.max(Some(now + seconds(asked.as_secs_f64())));
        }
        // A line that does not move must let go of the calls that its probes no longer speak for.
        state.pins != pins || is_stalled && is_latest && state.footprint != footprint
    }

    /// Joins a pause that another replica has evidence for.
    pub fn pause(&mut self, now: Instant, until: Instant, footprint: Footprint) {
        self.forget(now);
        let Self { total: before, in_flight, peak, .. } = *self;
        let sent = Sent { at: now, cost: Cost::of_call(0), before, in_flight, peak };
        let state = self.state(now);
        state.last_at = until.min(now + MAX_SHARED_PAUSE);
        if state.pace.is_none() {
            state.footprint = footprint;
        }
        let pace =
            state.pace.get_or_insert_with(|| Pace::new(now, sent, Unit::Requests, None, 0.0));
        pace.join(state.last_at);
    }

    /// When the next call will ask again, while nothing gets through.
    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.pace().filter(|pace| pace.is_stalled()).map(Pace::next).filter(|&until| until > now)
    }

    pub fn last_throttled(&self) -> Option<Instant> {
        self.throttled.as_ref().map(|state| state.last_at)
    }

    pub fn learned(&self, now: Instant) -> Learned {
        let pace = self.pace().filter(|pace| !pace.is_idle(now) && !pace.has_given_up());
        let rate = |in_tokens| {
            let is_it =
                |pace: &&Pace| pace.cap.is_none() && (pace.unit == Unit::Tokens) == in_tokens;
            pace.filter(is_it).map(|pace| pace.rate)
        };
        Learned {
            requests_per_second: rate(false),
            tokens_per_second: rate(true),
            concurrency: pace.and_then(|pace| Some(pace.cap.as_ref()?.most)),
        }
    }

    fn pace(&self) -> Option<&Pace> {
        self.throttled.as_ref()?.pace.as_ref()
    }

    fn state(&mut self, now: Instant) -> &mut Throttled {
        self.throttled.get_or_insert_with(|| {
            let (throttles, pins, footprint) = Default::default();
            let (pace, asked_until, noise) = (None, None, None);
            Box::new(Throttled {
                throttles,
                last_at: now,
                pace,
                pins,
                footprint,
                asked_until,
                noise,
            })
        })
    }

    fn forget(&mut self, now: Instant) {
        self.throttled.take_if(|state| {
            state.pace.take_if(|pace| pace.is_idle(now));
            state.is_over(now)
        });
    }
}

impl Throttled {
    fn is_over(&self, now: Instant) -> bool {
        now > self.last_at + RETENTION && self.pace.as_ref().is_none_or(|it| it.is_idle(now))
    }

    /// `None` while chance explains the throttles. Else the unit of the limit, and any known rate.
    fn evidence(&self, spent: Option<&Allowance>) -> Option<(Unit, Option<f64>)> {
        if let Some(limit) = spent {
            return Some((limit.unit, None));
        }
        let is_limit = self.throttles.are_too_many(self.noise.unwrap_or(0.0))
            || self.throttles.lie_on_a_line();
        // What was accepted before a run of throttles is the load, and not the limit.
        let shows_rate = self.throttles.run() < MIN_RUN as usize;
        is_limit.then(|| (Unit::Requests, self.throttles.accepted_rate().filter(|_| shows_rate)))
    }
}

impl Meter for Pacer {
    type Receipt = Sent;

    fn take(&mut self, now: Instant, cost: Cost) -> Result<Sent, Blocked> {
        self.forget(now);
        if let Some(pace) = self.throttled.as_mut().and_then(|state| state.pace.as_mut()) {
            pace.check(now, self.in_flight)?;
        }
        let sent = self.send(now, cost);
        if let Some(Throttled { pace: Some(pace), asked_until, .. }) = self.throttled.as_deref_mut()
        {
            *asked_until = None;
            pace.charge(sent);
        }
        Ok(sent)
    }

    /// Errs early, as the limit may rise.
    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let Some(Throttled { pace: Some(pace), asked_until, .. }) = self.throttled.as_deref()
        else {
            return now;
        };
        let is_known = pace.is_measured() && queued.requests > 1;
        let line =
            if is_known { queued.measured_in(pace.unit) as f64 / (2.0 * pace.rate) } else { 0.0 };
        now.max(pace.next()).max(asked_until.filter(|_| now < pace.next()).unwrap_or(now))
            + seconds(line)
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        self.in_flight == 0 && self.throttled.as_deref().is_none_or(|state| state.is_over(now))
    }
}

pub fn seconds_between(earlier: Instant, later: Instant) -> f64 {
    later.duration_since(earlier).as_secs_f64()
}

/// A computed wait as a duration, capped at a day so that adding it to an instant cannot overflow.
pub fn seconds(seconds: f64) -> Duration {
    const DAY: Duration = Duration::from_hours(24);
    Duration::try_from_secs_f64(seconds.max(0.0)).map_or(DAY, |wait| wait.min(DAY))
}
