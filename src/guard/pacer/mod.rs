//! Keeps one throttle scope within what its provider will take.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use super::{Allowance, Blocked, Cost, Meter};
use crate::policy::Throttle;

/// The gap between the first two calls after a pause. Each later gap is a tenth shorter.
const FIRST_GAP: Duration = Duration::from_millis(50);
const UNHINTED_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct Pacer {
    paused_until: Option<Instant>,
    release: Option<(Instant, Duration)>,
    in_flight: u32,
}

/// The receipt for one send.
#[derive(Clone, Copy, Debug)]
pub struct Sent(());

/// The limits that a pacer is keeping to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Learned {
    pub requests_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub concurrency: Option<u32>,
}

impl Pacer {
    pub fn answered(&mut self, _now: Instant, _sent: Sent, _allowances: &[Allowance]) {}

    pub fn throttled(
        &mut self,
        now: Instant,
        _sent: Sent,
        hint: Option<Duration>,
        _allowances: &[Allowance],
        policy: &Throttle,
    ) {
        self.pause(now, now + hint.unwrap_or(UNHINTED_PAUSE).min(policy.max_wait));
    }

    pub fn finished(&mut self, _now: Instant, _sent: Sent) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    pub fn pause(&mut self, now: Instant, until: Instant) {
        let until = until.max(self.paused_until.unwrap_or(now));
        self.paused_until = Some(until);
        self.release = Some((until, FIRST_GAP));
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|&until| until > now)
    }

    pub fn learned(&self, _now: Instant) -> Learned {
        Learned::default()
    }
}

impl Meter for Pacer {
    type Receipt = Sent;

    fn take(&mut self, now: Instant, _cost: Cost) -> Result<Sent, Blocked> {
        if let Some((next, gap)) = self.release {
            if now < next {
                return Err(Blocked::Until(next));
            }
            self.release = (gap.as_millis() > 0).then(|| (now + gap, gap.mul_f64(0.9)));
        }
        self.in_flight += 1;
        Ok(Sent(()))
    }

    fn earliest(&self, now: Instant, _queued: Cost) -> Instant {
        self.paused_until(now).unwrap_or(now)
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        self.in_flight == 0 && self.paused_until(now).is_none()
    }
}
