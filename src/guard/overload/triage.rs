//! Which of the waiting calls go, when not all can be answered before their callers leave.

use super::AdaptiveLimit;

/// The line is kept this much shorter than its calls could bear, since it moves unevenly.
const SLACK: f64 = 1.4;
/// An answer is planned to come within this share of the patience, if it is this much slower than
/// the latest.
const MAX_PATIENCE_USED: f64 = 0.95;
const LATENCY_MARGIN: f64 = 1.1;
/// Setting a call aside is a bet that the service stays slow. So the latency counts in full only
/// once so many times the limit have been lost: with no proxy, the service would then be behind too.
const LOST_ROUNDS: f64 = 3.0;
/// However slow the answers are, a call is fresh for this share of the patience. One that is set
/// aside is judged again after as long, since the service may have become quicker.
const FRESH: f64 = 0.1;

/// What becomes of a call that has to wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Triage {
    InTurn,
    /// Its caller would probably leave before the answer. Until it is this old, it goes after all
    /// others, and newest first: adaptive LIFO.
    SetAside(f64),
    Refuse,
}

impl AdaptiveLimit {
    /// For a call that would join the line. `age` is `None` if it has said how long it waits.
    pub fn triage_arrival(&mut self, now: f64, age: Option<f64>, time_left: f64) -> Triage {
        let rate = self.hold.as_ref().map_or(0.0, |hold| hold.throughput);
        if rate == 0.0 {
            return Triage::InTurn;
        }
        let wait = f64::from(self.waiting) / rate;
        if wait > time_left && self.patience.is_lasting() {
            return Triage::Refuse;
        }
        match age.and_then(|age| self.set_aside_until(age, age + wait * SLACK)) {
            Some(_) if self.patience.refuses(now) => Triage::Refuse,
            Some(until) if self.patience.is_unanimous(now) => Triage::SetAside(until),
            _ => Triage::InTurn,
        }
    }

    /// For a call that has been given a place in its turn. If it is too old to be answered in time,
    /// takes the place back, and gives the age until which to set it aside.
    pub fn set_aside_in_turn(&mut self, age: f64) -> Option<f64> {
        self.patience.note_waited(age);
        self.set_aside_until(age, age).inspect(|_| self.give_back())
    }

    pub fn join_line(&mut self, is_set_aside: bool) {
        self.waiting += u32::from(!is_set_aside);
    }

    /// A call drops out when its caller leaves or its time is up.
    pub fn leave_line(&mut self, now: f64, was_set_aside: bool, has_dropped_out: bool) {
        self.waiting -= u32::from(!was_set_aside);
        if has_dropped_out {
            self.patience.note_dropout(now, was_set_aside);
        }
    }

    /// A call that was set aside has reached this age, and its caller is still there.
    pub fn note_waited(&mut self, age: f64) {
        self.patience.note_waited(age);
    }

    fn set_aside_until(&self, age: f64, age_when_sent: f64) -> Option<f64> {
        let (hold, patience) = (self.hold.as_ref()?, self.patience.get()?);
        let margin = LATENCY_MARGIN.min(self.patience.lost / (LOST_ROUNDS * hold.limit));
        let last_start = MAX_PATIENCE_USED * patience - margin * hold.latency;
        let is_stale = age_when_sent > last_start.max(FRESH * patience);
        let outlived = self.patience.outlived_at().filter(|&it| is_stale && age < it)?;
        Some(outlived.min(age + FRESH * patience))
    }
}
