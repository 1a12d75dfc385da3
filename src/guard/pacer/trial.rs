//! Tests whether slowing down helps at all.
//!
//! A provider that is short of capacity may refuse a share of calls whatever their rate. Taking
//! each such refusal for a limit would slow the scope to a crawl. So when refusals stay frequent
//! although the pace has fallen well below its best, it is lifted for a few of them. A true limit
//! accepts no more calls for that.

use tokio::time::Instant;

use super::seconds_between;

/// Refusals are counted in rounds, and in longer ones once lifting the pace has paid.
const ROUND: u32 = 4;
const ROUND_ONCE_WON: u32 = 32;
/// Accepted calls for each refusal: a limit that has been found leaves more, and a spent one none.
const SUSPICIOUS: std::ops::Range<f64> = 0.7..30.0;
/// The share of its best rate below which a pace is put on trial.
const FALLEN: f64 = 0.6;
/// With the pace lifted, calls must be accepted this much faster, and this many for each refusal.
const GAIN: f64 = 1.3;
const MIN_ACCEPTED: f64 = 1.2;

#[derive(Debug, Default)]
pub struct PacingTrial {
    /// When this round began, and the calls accepted until then.
    began: Option<(Instant, u64)>,
    refusals: u32,
    /// The most calls a second that were accepted in a round.
    best: f64,
    /// While the pace is lifted, the accepted calls a second that it must beat.
    to_beat: Option<f64>,
    has_won: bool,
}

impl PacingTrial {
    pub fn has_lifted_pace(&self) -> bool {
        self.to_beat.is_some()
    }

    /// Takes in a refusal that no header explains. `accepted` is the scope's total.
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
