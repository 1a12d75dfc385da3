//! Probes for a rate limit from throttles alone: multiplicative increase, with a plateau near the
//! last estimate, much as in TCP CUBIC.
//!
//! A throttle shows that the provider's bucket was empty, so what it accepted until then gives a
//! lower bound on its rate, the *floor*. Sending resumes just below the floor and speeds up:
//! quickly while successive floors differ, and slowly once they agree, the more so when a throttle
//! costs a long pause. Only sends advance the probe, so idle time never raises the rate.

use std::{f64::consts::LN_2, time::Duration};

use tokio::time::Instant;

use super::{RETENTION, seconds_between};

/// With no floor yet, the rate doubles this often, in seconds.
const MIN_DOUBLING_TIME: f64 = 0.2;
/// The share of the floor at which sending resumes.
const MARGIN: f64 = 0.97;
/// Once floors agree, the plateau lasts about this many pauses.
const PAUSES_PER_PLATEAU: f64 = 8.0;
/// It also lasts for at least this many calls, or `PAUSES_PER_PLATEAU` seconds if that is less.
const CALLS_PER_PLATEAU: f64 = 20.0;
/// The seconds that the gradual release adds to the cost of a pause.
const RELEASE: f64 = 0.1;
/// In seconds. It bounds how long a raised limit goes unnoticed.
const MAX_PLATEAU: f64 = 20.0;
/// Replaces `RETENTION` after a single throttle, which may be chance. It is just long enough for
/// the throttled calls to be retried.
const SHORT_RETENTION: Duration = Duration::from_secs(3);
const MAX_HISTORY: usize = 32;

/// The scope's total at a moment, in the unit of the limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Checkpoint {
    pub at: Instant,
    pub total: f64,
}

/// A throttle, in the unit of the limit.
pub(super) struct Exhaustion {
    pub checkpoint: Checkpoint,
    pub call: f64,
    /// The most that the bucket is thought to hold.
    pub depth: f64,
    /// Seconds until the throttle came back, and until the pause ended.
    pub delay: f64,
    pub pause: f64,
}

#[derive(Debug)]
pub(super) struct RateProbe {
    /// Seconds of sending at full pace since the rate was last set.
    progress: f64,
    /// The seconds for which the rate barely rises, and the doubling time that it then tends to.
    plateau: f64,
    doubling: f64,
    floor: f64,
    /// The floors in a row that agreed with the one before.
    agreed: u32,
    depth: f64,
    /// In seconds: the last pause, and the window's length if the limit seems to be a fixed window.
    last_pause: f64,
    window: Option<f64>,
    last_exhausted: Option<Checkpoint>,
    /// Where the run of accepted calls that ended there began.
    run_began: Option<Checkpoint>,
    /// The rate that the last throttle led to.
    resumed_at: f64,
    /// A sample of the sends since the last throttle: all of the latest, and fewer of the older
    /// ones.
    history: Vec<Checkpoint>,
    last_needed: Instant,
}

impl RateProbe {
    pub fn new(now: Instant) -> Self {
        Self {
            progress: 0.0,
            plateau: 0.0,
            doubling: MIN_DOUBLING_TIME,
            floor: 0.0,
            agreed: 0,
            depth: f64::INFINITY,
            last_pause: 0.0,
            window: None,
            last_exhausted: None,
            run_began: None,
            resumed_at: 0.0,
            history: Vec::new(),
            last_needed: now,
        }
    }

    pub fn needed(&mut self, until: Instant) {
        self.last_needed = self.last_needed.max(until);
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now.duration_since(self.last_needed)
            > if self.floor > 0.0 { RETENTION } else { SHORT_RETENTION }
    }

    /// The headers have just shown the rate, so restart the plateau at it.
    pub fn confirm(&mut self) {
        self.progress = 0.0;
        self.plateau = self.plateau.max(2.0);
        self.doubling = self.doubling.max(1.0);
    }

    /// Notes a send, and returns the rate for the next.
    pub fn advance(&mut self, checkpoint: Checkpoint, call: f64, rate: f64) -> f64 {
        self.record(checkpoint);
        let step = call / rate;
        self.progress += step;
        let doublings_per_second = if self.progress < self.plateau {
            -2.0 * MARGIN.log2() / self.plateau
        } else if self.plateau > 0.0 {
            let past = (self.progress - self.plateau) / self.doubling;
            (0.1 + past / 2.0).min(2.0) / self.doubling
        } else {
            1.0 / self.doubling
        };
        // A large step would leave the next floor far below the limit.
        let max_growth = if self.last_exhausted.is_some() { 1.35 } else { 2.0 };
        rate * (1.0 + step * doublings_per_second * LN_2).min(max_growth)
    }

    /// Records a throttle that came at `rate`, and returns the rate to resume at.
    pub fn on_exhausted(&mut self, exhaustion: &Exhaustion, rate: f64) -> f64 {
        self.depth = self.depth.min(exhaustion.depth.max(exhaustion.call));
        match self.last_exhausted {
            None => self.begin(exhaustion, rate),
            Some(last) if exhaustion.checkpoint.total <= last.total => {
                self.still_exhausted(last, exhaustion, rate)
            }
            Some(last) => self.settle(last, exhaustion, rate),
        }
        self.last_pause = exhaustion.pause;
        self.history.clear();
        self.progress = 0.0;
        self.doubling = MIN_DOUBLING_TIME.max(2.0 * exhaustion.delay).max(self.plateau / 4.0);
        self.resumed_at
    }

    fn begin(&mut self, exhaustion: &Exhaustion, rate: f64) {
        let floor = self.floor_from_full(exhaustion.checkpoint);
        self.resumed_at = if floor > 0.0 { floor.min(rate) } else { rate };
        self.last_exhausted = Some(exhaustion.checkpoint);
        self.run_began = Some(Checkpoint {
            total: exhaustion.checkpoint.total - self.depth,
            ..exhaustion.checkpoint
        });
    }

    /// Nothing has been accepted since `last`, so the run before it is averaged over a longer time.
    fn still_exhausted(&mut self, last: Checkpoint, exhaustion: &Exhaustion, rate: f64) {
        let spread =
            self.run_began.map_or(rate, |began| began.rate_until(exhaustion.checkpoint, 0.0));
        self.resumed_at = rate.min(spread);
        let spell = seconds_between(last.at, exhaustion.checkpoint.at) + exhaustion.pause;
        self.plateau = self.plateau.max(PAUSES_PER_PLATEAU / 2.0 * spell.min(1.0));
    }

    fn settle(&mut self, last: Checkpoint, exhaustion: &Exhaustion, rate: f64) {
        let accepted = exhaustion.checkpoint.total - last.total;
        let span = seconds_between(last.at, exhaustion.checkpoint.at) + 0.001;
        // The bucket may have overflowed during the pause, so only half of the pause counts.
        let from_empty = accepted / (span - exhaustion.pause.min(span) / 2.0);
        let from_full = self.floor_from_full(exhaustion.checkpoint);
        let is_tight = from_full >= accepted / span;
        let mut floor = from_empty.max(from_full);
        if !is_tight && self.plateau > 0.0 && self.progress > self.plateau {
            // The plateau held, so the limit lies between it and here.
            floor = floor.max(self.resumed_at * (rate / self.resumed_at).powf(0.2));
        }
        if let Some(window_rate) = self.window_rate(accepted, span, exhaustion, rate) {
            (floor, self.floor, self.agreed) = (window_rate, window_rate, 2);
        }
        self.agreed =
            if (floor / self.floor - 1.0).abs() < 0.2 { self.agreed.min(2) + 1 } else { 0 };
        self.floor = floor;
        self.resumed_at = floor.min(rate) * MARGIN;
        self.last_exhausted = Some(exhaustion.checkpoint);
        if accepted >= 4.0 * exhaustion.call {
            self.run_began = Some(last);
        }

        let says_little = accepted <= self.depth && accepted < 4.0 * exhaustion.call;
        let trust = match self.agreed {
            0 | 1 if says_little => 0.0,
            0 if is_tight => 0.75,
            0 => 0.25,
            1 if !is_tight => 0.5,
            _ => 1.0,
        };
        let calls = CALLS_PER_PLATEAU * exhaustion.call / self.resumed_at;
        let pauses = PAUSES_PER_PLATEAU * (exhaustion.pause + RELEASE);
        self.plateau = trust * pauses.max(calls.min(PAUSES_PER_PLATEAU)).min(MAX_PLATEAU);
    }

    /// Detects a fixed window, and returns its average rate. A run of exactly one or two depths,
    /// however long it took, was refilled only during the pause. The pause is then the window's
    /// length.
    fn window_rate(
        &mut self,
        accepted: f64,
        span: f64,
        exhaustion: &Exhaustion,
        rate: f64,
    ) -> Option<f64> {
        let running = (span - self.last_pause).max(0.001);
        let is_whole = |depths: f64| (accepted / depths - self.depth).abs() <= 0.02 * self.depth;
        let window = self.last_pause.max(exhaustion.pause);
        if (is_whole(1.0) || is_whole(2.0)) && self.depth >= 3.0 * exhaustion.call && window >= 1.0
        {
            let longer = self.window.map_or(window, |known| known.max(window));
            self.window = Some(longer);
        }
        let average = self.depth / self.window?;
        let still_fits = rate >= average && accepted <= average * running + 2.0 * self.depth;
        self.window = self.window.filter(|_| still_fits);
        still_fits.then_some(average)
    }

    fn record(&mut self, checkpoint: Checkpoint) {
        if self.history.len() == MAX_HISTORY {
            // Drop the sample whose neighbours are closest together, relative to its age.
            let worth = |index: usize| {
                let (before, after) =
                    (self.history[index - 1].total, self.history[index + 1].total);
                (after - before) / (checkpoint.total - before)
            };
            let least = (1..MAX_HISTORY - 1).min_by(|&a, &b| worth(a).total_cmp(&worth(b)));
            self.history.remove(least.unwrap_or(0));
        }
        self.history.push(checkpoint);
    }

    /// The lowest rate at which a bucket could have supplied the sends since the last throttle,
    /// even if it was full when any one of them went.
    fn floor_from_full(&self, exhaustion: Checkpoint) -> f64 {
        let accepted =
            &self.history[..self.history.partition_point(|send| send.total < exhaustion.total)];
        let Some(last) = accepted.last() else { return 0.0 };
        let end = Checkpoint { at: last.at, total: exhaustion.total };
        accepted.iter().map(|send| send.rate_until(end, self.depth)).fold(0.0, f64::max)
    }
}

impl Checkpoint {
    fn rate_until(self, end: Self, stored: f64) -> f64 {
        (end.total - self.total - stored) / (seconds_between(self.at, end.at) + 0.001)
    }
}
