//! A token bucket that estimates one of the provider's limits: sends drain it and time refills it.
//!
//! A response's `remaining` is stale when it arrives, so it only bounds the level. At worst nothing
//! has refilled since the call was sent; at best it has refilled all the while.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    RETENTION, Sent,
    probe::{Checkpoint, Exhaustion, RateProbe},
    refill::{HeaderReading, RateEstimate, RefillEstimator},
    seconds, seconds_between,
    sends::{REORDERING, SendCounter, ThrottleEvent},
};
use crate::{
    guard::{Allowance, Cost},
    policy::Unit,
};

/// The longest that a call is held while the rate is a guess. It then goes, to fetch fresh headers.
const CANARY_AFTER: Duration = Duration::from_secs(2);
/// An estimate whose newest headers are this old is dropped.
const STALE_AFTER: Duration = Duration::from_mins(10);
/// Timers fire late by about this many seconds, which must not lower the rate.
const TIMER_SLACK: f64 = 0.002;
/// While calls are paced, this many seconds of refill stay unused, to allow for estimation errors
/// and other clients.
const RESERVE: f64 = 0.05;
/// A provider may count up to this many times our estimate of a call's tokens.
const MAX_TOKEN_RATIO: f64 = 2.0;
/// The least calls a second after a first throttle, when no header has shown the rate.
const MIN_INITIAL_RATE: f64 = 5.0;
const MIN_RATE: f64 = 0.01;
const MAX_RATE: f64 = 1e12;

#[derive(Debug)]
pub(super) struct BucketEstimate {
    /// The position in `limit_headers`; none for a limit known only by its throttles.
    header: Option<usize>,
    unit: Unit,
    limit: Option<u64>,
    /// The estimated level, as of `level_at`.
    level: f64,
    level_at: Instant,
    /// A lower bound on the level.
    credit: f64,
    /// Per second.
    rate: f64,
    is_known: bool,
    /// Nothing refills until then, and then one call may go.
    opens: Option<Instant>,
    /// The serial and send time of the latest call whose headers were applied.
    newest: (u64, Instant),
    last_send: Instant,
    /// The `reset` of a throttle that found this limit spent, until the pause ends.
    blamed: Option<Duration>,
    refill: RefillEstimator,
    /// Present while calls are being paced.
    probe: Option<Box<RateProbe>>,
}

/// Whether a limit was too low for a call, allowing for a poor estimate of its tokens.
pub(super) fn explains(allowance: &Allowance, refused: Sent) -> bool {
    let doubt = if allowance.unit == Unit::Tokens { 1.5 * MAX_TOKEN_RATIO } else { 1.0 };
    (allowance.remaining as f64) < refused.cost.measured_in(allowance.unit).max(1) as f64 * doubt
}

impl BucketEstimate {
    pub fn new(now: Instant, header: Option<usize>, unit: Unit) -> Self {
        Self {
            header,
            unit,
            limit: None,
            level: f64::MAX,
            level_at: now,
            credit: 0.0,
            rate: MIN_RATE,
            is_known: false,
            opens: None,
            newest: (0, now),
            last_send: now,
            blamed: None,
            refill: RefillEstimator::default(),
            probe: None,
        }
    }

    pub fn is_for(&self, header: Option<usize>, unit: Unit) -> bool {
        (self.header, self.unit) == (header, unit)
    }

    pub fn is_reported(&self) -> bool {
        self.header.is_some()
    }

    pub fn is_continuous(&self) -> bool {
        self.refill.is_continuous()
    }

    pub fn is_blamed(&self) -> bool {
        self.blamed.is_some()
    }

    /// The rate in `unit`, while calls are being held to it.
    pub fn pace(&self, now: Instant, unit: Unit) -> Option<f64> {
        let is_probing = self.probe.as_ref().is_some_and(|probe| !probe.is_over(now));
        (is_probing && (unit == Unit::Tokens) == (self.unit == Unit::Tokens)).then_some(self.rate)
    }

    /// The time between two such calls, while they are being paced.
    pub fn gap(&self, cost: Cost) -> Duration {
        self.probe.as_ref().map_or(Duration::ZERO, |_| seconds(self.amount(cost) / self.rate))
    }

    /// Forgets what is out of date, and says whether anything is left.
    pub fn is_kept(&mut self, now: Instant) -> bool {
        self.blamed = None;
        self.probe.take_if(|probe| probe.is_over(now));
        self.probe.is_some() || self.refill.depth > 0.0 && now < self.newest.1 + STALE_AFTER
    }

    pub fn is_at_rest(&self, now: Instant) -> bool {
        let is_full = self.opens.is_none_or(|opens| opens <= now)
            && self.level + self.rate * seconds_between(self.level_at, now) >= self.refill.depth;
        self.pace(now, self.unit).is_none() && (is_full || now > self.last_send + RETENTION)
    }

    /// Returns when to ask again, if the call must wait.
    pub fn check(&mut self, now: Instant, cost: Cost) -> Option<Instant> {
        let call = self.amount(cost);
        self.catch_up(now, call);
        if self.level.max(self.credit) >= self.need(call) {
            return None;
        }
        self.probe.get_or_insert_with(|| Box::new(RateProbe::new(now))).needed(now);
        let max_hold = if self.is_known || !self.is_reported() { RETENTION } else { CANARY_AFTER };
        let refilled = now + seconds((self.need(call) - self.level) / self.rate + 1e-6);
        Some(self.opens.unwrap_or(refilled.min(self.last_send + max_hold))).filter(|&at| at > now)
    }

    pub fn charge(&mut self, sent: Sent) {
        let call = self.amount(sent.cost);
        let checkpoint = self.checkpoint(sent);
        self.level = (self.level - call).max(-self.refill.depth);
        self.credit -= call * self.safety_factor();
        self.last_send = sent.at;
        if let Some(probe) = &mut self.probe {
            let rate = probe.advance(checkpoint, call, self.rate);
            self.set_rate(rate);
        }
    }

    /// Errs early: the limit may rise, and a late estimate would refuse a call that could have
    /// gone.
    pub fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let lacking = self.amount(queued) / self.safety_factor() - self.level.max(self.credit);
        match self.opens {
            Some(opens) if lacking > 0.0 => opens.max(now),
            None if self.is_known && queued.requests > 1 => {
                now.max(self.level_at + seconds(lacking / (1.5 * self.rate)))
            }
            _ => now,
        }
    }

    /// Applies the limit headers of an accepted call.
    pub fn read(&mut self, now: Instant, sent: Sent, sends: &SendCounter, allowance: &Allowance) {
        let reading = self.reading(now, sent, allowance);
        let HeaderReading { call, remaining, age, .. } = reading;
        let is_new = sent.serial > self.newest.0;
        if is_new && self.limit != allowance.limit {
            self.limit = allowance.limit;
            self.refill.resize();
        }
        let capacity = allowance.limit.filter(|&limit| limit >= allowance.remaining);
        let held = (remaining + call).min(capacity.map_or(f64::MAX, |capacity| capacity as f64));
        self.refill.observe_depth(reading, held);
        self.catch_up(now, call);
        if is_new {
            self.follow(now, sent, reading, sends);
        } else if sent.at + REORDERING > self.newest.1 {
            // It may have reached the provider last all the same.
            self.level = self.level.min(remaining + self.rate * age);
        } else {
            return;
        }
        if reading.is_estimate && sends.in_flight() <= 1 {
            // No other response is on its way to correct the estimate, so let another call go.
            self.credit = self.credit.max(remaining.min(self.need(4.0 * call)));
        }
    }

    fn follow(&mut self, now: Instant, sent: Sent, reading: HeaderReading, sends: &SendCounter) {
        let HeaderReading { remaining, age, .. } = reading;
        self.newest = (sent.serial, sent.at);
        self.learn(reading);

        let reset = self.refill.window().and(reading.reset).map(|reset| reset.min(RETENTION));
        let stamped = now.min(sent.at + REORDERING);
        self.opens = reset.map(|reset| stamped + reset).filter(|&opens| opens > now);
        let since = (self.amount(sends.total()) - reading.total).max(0.0);
        let refilled = if self.opens.is_some() { 0.0 } else { self.rate * age };
        self.credit = remaining - (since + reading.doubt) * self.safety_factor();
        let at_most = (remaining / self.safety_factor() - since + refilled).max(-self.refill.depth);
        self.level = self.level.max(self.credit / self.safety_factor()).min(at_most);
    }

    /// Notes that this limit was spent when a call was throttled. Headers of the calls up to serial
    /// `latest` are then out of date.
    pub fn blame(&mut self, now: Instant, latest: u64, allowance: &Allowance) {
        self.blamed = Some(allowance.reset.unwrap_or_default());
        self.newest = (latest, now);
        if self.refill.depth == 0.0 {
            self.limit = allowance.limit;
        }
    }

    /// Empties the bucket after a throttle, and sets the rate to resume at.
    pub fn on_exhausted(&mut self, event: &ThrottleEvent, resumed: Instant) {
        let (sent, checkpoint) = (event.first, self.checkpoint(event.first));
        let call = self.amount(sent.cost).max(1.0);
        let recent_sends = f64::from(sent.recent_sends.max(1)) * call;
        let reset = self.blamed.take().unwrap_or_default().as_secs_f64();
        if self.probe.is_none() && !self.is_known {
            self.set_rate(if reset > 1.0 {
                recent_sends / reset
            } else {
                recent_sends.max(MIN_INITIAL_RATE * call)
            });
        }
        self.refill.refused(checkpoint.at, checkpoint.total);
        let exhaustion = Exhaustion {
            checkpoint,
            call,
            depth: if self.refill.depth > 0.0 { self.refill.depth } else { recent_sends },
            delay: event.delay.as_secs_f64(),
            pause: seconds_between(sent.at, resumed),
        };
        let probe = self.probe.get_or_insert_with(|| Box::new(RateProbe::new(resumed)));
        probe.needed(resumed);
        let rate = probe.on_exhausted(&exhaustion, self.rate);
        self.set_rate(rate);
        (self.level, self.credit, self.opens) = (0.0, 0.0, Some(resumed));
    }

    fn reading(&self, now: Instant, sent: Sent, allowance: &Allowance) -> HeaderReading {
        let through = sent.before + sent.cost;
        let average_call = self.amount(through) / through.requests.max(1) as f64;
        HeaderReading {
            sent: sent.at,
            age: seconds_between(sent.at, now),
            call: self.amount(sent.cost),
            is_estimate: self.unit != Unit::Requests,
            total: self.amount(through),
            remaining: allowance.remaining as f64,
            doubt: f64::from(sent.may_overtake) * average_call,
            reset: allowance.reset,
        }
    }

    fn learn(&mut self, reading: HeaderReading) {
        let estimate = self.refill.read(reading, self.probe.is_some().then_some(self.rate));
        self.is_known = matches!(estimate, RateEstimate::Known(_)) || self.refill.is_measured();
        let rate = match (estimate, &mut self.probe) {
            (RateEstimate::Known(rate), Some(probe)) => {
                probe.confirm();
                rate
            }
            (RateEstimate::Known(rate) | RateEstimate::Guess(rate), None) => rate,
            (RateEstimate::Guess(_), Some(_)) => self.rate,
            // No call has had to wait yet, so err on the high side.
            (RateEstimate::AtLeast(rate), None) if !self.is_known => self.rate.max(2.0 * rate),
            (RateEstimate::AtLeast(rate), _) => self.rate.max(rate),
        };
        self.set_rate(rate);
    }

    fn catch_up(&mut self, now: Instant, call: f64) {
        if let Some(opened) = self.opens.take_if(|opens| *opens <= now) {
            self.level = self.level.max(self.need(call));
            self.level_at = opened;
        }
        if self.opens.is_none() {
            let capacity = self.refill.depth.max(call + self.rate * TIMER_SLACK);
            self.level = capacity.min(self.level + self.rate * seconds_between(self.level_at, now));
        }
        self.level_at = now;
    }

    /// The level at which a call may go.
    fn need(&self, call: f64) -> f64 {
        let spare = (self.refill.depth - call).max(0.0);
        let is_trickling = self.probe.is_some() && self.opens.is_none();
        let reserve = if is_trickling { (2.0 * call).max(self.rate * RESERVE) } else { 0.0 };
        let margin = reserve.min(spare / 8.0) + call * (self.safety_factor() - 1.0);
        call + margin.min(spare / 2.0)
    }

    /// The worst case for a send's cost, as a multiple of our estimate.
    fn safety_factor(&self) -> f64 {
        if self.unit == Unit::Tokens && self.probe.is_some() { MAX_TOKEN_RATIO } else { 1.0 }
    }

    fn checkpoint(&self, sent: Sent) -> Checkpoint {
        Checkpoint { at: sent.at, total: self.amount(sent.before) }
    }

    fn amount(&self, cost: Cost) -> f64 {
        cost.measured_in(self.unit) as f64
    }

    fn set_rate(&mut self, rate: f64) {
        if !rate.is_nan() {
            self.rate = rate.clamp(MIN_RATE, MAX_RATE);
        }
    }
}
