//! Tells a queue in the service from a service that is slow for its own reasons, without holding
//! any call back.

use super::window::Window;

/// A call is slow when it takes so many times the base latency, and at least `MIN_DELAY` more.
const SLOW: f64 = 2.0;
const MIN_DELAY: f64 = 0.05;
/// With fewer calls in flight, there is no queue worth moving.
const MIN_IN_FLIGHT: f64 = 12.0;
/// Two windows are compared once the calls in flight have grown by this factor between them.
const GROWTH: f64 = 1.5;
/// Throughput that grows by more with them has not reached its limit: the least where latencies
/// are even, and the most where chance could explain it.
const MIN_GAIN: f64 = 1.01;
const MAX_GAIN: f64 = 1.08;
/// A surge is a load of so many times what the service answers.
const SURGE: f64 = 1.35;
/// In standard deviations of a Poisson count.
const CHANCE: f64 = 3.5;
/// Calls in one queue wait alike, so the variation of their latencies falls to this share of the
/// usual, within these bounds. A service that slows down stretches all calls, and keeps it.
const ALIKE: f64 = 0.5;
const MIN_VARIATION: f64 = 0.1;
const MAX_VARIATION: f64 = 0.35;
const NEARLY_ALL: f64 = 0.87;
/// The base latency rises over about this many seconds, so that a slowly growing queue stands out.
const BASE_MEMORY: f64 = 120.0;
const MAX_DRIFT_IN_A_RISE: f64 = 0.002;
const EWMA_WEIGHT: f64 = 0.125;
/// The usual rate is known after so many windows.
const MIN_WINDOWS: f64 = 4.0;

#[derive(Debug, Default)]
pub struct Detector {
    /// The mean latency with no queue. Zero until the first window is full.
    pub base: f64,
    /// Answers a second, while there was no queue.
    pub usual_rate: f64,
    usual_concurrency: f64,
    usual_variation: f64,
    windows: f64,
    rise: Option<Rise>,
}

/// A spell in which nearly every call is slow.
#[derive(Debug)]
struct Rise {
    first: Window,
    /// Since the end of `first`.
    since: f64,
    finished: f64,
    sent: f64,
    is_saturated: bool,
    /// In the last window. One alone may be chance.
    is_collapsing: bool,
}

pub enum Finding {
    /// The load has risen past what the service answers.
    Surge,
    /// Calls are given up in the service's queue, where they still cost it work.
    Collapse,
}

impl Detector {
    pub fn slow_after(&self) -> f64 {
        if self.base == 0.0 { f64::INFINITY } else { (self.base * SLOW).max(self.base + MIN_DELAY) }
    }

    pub fn is_rising(&self) -> bool {
        self.rise.is_some()
    }

    pub fn is_crowded(&self, in_flight: u32) -> bool {
        f64::from(in_flight) >= MIN_IN_FLIGHT.max(GROWTH * self.usual_concurrency)
    }

    pub fn forget_rise(&mut self) {
        self.rise = None;
    }

    pub fn judge(&mut self, now: f64, window: &Window, in_flight: u32) -> Option<Finding> {
        if !window.is_queued() {
            self.note_calm(now, window);
            return None;
        }
        // A service that has become slower for good is not suspect for ever.
        self.base += (window.latency() - self.base) * drift(now, window).min(MAX_DRIFT_IN_A_RISE);
        let is_crowded = self.is_crowded(in_flight);
        let Some(rise) = &mut self.rise else {
            self.rise = Some(Rise::after(now, window));
            return None;
        };
        rise.finished += window.count;
        rise.sent += window.sent;
        if window.is_answered() {
            let gain = window.throughput() / rise.first.throughput();
            let growth = window.concurrency() / rise.first.concurrency();
            rise.is_saturated =
                growth >= GROWTH && gain <= MAX_GAIN.min(MIN_GAIN + window.chance(&rise.first));
            if growth >= GROWTH && !rise.is_saturated {
                // More calls got more answers. A limit may yet lie further up.
                *rise = Rise::after(now, window);
                return None;
            }
        }
        // Long polls are slow and are given up, but there are no more of them than usual.
        if !is_crowded {
            return None;
        }
        // If calls leave as fast as they come, no patient caller is waiting for a slow answer.
        let is_hopeless = window.lost == window.count && window.lost >= NEARLY_ALL * window.sent;
        let goodput = (window.count - window.lost) / (now - window.began);
        let usual = self.usual_rate * (now - rise.since);
        let is_loaded = rise.sent >= (SURGE * usual).max(usual + CHANCE * usual.sqrt());
        let is_failing =
            window.lost >= NEARLY_ALL * window.count && goodput < self.usual_rate / 2.0;
        let is_collapsing = is_hopeless || is_failing && (rise.is_saturated || is_loaded);
        if std::mem::replace(&mut rise.is_collapsing, is_collapsing) && is_collapsing {
            return Some(Finding::Collapse);
        }
        // A service that answers fewer calls than it used to may just have slowed down.
        let is_surge = rise.is_saturated
            && window.is_answered()
            && window.variation()
                <= (ALIKE * self.usual_variation).clamp(MIN_VARIATION, MAX_VARIATION)
            && self.windows >= MIN_WINDOWS
            && is_loaded
            && rise.finished >= usual
            && rise.sent >= SURGE * rise.finished;
        is_surge.then_some(Finding::Surge)
    }

    fn note_calm(&mut self, now: f64, window: &Window) {
        let (span, latency) = (now - window.began, window.latency());
        self.rise = None;
        self.windows += 1.0;
        let weight = (1.0 / self.windows).max(EWMA_WEIGHT);
        let is_trusted = latency < self.base || self.windows <= 2.0;
        self.base += (latency - self.base) * if is_trusted { weight } else { drift(now, window) };
        self.usual_rate += (window.count / span - self.usual_rate) * weight;
        self.usual_concurrency += (window.concurrency() - self.usual_concurrency) * weight;
        self.usual_variation += (window.variation() - self.usual_variation) * weight;
    }
}

impl Rise {
    fn after(now: f64, first: &Window) -> Self {
        Self {
            first: *first,
            since: now,
            finished: 0.0,
            sent: 0.0,
            is_saturated: false,
            is_collapsing: false,
        }
    }
}

/// The weight of a window that is slower than the base.
fn drift(now: f64, window: &Window) -> f64 {
    ((now - window.began) / BASE_MEMORY).min(EWMA_WEIGHT)
}
