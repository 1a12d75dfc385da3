//! Infers from limit headers whether a limit is a token bucket or a fixed window, and its rate.
//!
//! Only `remaining` means the same everywhere. `limit` may be the burst, or the figure for a second
//! or a minute. `reset` may be exact, rounded up, constant, or the time to the next call. So
//! `reset` gives only a first guess, and the measured change in `remaining` overrides it.

use std::time::Duration;

use tokio::time::Instant;

use super::seconds_between;

/// How far the time of a send may be from its arrival, in seconds.
const JITTER: f64 = 0.004;
/// A measurement starts afresh after this many seconds and calls, to follow a limit that moves.
const SPAN: f64 = 0.5;
const SPAN_CALLS: f64 = 16.0;
/// After a throttle that indicates a fixed window, one is presumed for this many windows.
const WINDOWS_PER_REFUSAL: u8 = 10;
const SECOND: Duration = Duration::from_secs(1);

/// The limit headers of one accepted call, in the unit of the limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeaderReading {
    pub sent: Instant,
    /// Seconds from the send to the answer.
    pub age: f64,
    pub call: f64,
    /// Whether `call` is only our estimate of what the provider counted.
    pub is_estimate: bool,
    /// The scope's total, this call included.
    pub total: f64,
    pub remaining: f64,
    /// How far `remaining` may be off because calls overtook each other.
    pub doubt: f64,
    pub reset: Option<Duration>,
}

/// What the readings say of the rate, per second.
pub(super) enum RateEstimate {
    AtLeast(f64),
    /// The limit is nearly spent, and the only evidence is `reset`.
    Guess(f64),
    Known(f64),
}

#[derive(Debug, Default)]
pub(super) struct RefillEstimator {
    /// The most that the limit was seen to hold.
    pub depth: f64,
    last: Option<HeaderReading>,
    /// Where the current measurement began.
    start: Option<HeaderReading>,
    is_measured: bool,
    /// Room was seen to come back bit by bit, which a fixed window never does.
    trickles: bool,
    /// The `reset` when `remaining` last stopped falling.
    reset_at_peak: Option<Duration>,
    /// The longest `reset` with one call's worth used. In a bucket, it grows with the use.
    reset_of_one: Option<Duration>,
    longest_reset: Option<Duration>,
    was_window: bool,
    presumed_windows: u8,
}

impl RefillEstimator {
    pub fn is_measured(&self) -> bool {
        self.is_measured
    }

    /// Forgets the size of a limit that has changed, but not its kind.
    pub fn resize(&mut self) {
        *self = Self { trickles: self.is_continuous(), ..Self::default() };
    }

    pub fn is_continuous(&self) -> bool {
        self.trickles || self.reset_grows()
    }

    /// The length of the window, if nothing will come back before the last reading's `reset`.
    ///
    /// The sign of a window is a `reset` that does not grow as `remaining` falls. One of just a
    /// second is no sign, since it may be rounded up.
    pub fn window(&self) -> Option<Duration> {
        let window = self
            .reset_at_peak
            .filter(|reset_at_peak| !reset_at_peak.is_zero() && !self.is_continuous())?;
        let last = self.last?;
        let is_telling = window != SECOND || self.presumed_windows > 0;
        let has_fallen = self.depth - last.remaining > last.call;
        (is_telling && has_fallen && last.reset <= Some(window)).then_some(window)
    }

    /// Records a throttle. It indicates a fixed window if a bucket would have had room again by
    /// then.
    pub fn refused(&mut self, sent: Instant, total: f64) {
        let Some(last) = self.last.filter(|last| last.remaining < last.call) else { return };
        let promised = self.depth * seconds_between(last.sent, sent) / last.reset_seconds();
        if self.depth >= 3.0 * last.call && promised >= total - last.total + 0.9 * last.call {
            self.presumed_windows = WINDOWS_PER_REFUSAL;
        }
    }

    /// Records the maxima, which do not depend on the order of readings. `held` is this reading's
    /// estimate of `depth`.
    pub fn observe_depth(&mut self, reading: HeaderReading, held: f64) {
        self.depth = self.depth.max(held);
        if self.depth - reading.remaining <= reading.call {
            self.reset_of_one = self.reset_of_one.max(reading.reset);
        }
        self.longest_reset = self.longest_reset.max(reading.reset);
    }

    /// Records the next reading in the order sent. `rate` is the current pace, if calls are paced.
    pub fn read(&mut self, reading: HeaderReading, rate: Option<f64>) -> RateEstimate {
        let HeaderReading { call, remaining, .. } = reading;
        let is_full = remaining + 1.5 * call >= 0.9 * self.depth;
        let is_short = !is_full && remaining < self.depth / 3.0;

        let start = *self.start.get_or_insert(reading);
        let span = seconds_between(start.sent, reading.sent);
        let supplied = remaining - start.remaining + reading.total - start.total;
        let error = call + reading.doubt.max(start.doubt);
        let at_least = (supplied - error) / (span + JITTER);
        // A full bucket discards its refill, which the measurement would miss.
        if is_full || span > SPAN && supplied.abs() > SPAN_CALLS * call {
            self.start = Some(reading);
        }
        let has_held_up = self.note_shape(reading);
        self.trickles |= has_held_up && is_short && supplied >= error;

        let is_telling = self.depth >= 4.0 * call && supplied >= 3.0 * error && span > JITTER;
        if let Some(window) = self.window() {
            self.was_window = true;
            let rate = self.depth / window.max(SECOND).as_secs_f64();
            // A window under a second may be the end of a one-second window, or the time to the
            // next call.
            if window >= SECOND { RateEstimate::Known(rate) } else { RateEstimate::AtLeast(rate) }
        } else if self.trickles && is_short && is_telling {
            self.is_measured = true;
            // A sliding window refills only as fast as calls were sent, so raise the bound by the
            // unused room.
            let spare = (remaining - self.depth / 8.0 - call).max(0.0);
            let at_most =
                (supplied + error) / (span - JITTER) + spare / (2.0 * reading.age).max(1.0);
            RateEstimate::Known(rate.unwrap_or(supplied / span).max(at_least).min(at_most))
        } else if self.is_measured {
            RateEstimate::AtLeast(at_least)
        } else if let Some(estimate) = self.implied_by_reset(reading, at_least, rate) {
            estimate
        } else if is_short || self.depth < 2.0 * call {
            let reset = reading.reset_seconds();
            let reset = if self.reset_grows() { reset } else { reset.max(1.0) };
            RateEstimate::Guess((self.depth - remaining) / reset)
        } else {
            RateEstimate::AtLeast(at_least.max(self.depth / reading.reset_seconds().max(1.0)))
        }
    }

    /// Tracks `remaining`, and returns true if it has not fallen since the last reading.
    fn note_shape(&mut self, reading: HeaderReading) -> bool {
        let before = self.last.replace(reading).map_or(0.0, |last| last.remaining);
        let has_held_up = reading.remaining >= before;
        if has_held_up {
            self.reset_at_peak = reading.reset;
            if before < self.depth / 3.0 {
                self.presumed_windows = self.presumed_windows.saturating_sub(1);
            }
        }
        has_held_up
    }

    fn reset_grows(&self) -> bool {
        self.reset_of_one.is_some_and(|one| self.longest_reset > Some(one.saturating_mul(3)))
    }

    /// The rate of a bucket whose `reset` is the time to refill, allowing for rounding in both.
    fn implied_by_reset(
        &self,
        reading: HeaderReading,
        least: f64,
        rate: Option<f64>,
    ) -> Option<RateEstimate> {
        let (used, reset) = (self.depth - reading.remaining, reading.reset_seconds());
        let is_exact = reset.fract() != 0.0;
        let is_continuous = self.reset_grows() || is_exact && used == reading.call;
        let shortest = if is_exact { reset } else { reset - 1.0 };
        if !is_continuous || self.was_window || reading.is_estimate || shortest <= 0.0 {
            return None;
        }
        let lowest = ((used - reading.call) / reset).max(least);
        let highest = (0.97 * used / shortest).max(lowest);
        Some(match rate {
            _ if lowest > 0.8 * highest => RateEstimate::Known(highest),
            Some(rate) if rate >= highest => RateEstimate::Known(highest),
            Some(_) => RateEstimate::AtLeast(lowest),
            None => RateEstimate::AtLeast(highest),
        })
    }
}

impl HeaderReading {
    /// A second, where the headers do not say.
    fn reset_seconds(&self) -> f64 {
        self.reset.filter(|reset| !reset.is_zero()).unwrap_or(SECOND).as_secs_f64()
    }
}
