//! Finds the rate that a provider takes, as TCP finds a link's.
//!
//! The rate starts low and grows with each send (*slow start*) until throttles show that the
//! provider's bucket is empty. What was accepted between two such moments, a *cycle*, is the
//! provider's rate (*delivery rate estimation*, as in BBR). Sending resumes a little below it, and
//! speeds up slowly and then faster (as in CUBIC), so that a raised limit is found.
//!
//! The constants were tuned against `tests/grid.rs` and the judge.

use std::time::Duration;

use tokio::time::Instant;

use super::{Sent, cap::FlightCap, evidence::Throttles, seconds, seconds_between};
use crate::{
    guard::{Allowance, Blocked, Cost},
    policy::Unit,
};

/// Calls a second, when nothing has shown the rate, and after an outage.
const FIRST_RATE: f64 = 20.0;
const RESTART_RATE: f64 = 30.0;
/// A lower rate is not believed on one measurement.
const MIN_SURE_RATE: f64 = 5.0;
/// What each send adds to the rate: in slow start, and else for each send since the last cut.
const SLOW_START_GROWTH: f64 = 0.15;
const CREEP: f64 = 0.001;
const MAX_CREEP: f64 = 0.12;
/// The rate grows by a whole step at most once in half the time that a throttle takes to come back.
/// Bounded above, lest one late throttle freeze a low rate.
const SLOW_START_TICK: Duration = Duration::from_millis(12);
const CREEP_TICK: Duration = Duration::from_millis(20);
const MAX_TICK: Duration = Duration::from_millis(50);
/// A rate that no cycle has shown is as little trusted as after so many sends.
const HEAD_START: f64 = 20.0;
/// The share of the estimate at which sending resumes.
const CUT: f64 = 0.92;
/// A cycle of no more calls than this shows that the rate was far too high, or is not the cause.
const SHORT_CYCLE: u64 = 7;
const MAX_SHORT_CYCLES: u32 = 3;
/// The share of the best measured rate below which slowing down has failed.
const MIN_OF_BEST: f64 = 0.7;
/// Replicas take turns at one limit, so each sees more uneven cycles before that means anything.
const SHARED_LEEWAY: u32 = 3;
/// A timer that fires this late does not lower the rate.
const TIMER_SLACK: Duration = Duration::from_millis(2);
const MIN_PAUSE: Duration = Duration::from_millis(50);
/// With the slow start after it, short enough to be over within a second of a recovery.
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// Until a limit is found, a throttle holds up new calls for this long, and the time that one takes
/// to come back.
const EVIDENCE_LASTS: Duration = Duration::from_millis(700);
/// Under a low ceiling, a pause may last for as long as it takes to allow so many calls.
const CEILING_PAUSE: f64 = 6.0;
/// A reset is often rounded up to this, and then shows no rate.
const RESET_STEP: Duration = Duration::from_secs(1);
/// The longest that a window is thought to last on the word of one cycle.
const MAX_UNSURE_WINDOW: Duration = Duration::from_secs(1);
const MAX_GAP: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Pace {
    pub unit: Unit,
    /// Units a second.
    pub rate: f64,
    growth: Growth,
    /// The earliest time for the next send, and when the last call that had to wait could go.
    next: Instant,
    held_until: Instant,
    /// When the last throttle came that was not put down to chance.
    slowed_at: Instant,
    /// The time from a send to its throttle.
    feedback: Duration,
    /// The throttle that began this cycle, and the first send since the last throttle.
    cut: Sent,
    resumed: Option<Sent>,
    /// The last pause and the probes that were throttled, since anything was accepted.
    stall: Option<(Duration, u32)>,
    cycles: Cycles,
    /// An accepted send, and what was left of the limit after it.
    reading: Option<(Sent, f64)>,
    /// The share of sends that were throttled before the pace began.
    noise: f64,
    pub cap: Option<FlightCap>,
    /// As the latest throttle reported it.
    pub ceiling: Option<Ceiling>,
    /// Another replica is pacing the same scope.
    is_shared: bool,
}

/// The most that a spent limit can allow, if it takes until its reset to be full again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ceiling {
    rate: f64,
    reset: Duration,
    /// It is the limit of all the paced calls, and not of one credential or endpoint among them.
    is_own: bool,
}

impl Ceiling {
    pub fn of(spent: &Allowance, is_own: bool) -> Option<Self> {
        let reset = spent.reset.filter(|&reset| reset > RESET_STEP)?;
        let rate = spent.limit.filter(|&limit| limit > 0)? as f64 / reset.as_secs_f64();
        Some(Self { rate, reset, is_own })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Growth {
    SlowStart,
    /// After so many sends, each counted as a fraction if feedback lags behind them.
    Creeping(f64),
    /// Slowing down did not lessen the throttles, so the pace only rises.
    GivenUp,
}

/// What the cycles so far have shown.
#[derive(Debug, Default)]
struct Cycles {
    last_rate: f64,
    /// The highest rate that the provider was seen to keep up.
    best_rate: f64,
    /// How long the last one took, and whether its rate agreed with the one before.
    span: Duration,
    is_confirmed: bool,
    short_in_a_row: u32,
    /// The current one spans a stall that looked like an outage.
    has_outage: bool,
}

impl Pace {
    /// Begins at `rate`, or else low, after the throttle of `sent`.
    pub fn new(now: Instant, sent: Sent, unit: Unit, rate: Option<f64>, noise: f64) -> Self {
        let rate = rate.filter(|&rate| rate >= MIN_SURE_RATE);
        let known = rate.unwrap_or(0.0);
        Self {
            unit,
            rate: rate.unwrap_or(FIRST_RATE * sent.cost.measured_in(unit).max(1) as f64),
            growth: rate.map_or(Growth::SlowStart, |_| Growth::Creeping(HEAD_START)),
            next: now + MIN_PAUSE,
            held_until: now + MIN_PAUSE,
            slowed_at: now,
            feedback: now - sent.at,
            cut: sent,
            resumed: None,
            stall: Some((MIN_PAUSE, 0)),
            cycles: Cycles { last_rate: known, best_rate: known, ..Cycles::default() },
            reading: None,
            noise,
            cap: None,
            ceiling: None,
            is_shared: false,
        }
    }

    /// Begins at the ceiling instead, if that is so low that finding it would cost many throttles.
    pub fn under(mut self, now: Instant, ceiling: Option<Ceiling>) -> Self {
        let max_low = MIN_SURE_RATE * self.cut.cost.measured_in(self.unit).max(1) as f64;
        if let Some(Ceiling { rate, .. }) = ceiling.filter(|it| it.is_own && it.rate < max_low) {
            (self.rate, self.growth) = (rate, Growth::Creeping(HEAD_START));
            self.next = now + self.gap(self.cut.cost);
            self.held_until = self.next;
        }
        Self { ceiling, ..self }
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    pub fn is_stalled(&self) -> bool {
        self.stall.is_some() && self.resumed.is_none()
    }

    pub fn has_given_up(&self) -> bool {
        self.growth == Growth::GivenUp
    }

    /// Whether calls that have not been throttled must keep to it.
    pub fn binds_new_calls(&self, now: Instant) -> bool {
        self.has_found_limit()
            || now < self.slowed_at + self.feedback + EVIDENCE_LASTS
            || self.is_stalled() && now < self.next
    }

    pub fn has_found_limit(&self) -> bool {
        matches!(self.growth, Growth::Creeping(_))
    }

    /// Whether the rate is known well enough to refuse a call by it.
    pub fn is_measured(&self) -> bool {
        self.cycles.is_confirmed && self.cycles.short_in_a_row == 0 && self.has_found_limit()
    }

    /// True once it has held no call for a while.
    pub fn is_idle(&self, now: Instant) -> bool {
        let patience = IDLE.max(8 * self.gap(self.cut.cost));
        now > self.held_until.max(self.next) + IDLE
            || now >= self.next.max(self.held_until + patience)
    }

    /// Joins another replica's pause.
    pub fn join(&mut self, until: Instant) {
        self.is_shared = true;
        self.next = self.next.max(until);
        (self.held_until, self.slowed_at) = (self.next, until);
    }

    pub fn check(&mut self, now: Instant, in_flight: u32) -> Result<(), Blocked> {
        if now >= self.next {
            let Some(until) = self.cap.as_mut().and_then(|cap| cap.blocks(now, in_flight)) else {
                return Ok(());
            };
            (self.next, self.held_until) = (now, until);
        } else {
            self.held_until = self.next;
        }
        Err(Blocked::Until(self.held_until))
    }

    pub fn charge(&mut self, sent: Sent) {
        // A probe's throttle must have time to come back.
        let least = if self.is_stalled() { self.feedback * 3 / 2 } else { Duration::ZERO };
        let gap = self.gap(sent.cost).max(least);
        self.resumed.get_or_insert(sent);
        self.next = self.next.max(sent.at.checked_sub(TIMER_SLACK).unwrap_or(sent.at)) + gap;
        self.cap.iter_mut().for_each(|cap| cap.charge(sent));

        // Sends that come faster than feedback each count as a part of one.
        let step = |least: Duration| {
            gap.div_duration_f64((self.feedback / 2).clamp(least, MAX_TICK)).min(1.0)
        };
        let growth = match &mut self.growth {
            Growth::Creeping(sends) => {
                *sends += step(CREEP_TICK);
                step(CREEP_TICK) * (CREEP * *sends).min(MAX_CREEP)
            }
            _ => step(SLOW_START_TICK) * SLOW_START_GROWTH,
        };
        self.rate = (self.rate * (1.0 + growth)).min(1e12);
    }

    /// `is_doubtful` if it stands alone and reports no spent limit. With no `throttles`, it learns no rate.
    pub fn throttled(
        &mut self,
        now: Instant,
        sent: Sent,
        is_doubtful: bool,
        throttles: Option<&Throttles>,
    ) {
        // Sends from before the last throttle say nothing new.
        let Some(resumed) = self.resumed.filter(|it| it.serial() <= sent.serial()) else { return };
        let calls = sent.serial() - resumed.serial();
        let may_be_chance = is_doubtful && !throttles.is_some_and(|it| it.run_is_rare(resumed));
        if self.growth == Growth::SlowStart && may_be_chance && !self.is_shared && calls > 0 {
            return;
        }
        (self.resumed, self.feedback) = (None, now - sent.at);
        (self.held_until, self.slowed_at) = (now, now);
        if calls == 0
            || throttles.is_some_and(|it| it.accepted(resumed, sent, Unit::Requests) == 0.0)
        {
            return self.pause(now, sent.cost);
        }
        self.stall = None;
        let Some(throttles) = throttles else { return };
        self.cap = FlightCap::after_throttle(self.cap.take(), now, sent, self.cut);
        if self.cap.is_some() {
            (self.cut, self.growth) = (sent, Growth::Creeping(HEAD_START / 2.0));
        } else {
            self.end_cycle(now, sent, calls, throttles);
        }
    }

    /// If it was the probe, the next send is.
    pub fn void(&mut self, sent: Sent) {
        self.resumed.take_if(|probe| probe.serial() == sent.serial());
    }

    /// Follows a limit that the provider reports, so that it need not throttle to show the rate.
    pub fn read(&mut self, sent: Sent, limit: &Allowance, throttles: &Throttles) {
        /// Aims to keep room for so many calls, if the bucket holds well over that, and to get
        /// there within so many.
        const MARGIN: f64 = 4.0;
        const HORIZON: f64 = 30.0;
        let remaining = limit.remaining as f64;
        let (earlier, before) = *self.reading.get_or_insert((sent, remaining));
        let (calls, span) =
            (sent.serial().saturating_sub(earlier.serial()), seconds_between(earlier.at, sent.at));
        if calls < 6 || span < 0.1 || self.has_given_up() {
            return;
        }
        self.reading = Some((sent, remaining));
        let accepted = throttles.accepted(earlier, sent, self.unit);
        let (call, refill) = (accepted / calls as f64, (remaining - before + accepted) / span);
        let full = limit.limit.map_or(f64::INFINITY, |depth| depth as f64 / call - 1.0);
        let spare = (remaining / call - MARGIN.min((full - 1.0) / 2.0)) / HORIZON;
        // A window's jump, a bucket that is full or a count that sticks at zero shows no rate.
        let is_telling = is_within(3.3, refill, self.rate)
            && spare < 3.0
            && remaining.min(before) / call < full
            && remaining.max(before) >= call;
        if is_telling && sent.serial() > self.cut.serial() {
            self.rate += 0.7 * (refill * (1.0 + spare) - self.rate);
            self.growth = Growth::Creeping(0.0);
        }
    }

    /// After a throttled probe: exponential backoff.
    fn pause(&mut self, now: Instant, cost: Cost) {
        let gap = self.gap(cost);
        let (pause, probes) =
            self.stall.map_or((MIN_PAUSE, 1), |(pause, probes)| (2 * pause, probes + 1));
        // Where probes fail by chance, they go more often.
        let most = MAX_PAUSE.mul_f64((1.0 - self.noise).powi(3)).max(MIN_PAUSE);
        let calls = CEILING_PAUSE * cost.measured_in(self.unit) as f64;
        let most = self.ceiling.map_or(most, |it| seconds(calls / it.rate).min(it.reset).max(most));
        let pause = pause.min(most).max(gap);
        (self.stall, self.cap) = (Some((pause, probes)), None);
        // A bucket would have had room by now, and a window would have turned. So this is an
        // outage, and the rate from before it says nothing of the one after.
        let Cycles { span, is_confirmed, .. } = self.cycles;
        let turn = if is_confirmed { 2 * span } else { span.min(MAX_UNSURE_WINDOW) };
        let is_outage = probes >= 3 && now - self.cut.at > turn;
        if is_outage {
            let rate = RESTART_RATE * cost.measured_in(self.unit).max(1) as f64;
            (self.rate, self.growth, self.cycles.has_outage) = (rate, Growth::SlowStart, true);
        }
        self.next = now + if is_outage { pause.min(most) } else { pause };
        self.held_until = self.next;
    }

    fn end_cycle(&mut self, now: Instant, sent: Sent, calls: u64, throttles: &Throttles) {
        let span = seconds_between(self.cut.at, sent.at).max(0.001);
        let measured = throttles.accepted(self.cut, sent, self.unit) / span;
        // The limit lies between what was accepted and what was being sent: a geometric mean.
        let (is_short, sending) = (calls <= SHORT_CYCLE, self.rate.min(4.0 * measured));
        self.rate = (CUT * (measured.min(sending) * sending).sqrt()).max(0.01);
        let had_outage = self.cycles.has_outage;
        self.cut = sent;
        self.cycles = Cycles {
            last_rate: measured,
            best_rate: self.cycles.best_rate.max(measured * (calls - 1) as f64 / calls as f64),
            span: seconds(span),
            is_confirmed: is_within(2.0, measured, self.cycles.last_rate),
            short_in_a_row: if is_short { self.cycles.short_in_a_row + 1 } else { 0 },
            has_outage: false,
        };
        let Cycles { best_rate, short_in_a_row, .. } = self.cycles;
        let leeway = if self.is_shared { SHARED_LEEWAY } else { 1 };
        let is_futile = self.rate * f64::from(leeway) < MIN_OF_BEST * best_rate
            || short_in_a_row >= leeway * MAX_SHORT_CYCLES;
        // Calls differ so much in tokens that their cycles are uneven under a true limit too.
        if is_futile && self.unit != Unit::Tokens {
            (self.rate, self.growth) = (self.rate.max(best_rate).max(FIRST_RATE), Growth::GivenUp);
            return;
        }
        // A low rate takes too long to correct, and two outages in a row look like one window. So
        // two cycles must agree on such a rate, or the ceiling.
        let is_reported =
            self.ceiling.is_some_and(|it| it.is_own && is_within(2.0, it.rate, self.rate));
        let least = MIN_SURE_RATE * sent.cost.measured_in(self.unit).max(1) as f64;
        if (self.rate < least || had_outage) && !self.cycles.is_confirmed && !is_reported {
            (self.rate, self.growth) = (self.rate.max(least), Growth::SlowStart);
            self.next = now + self.gap(sent.cost);
            return;
        }
        // A replica's part grows as soon as another has less to send.
        self.growth = Growth::Creeping(if self.is_shared { 2.0 * HEAD_START } else { 0.0 });
        // The throttled send took nothing, so the next need not wait a whole gap.
        self.next = now + self.gap(sent.cost) / 2;
    }

    fn gap(&self, cost: Cost) -> Duration {
        seconds(cost.measured_in(self.unit) as f64 / self.rate).min(MAX_GAP)
    }
}

fn is_within(factor: f64, a: f64, b: f64) -> bool {
    a < factor * b && b < factor * a
}
