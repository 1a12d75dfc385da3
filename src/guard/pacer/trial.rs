//! Tests whether pacing helps at all.
//!
//! A provider that is short of capacity may throttle a share of calls whatever their rate. Taking
//! each such throttle for a limit would slow the scope to a crawl. So when throttles stay frequent
//! although the rate has fallen well below its best, pacing is suspended for one round. It stays
//! suspended only if that gets more calls accepted, which a true limit would not allow.

use tokio::time::Instant;

use super::seconds_between;

/// The throttles in a round. Rounds are longer once suspending has proved to help.
const ROUND: u32 = 4;
const ROUND_ONCE_WON: u32 = 32;
/// Accepted calls per throttle that suggest random throttling. Pacing at a true limit gives more,
/// and a spent quota gives none.
const SUSPICIOUS: std::ops::Range<f64> = 0.7..30.0;
/// A trial starts when the rate falls below this share of its best.
const FALLEN: f64 = 0.6;
/// To win a trial, calls must be accepted `GAIN` times as fast, and at least `MIN_ACCEPTED` for
/// each throttle.
const GAIN: f64 = 1.3;
const MIN_ACCEPTED: f64 = 1.2;

#[derive(Debug, Default)]
pub(super) struct PacingTrial {
    /// When this round began, and the calls accepted until then.
    began: Option<(Instant, u64)>,
    refusals: u32,
    /// The most calls a second that were accepted in a round.
    best: f64,
    /// While pacing is suspended, the accepted calls a second that pacing achieved.
    to_beat: Option<f64>,
    has_won: bool,
}

impl PacingTrial {
    pub fn has_lifted_pace(&self) -> bool {
        self.to_beat.is_some()
    }

    /// Records a throttle that no header explains. `accepted` is the scope's total.
    pub fn refused(&mut self, now: Instant, accepted: u64) {
        let (began, before) = *self.began.get_or_insert((now, accepted));
        self.refusals += 1;
        if self.refusals < if self.has_won { ROUND_ONCE_WON } else { ROUND } {
            return;
        }
        let calls = accepted.saturating_sub(before) as f64;
        let rate = calls / (seconds_between(began, now) + 0.001);
        let each = calls / f64::from(self.refusals);
        match self.to_beat {
            Some(paced) => {
                self.has_won = rate > GAIN * paced && each >= MIN_ACCEPTED;
                if !self.has_won {
                    (self.to_beat, self.best) = (None, rate.max(paced));
                }
            }
            None if SUSPICIOUS.contains(&each) && rate < FALLEN * self.best => {
                self.to_beat = Some(rate)
            }
            None => self.best = self.best.max(rate),
        }
        (self.began, self.refusals) = (Some((now, accepted)), 0);
    }
}
