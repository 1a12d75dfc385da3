//! Adaptive rate limiting: keeps one throttle scope within the provider's limits, with nothing
//! configured.
//!
//! A call goes when all three of these admit it:
//! - the [`SharedPause`] that the last throttle began is over;
//! - every [`BucketEstimate`] has room. There is one for each limit that the provider reports in
//!   headers, and one more while it throttles at a rate that it does not report;
//! - the calls in flight are below the cap of the [`ConcurrencyEstimator`].
//!
//! These are all estimates, so each is probed again in bounded time, and is dropped once it delays
//! no call.

mod bucket;
mod concurrency;
mod pause;
mod peer;
mod probe;
mod refill;
mod sends;
#[cfg(test)]
mod tests;
mod trial;

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use self::{
    bucket::BucketEstimate,
    concurrency::ConcurrencyEstimator,
    pause::{SharedPause, WaitHints},
    sends::{SendCounter, ThrottleEvent},
    trial::PacingTrial,
};
pub use self::{peer::ThrottleReport, sends::Sent};
use super::{Allowance, Blocked, Cost, Meter};
use crate::policy::{ThrottlePolicy, Unit};

/// How long a learned limit is kept after it last delayed a call.
const RETENTION: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Pacer {
    sends: SendCounter,
    buckets: Vec<BucketEstimate>,
    /// Boxed, since most scopes are never throttled.
    throttle: Option<Box<ThrottleState>>,
}

#[derive(Debug)]
struct ThrottleState {
    pause: SharedPause,
    concurrency: ConcurrencyEstimator,
    trial: PacingTrial,
    /// The bucket of the unreported limit, while the trial has suspended it.
    set_aside: Option<BucketEstimate>,
    /// Attributed to a limit only when the pause ends, since throttles come back in any order.
    event: Option<ThrottleEvent>,
}

/// The limits that a pacer is keeping to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Learned {
    pub requests_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub concurrency: Option<u32>,
}

impl Pacer {
    /// Records the limit headers of any response but a throttle.
    pub fn answered(&mut self, now: Instant, sent: Sent, allowances: &[Allowance]) {
        for allowance in allowances {
            let bucket = bucket_for(&mut self.buckets, now, Some(allowance.index), allowance.unit);
            bucket.read(now, sent, &self.sends, allowance);
        }
    }

    /// Records a throttle, and pauses for as long as `hint` asks or `allowances` suggest.
    pub fn throttled(
        &mut self,
        now: Instant,
        sent: Sent,
        hint: Option<Duration>,
        allowances: &[Allowance],
        policy: &ThrottlePolicy,
    ) {
        self.sends.refund(sent);
        let (latest, others) = (self.sends.last_serial(), self.sends.in_flight().saturating_sub(1));
        let hints = self.wait_hints(sent, hint, allowances);
        let throttle = self.throttle(now);
        let is_new = throttle.pause.refused(now, sent, hints, policy.max_wait);
        if !policy.learn || !is_new {
            return;
        }
        match &mut throttle.event {
            Some(event) => event.include(sent, others),
            None => throttle.event = Some(ThrottleEvent::new(now, sent)),
        }
        self.blame_spent(now, sent, latest, allowances);
    }

    /// Marks each reported limit that was too low for the throttled call.
    fn blame_spent(&mut self, now: Instant, sent: Sent, latest: u64, allowances: &[Allowance]) {
        for allowance in allowances.iter().filter(|allowance| bucket::explains(allowance, sent)) {
            let bucket = bucket_for(&mut self.buckets, now, Some(allowance.index), allowance.unit);
            bucket.blame(now, latest, allowance);
        }
    }

    /// Must be called once for every receipt, however the call ended.
    pub fn finished(&mut self) {
        self.sends.finish();
    }

    /// Joins a pause that another replica was asked for.
    pub fn pause(&mut self, now: Instant, until: Instant) {
        if until > now {
            self.throttle(now).pause.extend(until);
        }
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.throttle.as_ref().map(|throttle| throttle.pause.until()).filter(|&until| until > now)
    }

    pub fn learned(&self, now: Instant) -> Learned {
        let pace =
            |unit| self.buckets.iter().filter_map(|bucket| bucket.pace(now, unit)).reduce(f64::min);
        let throttle = self.throttle.as_ref().filter(|throttle| !throttle.is_over(now));
        Learned {
            requests_per_second: pace(Unit::Requests),
            tokens_per_second: pace(Unit::Tokens),
            concurrency: throttle.and_then(|throttle| throttle.concurrency.limit()),
        }
    }

    fn wait_hints(
        &self,
        sent: Sent,
        asked: Option<Duration>,
        allowances: &[Allowance],
    ) -> WaitHints {
        let spent = allowances.iter().filter(|allowance| allowance.remaining == 0);
        let slowest = spent.max_by_key(|allowance| allowance.reset);
        let refill = slowest.and_then(|allowance| allowance.reset);
        let is_continuous = |spent: &Allowance| {
            self.buckets
                .iter()
                .any(|it| it.is_for(Some(spent.index), spent.unit) && it.is_continuous())
        };
        WaitHints {
            asked,
            refill,
            // Windows end on whole seconds.
            trickles: slowest.is_some_and(is_continuous)
                || refill.is_some_and(|it| it.subsec_nanos() > 0),
            gap: self.buckets.iter().map(|bucket| bucket.gap(sent.cost)).max().unwrap_or_default(),
        }
    }

    fn throttle(&mut self, now: Instant) -> &mut ThrottleState {
        self.throttle.get_or_insert_with(|| {
            Box::new(ThrottleState {
                pause: SharedPause::new(now),
                concurrency: ConcurrencyEstimator::new(now),
                trial: PacingTrial::default(),
                set_aside: None,
                event: None,
            })
        })
    }

    /// Attributes a throttle to a limit: one that the headers show to be spent, else concurrency,
    /// else an unreported rate.
    fn judge(&mut self, now: Instant, event: &ThrottleEvent, resumed: Instant) {
        if self.buckets.iter().any(BucketEstimate::is_blamed) {
            for bucket in self.buckets.iter_mut().filter(|bucket| bucket.is_blamed()) {
                bucket.on_exhausted(event, resumed);
            }
        } else if self.throttle(now).concurrency.explains(event, resumed) {
            self.buckets.retain(BucketEstimate::is_reported);
        } else {
            self.blame_unreported_rate(now, event, resumed);
        }
    }

    fn blame_unreported_rate(&mut self, now: Instant, event: &ThrottleEvent, resumed: Instant) {
        let Some(throttle) = &mut self.throttle else { return };
        throttle.trial.refused(resumed, self.sends.total().requests);
        self.buckets.extend(throttle.set_aside.take());
        bucket_for(&mut self.buckets, now, None, Unit::Requests).on_exhausted(event, resumed);
        if throttle.trial.has_lifted_pace() {
            throttle.set_aside = self.buckets.extract_if(.., |bucket| !bucket.is_reported()).next();
        }
    }

    fn check_throttle(&mut self, now: Instant) -> Result<(), Blocked> {
        let Some(throttle) = &mut self.throttle else { return Ok(()) };
        if throttle.is_over(now) {
            self.throttle = None;
            return Ok(());
        }
        throttle.pause.check(now)?;
        let resumed = throttle.pause.until();
        if let Some(mut event) = throttle.event.take() {
            event.settle(self.sends.total());
            self.judge(now, &event, resumed);
        }
        let in_flight = self.sends.in_flight();
        self.throttle(now).concurrency.check(now, in_flight)
    }
}

impl ThrottleState {
    fn is_over(&self, now: Instant) -> bool {
        now.duration_since(self.pause.until().max(self.concurrency.last_needed())) > RETENTION
    }
}

impl Meter for Pacer {
    type Receipt = Sent;

    fn take(&mut self, now: Instant, cost: Cost) -> Result<Sent, Blocked> {
        self.check_throttle(now)?;
        self.buckets.retain_mut(|bucket| bucket.is_kept(now));
        if let Some(at) = self.buckets.iter_mut().filter_map(|bucket| bucket.check(now, cost)).max()
        {
            return Err(Blocked::Until(at));
        }
        let sent = self.sends.send(now, cost);
        self.buckets.iter_mut().for_each(|bucket| bucket.charge(sent));
        if let Some(throttle) = &mut self.throttle {
            throttle.pause.release(sent);
            throttle.concurrency.admit(sent);
        }
        Ok(sent)
    }

    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let start = self.paused_until(now).unwrap_or(now);
        self.buckets.iter().map(|bucket| bucket.earliest(now, queued)).fold(start, Instant::max)
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        self.sends.in_flight() == 0
            && self.throttle.as_ref().is_none_or(|throttle| throttle.is_over(now))
            && self.buckets.iter().all(|bucket| bucket.is_at_rest(now))
    }
}

fn bucket_for(
    buckets: &mut Vec<BucketEstimate>,
    now: Instant,
    header: Option<usize>,
    unit: Unit,
) -> &mut BucketEstimate {
    let position =
        buckets.iter().position(|bucket| bucket.is_for(header, unit)).unwrap_or_else(|| {
            buckets.reserve_exact(1);
            buckets.push(BucketEstimate::new(now, header, unit));
            buckets.len() - 1
        });
    &mut buckets[position]
}

pub fn seconds_between(earlier: Instant, later: Instant) -> f64 {
    later.duration_since(earlier).as_secs_f64()
}

/// A computed wait as a duration, capped at a day so that adding it to an instant cannot overflow.
pub fn seconds(seconds: f64) -> Duration {
    const DAY: Duration = Duration::from_hours(24);
    Duration::try_from_secs_f64(seconds.max(0.0)).map_or(DAY, |wait| wait.min(DAY))
}
