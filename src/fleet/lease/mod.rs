//! One replica's part of a limit whose bucket is kept elsewhere, for the whole fleet.
//!
//! A call is paid for in one of three ways:
//! - from units that are **held**: taken from the bucket ahead of need, or reserved in turn with
//!   the other replicas once it is empty;
//! - on **credit**, while the bucket was last seen to have room. It is charged afterwards;
//! - from a **spare** bucket that refills at this replica's last share, while no answer comes.
//!
//! Whoever owns the lease takes each [`Ask`] to the bucket, and brings back a [`Grant`].

#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::decaying_sum::DecayingSum;
use crate::{
    guard::{Blocked, Cost, Meter, seconds, seconds_between},
    policy::{RateLimit, Unit},
};

/// Units that lie unused for this long go back, and debts are reported no later.
const SETTLE_AFTER: Duration = Duration::from_secs(1);
/// Seconds of this replica's traffic to hold while there is room, and to reserve when there is none.
const AHEAD: f64 = 0.5;
const BATCH: f64 = 0.1;
const MAX_RESERVATION: Duration = Duration::from_secs(30);
/// The part of an even share that is left to a replica which had no traffic.
const MIN_SHARE: f64 = 0.25;
const ROUNDING: f64 = 1e-6;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LimitTerms {
    pub unit: Unit,
    /// Per second.
    pub rate: f64,
    pub burst: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ask {
    #[serde(flatten)]
    pub terms: LimitTerms,
    /// Spent on credit; or, if negative, handed back.
    pub owed: f64,
    /// What a waiting call lacks. It is reserved if it comes within `patience` seconds.
    pub need: f64,
    pub patience: f64,
    /// To reserve along with `need`.
    pub batch: f64,
    /// To take if there is plenty.
    pub wish: f64,
    /// The seconds over which use is remembered.
    pub memory: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Grant {
    pub units: f64,
    /// What is left. Below zero, the last of `units` is good only when that has been made up.
    pub level: f64,
    /// The whole fleet's use, fading over [`Ask::memory`].
    pub used: f64,
}

/// How soon there is something to ask or tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Never,
    Soon,
    Now,
}

#[derive(Debug)]
pub struct Lease {
    terms: LimitTerms,
    /// How long its calls would wait for a reservation.
    pub patience: Duration,
    pub replicas: u32,
    /// It refills so slowly that credit on a level which is not fresh would be felt for long.
    pub is_lasting: bool,
    /// The fleet's bucket, as last seen.
    seen: Level,
    held: f64,
    /// When the last of `held` may be used.
    ripe_at: Instant,
    owed: f64,
    /// What the head of the line lacks, and since when.
    need: Option<(f64, Instant)>,
    /// The debt in the ask that is under way.
    reporting: Option<f64>,
    asked_at: Option<Instant>,
    last_call: (f64, Instant),
    /// About a second's worth of this replica's calls.
    pace: DecayingSum,
    /// This replica's part of [`Grant::used`].
    paid: DecayingSum,
    share: Option<f64>,
    spare: Option<Level>,
}

#[derive(Clone, Copy, Debug)]
struct Level {
    units: f64,
    at: Instant,
}

impl LimitTerms {
    pub fn of(limit: &RateLimit) -> Self {
        let rate = f64::from(limit.count.get()) / limit.period.as_secs_f64().max(ROUNDING);
        Self { unit: limit.unit, rate, burst: limit.burst.get().into() }
    }

    /// Whether each replica may send so much unasked. Of a scarcer limit, every call counts.
    pub fn has_enough_for_each(&self, call: f64, replicas: u32) -> bool {
        self.burst.max(self.rate) >= call * f64::from(replicas)
    }

    /// Long enough to take in many calls, even of a slow limit.
    fn memory(&self) -> f64 {
        (self.burst.max(20.0) / self.rate).max(2.0)
    }

    /// As in [`crate::guard::Limiter`], a call above the burst takes a full bucket.
    fn units(&self, cost: Cost) -> f64 {
        (cost.measured_in(self.unit) as f64).min(self.burst * cost.requests as f64)
    }
}

impl Lease {
    /// The longest that a call waits for a [`Grant`].
    pub const ANSWER_WITHIN: Duration = Duration::from_millis(100);

    pub fn new(terms: LimitTerms, now: Instant) -> Self {
        Self {
            terms,
            patience: Duration::ZERO,
            replicas: 1,
            is_lasting: false,
            seen: Level { units: terms.burst, at: now },
            held: 0.0,
            ripe_at: now,
            owed: 0.0,
            need: None,
            reporting: None,
            asked_at: None,
            last_call: (0.0, now),
            pace: DecayingSum::new(1.0, now),
            paid: DecayingSum::new(terms.memory(), now),
            share: None,
            spare: None,
        }
    }

    pub fn due(&self, now: Instant) -> Due {
        if self.reporting.is_some() {
            return Due::Never;
        }
        let wish = self.wish(now);
        let runs_low = wish > self.held && self.level(now) >= 4.0;
        let is_deep = self.owed > 0.0 && 2.0 * self.owed >= self.credit(now, self.last_call.0);
        // An answer may have used more than will come back before the next report.
        let is_large = self.terms.unit == Unit::Tokens && self.owed > self.terms.rate;
        if self.spare.is_none() && (self.need.is_some() || runs_low || is_deep || is_large) {
            Due::Now
        } else if self.need.is_some() || self.owed > 0.0 || self.held > 0.0 {
            Due::Soon
        } else {
            Due::Never
        }
    }

    /// Each ask must be followed by [`Self::granted`] or [`Self::unanswered`].
    pub fn ask(&mut self, now: Instant) -> Option<Ask> {
        if self.need.is_none() && now >= self.last_call.1.max(self.ripe_at) + SETTLE_AFTER {
            self.owed -= std::mem::take(&mut self.held);
        }
        let is_stale = self.asked_at.is_none_or(|at| now >= at + SETTLE_AFTER);
        let is_alone = self.spare.is_some();
        let has_news = self.owed != 0.0 && (is_stale || is_alone) || self.need.is_some();
        if self.reporting.is_some() || !has_news && self.due(now) != Due::Now {
            return None;
        }
        let owed = std::mem::take(&mut self.owed);
        (self.reporting, self.asked_at) = (Some(owed), Some(now));
        Some(Ask {
            terms: self.terms,
            owed,
            need: self.need.filter(|_| !is_alone).map_or(0.0, |(units, _)| units),
            patience: self.horizon().as_secs_f64(),
            batch: self.traffic_of(BATCH, now),
            wish: if is_alone { 0.0 } else { self.wish(now) },
            memory: self.terms.memory(),
        })
    }

    pub fn granted(&mut self, now: Instant, grant: Grant) {
        self.paid.add(now, self.reporting.take().unwrap_or(0.0) + grant.units);
        self.need = None;
        self.see(now, grant.level);
        if grant.units > 0.0 {
            self.held += grant.units;
            self.ripe_at = self.ripe_at.max(now + seconds(-grant.level / self.terms.rate));
        }
        // What it has been using, and an even part of what nobody has.
        let whole = grant.used.max(self.terms.rate * self.terms.memory());
        let unused = (whole - grant.used) * self.even_share();
        let share = (self.paid.get(now) + unused) / whole;
        self.share = Some(share.max(MIN_SHARE * self.even_share()).min(1.0));
        if self.asked_at.is_some_and(|at| now <= at + Self::ANSWER_WITHIN) {
            self.spare = None;
        }
    }

    /// What is spent while the bucket is away is never charged: that would stall its return.
    pub fn unanswered(&mut self, now: Instant) {
        self.go_alone(now);
        (self.reporting, self.need, self.owed) = (None, None, 0.0);
    }

    /// Takes in the bucket's level, which another replica may have seen.
    pub fn see(&mut self, now: Instant, level: f64) {
        self.seen = Level { units: level, at: now };
    }

    /// For a call that was not sent after all. Units that were already reported stay with this
    /// replica, like any that it holds.
    pub fn refund(&mut self, cost: Cost) {
        self.give_back(self.terms.units(cost));
    }

    /// Makes the charge for a call what it `used`. That may overdraw the bucket.
    pub fn correct(&mut self, charged: Cost, used: u64) {
        let more = used as f64 - self.terms.units(charged);
        if more < 0.0 {
            return self.give_back(-more);
        }
        let lacking = (more - self.held).max(0.0);
        (self.held, self.owed) = ((self.held - more).max(0.0), self.owed + lacking);
        if let Some(spare) = &mut self.spare {
            spare.units -= lacking;
        }
    }

    fn give_back(&mut self, units: f64) {
        if let Some(spare) = &mut self.spare {
            spare.units += units;
        }
        let unreported = units.min(self.owed);
        self.owed -= unreported;
        self.held += if self.spare.is_some() { 0.0 } else { units - unreported };
    }

    fn pay(&mut self, now: Instant, call: f64) -> Result<(), Instant> {
        if self.held + ROUNDING >= call {
            let ripe_at = self.ripens(now, call);
            if ripe_at > now {
                return Err(ripe_at);
            }
            self.held = (self.held - call).max(0.0);
            return Ok(());
        }
        let lacking = call - self.held;
        if self.need.is_some_and(|(_, since)| now >= since + Self::ANSWER_WITHIN) {
            self.go_alone(now);
        }
        if let Some(spare) = self.spare {
            self.draw_on(spare, now, lacking)?;
        } else if self.ripe_at > now || self.debt() + lacking > self.credit(now, call) + ROUNDING {
            return Err(self.await_grant(now, lacking));
        }
        (self.held, self.owed) = (0.0, self.owed + lacking);
        Ok(())
    }

    fn await_grant(&mut self, now: Instant, lacking: f64) -> Instant {
        let too_early_by = self.refills(lacking).duration_since(now + self.horizon());
        if !too_early_by.is_zero() {
            return now + too_early_by;
        }
        let since = self.need.map_or(now, |(_, since)| since);
        self.need = Some((lacking, since));
        since + Self::ANSWER_WITHIN
    }

    fn draw_on(&mut self, spare: Level, now: Instant, units: f64) -> Result<(), Instant> {
        let rate = self.terms.rate * self.share();
        // The slack keeps a late timer from lowering the rate.
        let depth = (self.terms.burst * self.share()).max(units + rate * 0.02);
        let level = depth.min(spare.units + rate * seconds_between(spare.at, now));
        if level + ROUNDING < units {
            // Keeps the asks going, one of which will find the bucket again.
            self.need = Some((units, now));
            return Err(now + seconds((units - level) / rate).min(SETTLE_AFTER));
        }
        self.spare = Some(Level { units: level - units, at: now });
        Ok(())
    }

    fn go_alone(&mut self, now: Instant) {
        let level = (self.level(now) - self.debt()).max(0.0);
        let units = (level * self.share()).max(level.min(self.last_call.0));
        self.spare.get_or_insert(Level { units, at: now });
    }

    /// Less than an even part, since others may have drawn on the bucket since it was seen.
    fn credit(&self, now: Instant, call: f64) -> f64 {
        if self.is_lasting && (self.share.is_none() || now > self.seen.at + SETTLE_AFTER) {
            return 0.0;
        }
        let level = self.level(now);
        let part = level / (2.0 / self.even_share() - 1.0);
        let is_ample =
            2.0 * level >= self.terms.burst && self.terms.has_enough_for_each(call, self.replicas);
        if is_ample { part.max(call.min(level)) } else { part }
    }

    /// A refill goes to whoever asks first, so none is counted on until there has been time for all.
    fn level(&self, now: Instant) -> f64 {
        if now >= self.refills(self.terms.burst) { self.terms.burst } else { self.seen.units }
    }

    /// When the bucket could hold so much, at best.
    fn refills(&self, units: f64) -> Instant {
        self.seen.at + seconds((units - self.seen.units) / self.terms.rate)
    }

    fn ripens(&self, now: Instant, units: f64) -> Instant {
        let later_ones = seconds((self.held - units) / self.terms.rate);
        now + self.ripe_at.duration_since(now).saturating_sub(later_ones)
    }

    fn debt(&self) -> f64 {
        self.owed + self.reporting.unwrap_or(0.0).max(0.0)
    }

    /// A lone call is no sign of more to come.
    fn traffic_of(&self, seconds: f64, now: Instant) -> f64 {
        let pace = (self.pace.get(now) - self.last_call.0).clamp(0.0, self.terms.rate);
        (pace * seconds).floor()
    }

    fn wish(&self, now: Instant) -> f64 {
        let ahead = self.traffic_of(AHEAD, now);
        if ahead < 2.0 * self.last_call.0 { 0.0 } else { (ahead - self.held).max(0.0) }
    }

    fn horizon(&self) -> Duration {
        self.patience.clamp(Self::ANSWER_WITHIN, MAX_RESERVATION)
    }

    fn share(&self) -> f64 {
        self.share.unwrap_or(self.even_share())
    }

    fn even_share(&self) -> f64 {
        f64::from(self.replicas.max(1)).recip()
    }
}

impl Meter for Lease {
    type Receipt = ();

    fn take(&mut self, now: Instant, cost: Cost) -> Result<(), Blocked> {
        let call = self.terms.units(cost);
        if call > 0.0 {
            self.last_call.0 = call;
            self.pay(now, call).map_err(Blocked::Until)?;
            (self.last_call.1, self.need) = (now, None);
            self.pace.add(now, call);
        }
        Ok(())
    }

    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        let units = self.terms.units(queued);
        let lacking = units - self.held;
        match self.spare {
            _ if lacking <= ROUNDING => self.ripens(now, units),
            Some(spare) => now.max(spare.at + seconds((lacking - spare.units) / self.terms.rate)),
            None => now.max(self.refills(lacking)),
        }
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        let refill = seconds(self.terms.burst / self.terms.rate);
        self.reporting.is_none()
            && self.due(now) == Due::Never
            && now >= self.refills(self.terms.burst)
            && self.spare.is_none_or(|spare| now >= spare.at + refill)
    }
}
