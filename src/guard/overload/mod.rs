//! Adaptive concurrency: finds how many calls an overloaded service can take, so that the rest wait
//! in seawall, where a call whose caller has left costs nothing.
//!
//! There is no limit until the [`Detector`] finds a queue in the service. [`hold`] then steers the
//! limit, and [`triage`] orders the calls that wait.
//!
//! A call is in flight until its answer begins. Times are seconds from any fixed moment.

mod detector;
mod hold;
mod patience;
mod slowdowns;
#[cfg(test)]
mod tests;
mod triage;
mod window;

use detector::{Detector, Finding};
use hold::Hold;
use patience::Patience;
pub use slowdowns::Slowdowns;
pub use triage::Triage;
use window::{Sample, Window};

#[derive(Debug, Default)]
pub struct AdaptiveLimit {
    in_flight: u32,
    /// Calls in line that have not been set aside.
    waiting: u32,
    window: Window,
    detector: Detector,
    hold: Option<Hold>,
    patience: Patience,
    failed_trials: i32,
    rests_until: f64,
}

/// One send in flight.
#[derive(Clone, Copy, Debug)]
pub struct Flight {
    pub sent: f64,
    in_flight: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum FlightEnd {
    Answered,
    /// Its caller left, when the call was this old.
    Left(f64),
    TimedOut,
    /// It failed or was not sent, which says nothing about a queue.
    Void,
}

impl AdaptiveLimit {
    /// The error is when to ask again, unless a send ends first.
    pub fn take(&mut self, now: f64) -> Result<Flight, f64> {
        if self.hold.is_some() {
            self.check_limit(now)?;
        }
        self.in_flight += 1;
        self.window.sent += 1.0;
        let in_flight = self.in_flight + self.hold.as_ref().map_or(0, Hold::abandoned);
        // Answers come in bunches, and those in line are about to fill the places that one left.
        let filled = self.limit(now).unwrap_or(0).min(in_flight + self.waiting.saturating_sub(1));
        Ok(Flight { sent: now, in_flight: in_flight.max(filled) })
    }

    /// Takes back a place that its call did not use.
    pub fn give_back(&mut self) {
        self.in_flight -= 1;
        self.hold.iter_mut().for_each(Hold::probe_again);
    }

    /// Says whether the send was slow.
    pub fn finish(&mut self, now: f64, flight: Flight, end: FlightEnd) -> bool {
        self.in_flight -= 1;
        let latency = now - flight.sent;
        let is_slow = latency > self.detector.slow_after();
        let is_lost = match end {
            FlightEnd::Void => return false,
            FlightEnd::Answered => {
                self.patience.note_waited(latency);
                false
            }
            FlightEnd::TimedOut => true,
            FlightEnd::Left(age) => {
                if self.is_suspicious() {
                    self.patience.note_departure(age);
                }
                true
            }
        };
        let sample = Sample { latency, in_flight: flight.in_flight, is_slow, is_lost };
        if self.hold.is_some() {
            self.steer(now, flight, sample);
        } else if sample.is_telling() {
            self.window.add(sample);
            if self.window.is_full(now) {
                self.watch(now);
            }
        }
        is_slow
    }

    /// The calls that may be in flight, while there is a limit.
    pub fn limit(&self, now: f64) -> Option<u32> {
        self.hold.as_ref().filter(|hold| now < hold.ends(&self.detector)).map(Hold::limit)
    }

    /// Whether the service seems to have a queue.
    pub fn is_suspicious(&self) -> bool {
        self.hold.is_some() || self.detector.is_rising()
    }

    /// Whether the send seems to have met no queue.
    pub fn was_calm(&self, flight: Flight) -> bool {
        !self.is_suspicious() && !self.detector.is_crowded(flight.in_flight)
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.waiting == 0
    }

    fn watch(&mut self, now: f64) {
        let window = std::mem::replace(&mut self.window, Window::starting(now));
        match self.detector.judge(now, &window, self.in_flight) {
            _ if now < self.rests_until => {}
            Some(Finding::Surge) => self.start_holding(now, window),
            Some(Finding::Collapse) => self.drain(now, window.latency()),
            None if !self.detector.is_rising() => self.patience = Patience::default(),
            None => {}
        }
    }
}
