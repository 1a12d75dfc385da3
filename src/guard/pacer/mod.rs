//! Keeps one throttle scope within what its provider will take, with nothing configured.
//!
//! A call goes when three things agree:
//! - the [`Pause`] that the last refusal began is over;
//! - every [`Gauge`] has room. There is one for each limit that the provider reports in headers,
//!   and one more while it refuses calls for a rate that it does not report;
//! - the [`Crowd`] in flight is below the number at which refusals keep coming.
//!
//! All of it is guesswork, so every belief is tested again in bounded time and is dropped once
//! it holds nobody back.

mod crowd;
mod gauge;
mod overheard;
mod pause;
mod refill;
mod search;
#[cfg(test)]
mod tests;
mod traffic;
mod trial;

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use self::{
    crowd::Crowd,
    gauge::Gauge,
    pause::{Clues, Pause},
    traffic::{Refusal, Traffic},
    trial::Trial,
};
pub use self::{overheard::ThrottleReport, traffic::Sent};
use super::{Allowance, Blocked, Cost, Meter};
use crate::policy::{Throttle, Unit};

/// How long a lesson is kept after it last held a call back.
const MEMORY: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Pacer {
    traffic: Traffic,
    gauges: Vec<Gauge>,
    /// Boxed, since most scopes are never throttled.
    trouble: Option<Box<Trouble>>,
}

#[derive(Debug)]
struct Trouble {
    pause: Pause,
    crowd: Crowd,
    trial: Trial,
    /// The unreported rate, while the trial has lifted it.
    set_aside: Option<Gauge>,
    /// Judged only when the pause ends, since refusals come back in any order.
    refusal: Option<Refusal>,
}

/// The limits that a pacer is keeping to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Learned {
    pub requests_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub concurrency: Option<u32>,
}

impl Pacer {
    /// Takes in the head of any answer but a throttle.
    pub fn answered(&mut self, now: Instant, sent: Sent, allowances: &[Allowance]) {
        for allowance in allowances {
            let gauge = gauge_for(&mut self.gauges, now, Some(allowance.index), allowance.unit);
            gauge.read(now, sent, &self.traffic, allowance);
        }
    }

    /// Takes in a throttle, and pauses for as long as `hint` asks or `allowances` suggest.
    pub fn throttled(
        &mut self,
        now: Instant,
        sent: Sent,
        hint: Option<Duration>,
        allowances: &[Allowance],
        policy: &Throttle,
    ) {
        self.traffic.refund(sent);
        let (latest, others) = (self.traffic.sends(), self.traffic.in_flight().saturating_sub(1));
        let clues = self.clues(sent, hint, allowances);
        let trouble = self.trouble(now);
        let is_news = trouble.pause.refused(now, sent, clues, policy.max_wait);
        if !policy.learn || !is_news {
            return;
        }
        match &mut trouble.refusal {
            Some(refusal) => refusal.include(sent, others),
            None => trouble.refusal = Some(Refusal::new(now, sent)),
        }
        self.blame_spent(now, sent, latest, allowances);
    }

    /// Marks each reported limit that was too low for the refused call.
    fn blame_spent(&mut self, now: Instant, sent: Sent, latest: u64, allowances: &[Allowance]) {
        for allowance in allowances.iter().filter(|allowance| gauge::explains(allowance, sent)) {
            let gauge = gauge_for(&mut self.gauges, now, Some(allowance.index), allowance.unit);
            gauge.blame(now, latest, allowance);
        }
    }

    /// Must be called once for every receipt, however the call ended.
    pub fn finished(&mut self) {
        self.traffic.finish();
    }

    /// Joins a pause that another replica was asked for.
    pub fn pause(&mut self, now: Instant, until: Instant) {
        if until > now {
            self.trouble(now).pause.extend(until);
        }
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.trouble.as_ref().map(|trouble| trouble.pause.until()).filter(|&until| until > now)
    }

    pub fn learned(&self, now: Instant) -> Learned {
        let pace =
            |unit| self.gauges.iter().filter_map(|gauge| gauge.pace(now, unit)).reduce(f64::min);
        let trouble = self.trouble.as_ref().filter(|trouble| !trouble.is_over(now));
        Learned {
            requests_per_second: pace(Unit::Requests),
            tokens_per_second: pace(Unit::Tokens),
            concurrency: trouble.and_then(|trouble| trouble.crowd.limit()),
        }
    }

    fn clues(&self, sent: Sent, asked: Option<Duration>, allowances: &[Allowance]) -> Clues {
        let spent = allowances.iter().filter(|allowance| allowance.remaining == 0);
        let slowest = spent.max_by_key(|allowance| allowance.reset);
        let refill = slowest.and_then(|allowance| allowance.reset);
        let is_bucket = |spent: &Allowance| {
            self.gauges.iter().any(|it| it.is_for(Some(spent.index), spent.unit) && it.is_bucket())
        };
        Clues {
            asked,
            refill,
            // Windows end on whole seconds.
            trickles: slowest.is_some_and(is_bucket)
                || refill.is_some_and(|it| it.subsec_nanos() > 0),
            gap: self.gauges.iter().map(|gauge| gauge.gap(sent.cost)).max().unwrap_or_default(),
        }
    }

    fn trouble(&mut self, now: Instant) -> &mut Trouble {
        self.trouble.get_or_insert_with(|| {
            Box::new(Trouble {
                pause: Pause::new(now),
                crowd: Crowd::new(now),
                trial: Trial::default(),
                set_aside: None,
                refusal: None,
            })
        })
    }

    /// Decides which limit a refusal came from: one that the headers show to be spent, else the
    /// number in flight, else a rate that nobody reports.
    fn judge(&mut self, now: Instant, refusal: &Refusal, resumed: Instant) {
        if self.gauges.iter().any(Gauge::is_blamed) {
            for gauge in self.gauges.iter_mut().filter(|gauge| gauge.is_blamed()) {
                gauge.ran_dry(refusal, resumed);
            }
        } else if self.trouble(now).crowd.explains(refusal, resumed) {
            self.gauges.retain(Gauge::is_reported);
        } else {
            self.blame_unreported_rate(now, refusal, resumed);
        }
    }

    fn blame_unreported_rate(&mut self, now: Instant, refusal: &Refusal, resumed: Instant) {
        let Some(trouble) = &mut self.trouble else { return };
        trouble.trial.refused(resumed, self.traffic.total().requests);
        self.gauges.extend(trouble.set_aside.take());
        gauge_for(&mut self.gauges, now, None, Unit::Requests).ran_dry(refusal, resumed);
        if trouble.trial.has_lifted_pace() {
            trouble.set_aside = self.gauges.extract_if(.., |gauge| !gauge.is_reported()).next();
        }
    }

    fn pass_trouble(&mut self, now: Instant) -> Result<(), Blocked> {
        let Some(trouble) = &mut self.trouble else { return Ok(()) };
        if trouble.is_over(now) {
            self.trouble = None;
            return Ok(());
        }
        trouble.pause.check(now)?;
        let resumed = trouble.pause.until();
        if let Some(mut refusal) = trouble.refusal.take() {
            refusal.settle(self.traffic.total());
            self.judge(now, &refusal, resumed);
        }
        let in_flight = self.traffic.in_flight();
        self.trouble(now).crowd.check(now, in_flight)
    }
}

impl Trouble {
    fn is_over(&self, now: Instant) -> bool {
        now.duration_since(self.pause.until().max(self.crowd.last_needed())) > MEMORY
    }
}

impl Meter for Pacer {
    type Receipt = Sent;

    fn take(&mut self, now: Instant, cost: Cost) -> Result<Sent, Blocked> {
        self.pass_trouble(now)?;
        self.gauges.retain_mut(|gauge| gauge.is_kept(now));
        if let Some(at) = self.gauges.iter_mut().filter_map(|gauge| gauge.check(now, cost)).max() {
            return Err(Blocked::Until(at));
        }
        let sent = self.traffic.send(now, cost);
        self.gauges.iter_mut().for_each(|gauge| gauge.charge(sent));
        if let Some(trouble) = &mut self.trouble {
            trouble.pause.release(sent);
            trouble.crowd.admit(sent);
        }
        Ok(sent)
    }

    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let start = self.paused_until(now).unwrap_or(now);
        self.gauges.iter().map(|gauge| gauge.earliest(now, queued)).fold(start, Instant::max)
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        self.traffic.in_flight() == 0
            && self.trouble.as_ref().is_none_or(|trouble| trouble.is_over(now))
            && self.gauges.iter().all(|gauge| gauge.is_at_rest(now))
    }
}

fn gauge_for(
    gauges: &mut Vec<Gauge>,
    now: Instant,
    header: Option<usize>,
    unit: Unit,
) -> &mut Gauge {
    let position =
        gauges.iter().position(|gauge| gauge.is_for(header, unit)).unwrap_or_else(|| {
            gauges.reserve_exact(1);
            gauges.push(Gauge::new(now, header, unit));
            gauges.len() - 1
        });
    &mut gauges[position]
}

pub fn seconds_between(earlier: Instant, later: Instant) -> f64 {
    later.duration_since(earlier).as_secs_f64()
}

/// A computed wait as a duration. An absurd one comes out as a day, which any instant can add.
pub fn seconds(seconds: f64) -> Duration {
    const DAY: Duration = Duration::from_hours(24);
    Duration::try_from_secs_f64(seconds.max(0.0)).map_or(DAY, |wait| wait.min(DAY))
}
