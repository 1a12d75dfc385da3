//! Steers the limit by delay-based congestion control: slow start while answers are quick, gentle
//! growth while they are not, and a halving when a queue stands. Each halving is a trial, and is
//! undone if throughput falls with it. A queue of abandoned calls is first drained, as in BBR's
//! ProbeRTT.

use std::collections::VecDeque;

use super::{
    AdaptiveLimit, Flight,
    detector::Detector,
    window::{MIN_SAMPLES, Sample, Window},
};

const MIN_LIMIT: f64 = 4.0;
/// The limit is halved when latency is so many times that of a slow call, or this share of the
/// callers' patience.
const CEILING: f64 = 1.5;
const MAX_PATIENCE_USED: f64 = 0.6;
/// An answer is quick in this share of the time of a slow call.
const QUICK: f64 = 0.6;
/// What a quick answer adds to the limit, and any other.
const FAST_GROWTH: f64 = 2.0;
const GENTLE_GROWTH: f64 = 0.15;
/// An answer in this share of the time that calls were lost in shows that their queue is gone.
const DRAINED: f64 = 0.8;
/// A trial takes so many rounds of the limit, since the quicker calls of a round end first.
const TRIAL_ROUNDS: f64 = 1.5;
/// It fails if it takes so many times as long as it should.
const TRIAL_OVERRUN: f64 = 1.5;
/// The limit is lifted when it has held no call for so many latencies.
const IDLE_LATENCIES: f64 = 10.0;
/// After holding back did not help, it is not tried for so many latencies, doubled each time.
const REST_LATENCIES: f64 = 8.0;
/// A line is released at so many times the throughput at first. Each gap is this much of the last.
const RELEASE_SPEED: f64 = 30.0;
const RELEASE_DECAY: f64 = 0.995;
const MAX_DOUBLINGS: i32 = 6;
const EWMA_WEIGHT: f64 = 0.25;

#[derive(Debug)]
pub struct Hold {
    pub limit: f64,
    phase: Phase,
    /// Sends from before this say nothing about the phase.
    since: f64,
    last_held: f64,
    /// Sends that were given up keep their places, since the service is probably still at work on
    /// them. For each, when it was sent and when its answer was due.
    abandoned: VecDeque<(f64, f64)>,
    /// Calls a second. Zero until holding back has been seen to work.
    pub throughput: f64,
    /// An EWMA of what the latest answers took.
    pub latency: f64,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// Only probes go, until some call is answered. Calls were being lost after `stuck`.
    Draining {
        stuck: f64,
        next_probe: f64,
        ends: f64,
    },
    /// The queue seems to be gone. If so, calls now take far less than `stuck`.
    Restarting {
        stuck: f64,
    },
    /// The limit has been halved, and the throughput must hold.
    Trial {
        before: Window,
        ends: f64,
    },
    Growing,
    /// Holding back did not help. The line goes fast, but one by one, so that it arrives in order.
    Releasing {
        next: f64,
        gap: f64,
    },
}

impl AdaptiveLimit {
    pub(super) fn check_limit(&mut self, now: f64) -> Result<(), f64> {
        self.expire(now);
        let Some(hold) = &mut self.hold else { return Ok(()) };
        while hold.abandoned.pop_front_if(|&mut (_, due)| due <= now).is_some() {}
        let in_flight = f64::from(self.in_flight + hold.abandoned());
        if in_flight + 2.0 > hold.limit || matches!(hold.phase, Phase::Draining { .. }) {
            hold.last_held = now;
        }
        let ends = hold.ends(&self.detector);
        match &mut hold.phase {
            Phase::Draining { next_probe, .. } if now < *next_probe => Err(next_probe.min(ends)),
            Phase::Draining { next_probe, .. } => {
                *next_probe = now + self.detector.slow_after() / 2.0;
                Ok(())
            }
            Phase::Releasing { next, .. } if now < *next => Err(*next),
            Phase::Releasing { next, gap } => {
                (*next, *gap) = (*next + *gap, *gap * RELEASE_DECAY);
                Ok(())
            }
            _ if in_flight + 1.0 > hold.limit => {
                Err(hold.abandoned.front().map_or(ends, |&(_, due)| due.min(ends)))
            }
            _ => Ok(()),
        }
    }

    fn expire(&mut self, now: f64) {
        let Some(hold) = &self.hold else { return };
        match hold.phase {
            Phase::Releasing { .. } if self.waiting == 0 => self.lift(now),
            _ if now < hold.ends(&self.detector) => {}
            Phase::Draining { stuck, ends, .. } if now >= ends => self.give_up(now, stuck),
            Phase::Trial { before, ends, .. } if now >= ends => self.undo(now, &before),
            _ => self.lift(now),
        }
    }

    pub(super) fn start_holding(&mut self, now: f64, before: Window) {
        self.hold = Some(Hold::new(now, self.in_flight.into(), before.latency()));
        self.halve(now, before);
    }

    pub(super) fn steer(&mut self, now: f64, flight: Flight, mut sample: Sample) {
        let Some(hold) = &mut self.hold else { return };
        match hold.phase {
            Phase::Releasing { .. } => return self.expire(now),
            Phase::Draining { stuck, .. }
                if !sample.is_lost && sample.latency < DRAINED * stuck =>
            {
                return self.enter(now, Phase::Restarting { stuck });
            }
            Phase::Trial { .. } | Phase::Growing if sample.is_lost => {
                sample.latency = sample.latency.max(hold.abandon(now, flight));
                sample.is_slow = sample.latency > self.detector.slow_after();
            }
            // The queue has passed all that were sent before this one.
            _ => {
                while hold.abandoned.pop_front_if(|&mut (sent, _)| sent <= flight.sent).is_some() {}
            }
        }
        if flight.sent >= hold.since && sample.is_telling() {
            self.window.add(sample);
            hold.grow(sample, self.in_flight, &self.detector);
            self.advance(now, sample);
        }
    }

    fn advance(&mut self, now: f64, Sample { latency, is_lost, .. }: Sample) {
        let (Some(hold), window) = (&mut self.hold, self.window) else { return };
        let is_full = window.count >= window.concurrency() && window.is_full(now);
        let has_evidence = window.count >= MIN_SAMPLES / 2.0;
        match &mut hold.phase {
            Phase::Draining { .. } if is_lost => {}
            // If it was behind a queue, so are the later probes, and they are about to be answered.
            Phase::Draining { ends, .. } => *ends = ends.min(now + latency / 2.0),
            &mut Phase::Restarting { stuck }
                if has_evidence && window.latency() > MAX_PATIENCE_USED * stuck =>
            {
                self.give_up(now, stuck);
            }
            Phase::Trial { .. } | Phase::Growing if has_evidence && window.is_wasted() => {
                match self.patience.get().unwrap_or(window.latency()) {
                    stuck if window.latency() > MAX_PATIENCE_USED * stuck => self.drain(now, stuck),
                    // They had spent their time in the line, so the service's queue is not to blame.
                    _ => self.enter(now, Phase::Growing),
                }
            }
            &mut Phase::Trial { before, .. } if has_evidence && window.is_slower_than(&before) => {
                self.undo(now, &before);
            }
            Phase::Trial { .. } if window.count < TRIAL_ROUNDS * window.concurrency() => {}
            _ if is_full => {
                (hold.throughput, hold.phase) = (window.throughput(), Phase::Growing);
                (self.window, self.failed_trials) = (Window::starting(now), 0);
                let patience = self.patience.get().unwrap_or(f64::INFINITY);
                let ceiling =
                    (CEILING * self.detector.slow_after()).min(MAX_PATIENCE_USED * patience);
                if window.is_queued() && window.latency() > ceiling {
                    self.halve(now, window);
                }
            }
            _ => {}
        }
    }

    fn halve(&mut self, now: f64, before: Window) {
        let Some(hold) = self.hold.as_mut().filter(|hold| hold.limit >= 2.0 * MIN_LIMIT) else {
            return;
        };
        hold.limit /= 2.0;
        hold.latency = hold.limit / before.throughput();
        let sends = f64::from(self.in_flight) + (1.0 + TRIAL_ROUNDS) * hold.limit + MIN_SAMPLES;
        let ends = now + TRIAL_OVERRUN * sends / before.throughput();
        self.enter(now, Phase::Trial { before, ends });
    }

    pub(super) fn drain(&mut self, now: f64, stuck: f64) {
        let usual = self.detector.usual_rate * CEILING * self.detector.slow_after();
        let limit = self.hold.as_ref().map_or(usual, |hold| usual.min(hold.limit / 2.0));
        self.hold = Some(Hold::new(now, limit.max(MIN_LIMIT), stuck));
        self.enter(now, Phase::Draining { stuck, next_probe: now, ends: f64::INFINITY });
    }

    /// Throughput fell with the limit, so the latency was the service's own.
    fn undo(&mut self, now: f64, before: &Window) {
        match &mut self.hold {
            Some(hold) if hold.throughput > 0.0 && self.patience.get().is_some() => {
                hold.limit *= 2.0;
                self.detector.base = (self.detector.base * 2.0).min(before.latency());
                self.enter(now, Phase::Growing);
            }
            _ => self.give_up(now, before.latency()),
        }
    }

    fn give_up(&mut self, now: f64, latency: f64) {
        self.rests_until = now + latency * REST_LATENCIES * 2_f64.powi(self.failed_trials);
        self.failed_trials = MAX_DOUBLINGS.min(self.failed_trials + 1);
        let Some(hold) = &mut self.hold else { return };
        let gap = hold.latency / hold.limit / RELEASE_SPEED;
        // With no throughput to go by, triage sets no call aside while the line empties.
        (hold.phase, hold.throughput) = (Phase::Releasing { next: now, gap }, 0.0);
        self.expire(now);
    }

    fn lift(&mut self, now: f64) {
        (self.hold, self.window) = (None, Window::starting(now));
        self.detector.forget_rise();
    }

    fn enter(&mut self, now: f64, phase: Phase) {
        if let Some(hold) = &mut self.hold {
            (hold.phase, hold.since, self.window) = (phase, now, Window::starting(now));
        }
    }
}

impl Hold {
    fn new(now: f64, limit: f64, latency: f64) -> Self {
        Self {
            limit,
            phase: Phase::Growing,
            since: now,
            last_held: now,
            abandoned: VecDeque::new(),
            throughput: 0.0,
            latency,
        }
    }

    pub fn limit(&self) -> u32 {
        if matches!(self.phase, Phase::Draining { .. }) { 1 } else { self.limit as u32 }
    }

    pub fn abandoned(&self) -> u32 {
        self.abandoned.len() as u32
    }

    /// Gives the latency that the send would have had.
    fn abandon(&mut self, now: f64, Flight { sent, in_flight }: Flight) -> f64 {
        let latency = self.latency * f64::from(in_flight) / self.limit;
        // The other places go to new calls, whose answers show whether the service has recovered.
        if sent + latency > now && f64::from(self.abandoned()) < self.limit / 2.0 {
            self.abandoned.push_back((sent, sent + latency));
        }
        latency
    }

    /// For a probe that was not sent after all.
    pub fn probe_again(&mut self) {
        if let Phase::Draining { next_probe, .. } = &mut self.phase {
            *next_probe = 0.0;
        }
    }

    fn grow(&mut self, sample: Sample, in_flight: u32, detector: &Detector) {
        let rise = sample.latency - self.latency;
        self.latency += EWMA_WEIGHT * if sample.is_lost { rise.max(0.0) } else { rise };
        if !sample.is_lost && f64::from(in_flight) >= self.limit / 2.0 {
            self.limit += match self.phase {
                _ if sample.latency < QUICK * detector.slow_after() => FAST_GROWTH,
                Phase::Growing => GENTLE_GROWTH,
                _ => 0.0,
            };
        }
    }

    /// When the phase ends, if no answer ends it.
    pub fn ends(&self, detector: &Detector) -> f64 {
        let idle = self.last_held + IDLE_LATENCIES * self.latency.max(detector.slow_after());
        match self.phase {
            Phase::Draining { ends, .. } | Phase::Trial { ends, .. } => ends.min(idle),
            _ => idle,
        }
    }
}
