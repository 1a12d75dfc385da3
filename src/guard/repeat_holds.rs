//! Writes that got no answer, and until when their repeats are refused, in bounded memory.
//!
//! A client that backs off exponentially comes again after a longer gap each time. So a refused
//! repeat lengthens the hold in proportion to the gap before it. Only the first few do, or a write
//! that is meant to recur would be shut out for good.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::util::Digest;

/// Past this, the holds that are nearest their end are dropped.
const MAX_HOLDS: usize = 65_536;
/// The repeats that lengthen a hold: as many as the most persistent SDKs make.
const MAX_LENGTHENINGS: u32 = 10;
/// A doubling backoff with full jitter makes a gap up to four times the one before.
const GAP_FACTOR: u32 = 5;
const MAX_LENGTHENING: Duration = Duration::from_secs(30 * 60);

/// Each hold has a copy, of type `C`, which is dropped when the hold changes or ends.
pub struct RepeatHolds<C> {
    any: AtomicBool,
    table: Mutex<HoldTable<C>>,
}

#[derive(Clone, Copy, Debug)]
pub struct RepeatHold {
    pub until: Instant,
    pub repeats: u32,
    /// When the write was lost, or last repeated.
    pub seen: Instant,
}

struct HoldTable<C> {
    holds: HashMap<Digest, (RepeatHold, C)>,
    by_end: BTreeSet<(Instant, Digest)>,
}

impl<C> Default for RepeatHolds<C> {
    fn default() -> Self {
        let (holds, by_end) = Default::default();
        Self { any: false.into(), table: Mutex::new(HoldTable { holds, by_end }) }
    }
}

impl<C> RepeatHolds<C> {
    /// If so, a write need not be looked up.
    pub fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    /// Begins a hold, or takes in another replica's. None is shortened.
    pub fn insert(&self, write: Digest, hold: RepeatHold, copy: impl FnOnce(RepeatHold) -> C) {
        self.change(hold.seen, |table| table.insert(write, hold, copy));
    }

    /// Counts a repeat, and gives the hold that refuses it.
    pub fn repeat(
        &self,
        write: Digest,
        least: Duration,
        now: Instant,
        copy: impl FnOnce(RepeatHold) -> C,
    ) -> Option<RepeatHold> {
        self.change(now, |table| {
            let RepeatHold { mut until, repeats, seen } = table.holds.get(&write)?.0;
            if repeats < MAX_LENGTHENINGS {
                until =
                    until.max(now + ((now - seen) * GAP_FACTOR).min(MAX_LENGTHENING).max(least));
            }
            let hold = RepeatHold { until, repeats: repeats.saturating_add(1), seen: now };
            table.insert(write, hold, copy);
            Some(hold)
        })
    }

    /// Ends one hold, for a write that did not happen or whose caller now has its answer.
    pub fn lift(&self, write: Digest, now: Instant) {
        self.change(now, |table| {
            if let Some((hold, _)) = table.holds.remove(&write) {
                table.by_end.remove(&(hold.until, write));
            }
        });
    }

    /// Says how many there were.
    pub fn clear(&self, now: Instant) -> usize {
        self.change(now, |table| {
            table.by_end.clear();
            std::mem::take(&mut table.holds).len()
        })
    }

    fn change<T>(&self, now: Instant, change: impl FnOnce(&mut HoldTable<C>) -> T) -> T {
        let mut table = self.table.lock();
        while let Some(&(until, write)) = table.by_end.first()
            && (until <= now || table.holds.len() > MAX_HOLDS)
        {
            table.by_end.pop_first();
            table.holds.remove(&write);
        }
        let result = change(&mut table);
        self.any.store(!table.holds.is_empty(), Relaxed);
        result
    }
}

impl<C> HoldTable<C> {
    fn insert(&mut self, write: Digest, mut hold: RepeatHold, copy: impl FnOnce(RepeatHold) -> C) {
        if let Some((old, _)) = self.holds.get(&write) {
            self.by_end.remove(&(old.until, write));
            hold.until = hold.until.max(old.until);
        }
        self.by_end.insert((hold.until, write));
        self.holds.insert(write, (hold, copy(hold)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: Digest = Digest(1);
    const LEAST: Duration = Duration::from_secs(90);

    fn lost_at(now: Instant) -> RepeatHold {
        RepeatHold { until: now + LEAST, repeats: 0, seen: now }
    }

    /// How many repeats, after these gaps in seconds, are refused before the first is let through.
    fn refused(gaps: impl IntoIterator<Item = f64>) -> usize {
        let (holds, mut now) = (RepeatHolds::default(), Instant::now());
        holds.insert(WRITE, lost_at(now), drop);
        let is_refused = |gap: &f64| {
            now += Duration::from_secs_f64(*gap);
            holds.repeat(WRITE, LEAST, now, drop).is_some()
        };
        gaps.into_iter().take_while(is_refused).count()
    }

    #[test]
    fn every_repeat_of_a_doubling_backoff_is_refused_whatever_its_jitter() {
        for jitter in 0..1 << 10 {
            let gap = |n: i32| 1.96821_f64.powi(n) * f64::from(1 + (jitter >> n & 1));
            assert_eq!(refused((0..10).map(gap)), 10, "{jitter:b}");
        }
        assert_eq!(refused((0..5).map(|n| 3.86_f64.powi(n))), 5);
    }

    #[test]
    fn a_write_that_is_meant_to_recur_gets_through() {
        assert_eq!(refused([90.0]), 0);
        assert_eq!(refused([1.0, 4.0, 9.0, 90.0]), 3);
        assert_eq!(refused([30.0; 1000]), 14);
    }

    #[test]
    fn the_holds_are_bounded_and_leave_nothing_behind() {
        let (holds, now) = (RepeatHolds::default(), Instant::now());
        (0..MAX_HOLDS as u128 + 9)
            .for_each(|write| holds.insert(Digest(write), lost_at(now), drop));
        assert_eq!(holds.clear(now), MAX_HOLDS);
        holds.insert(WRITE, lost_at(now), drop);
        assert!(holds.repeat(Digest(2), LEAST, now, drop).is_none() && !holds.is_empty());
        assert!(holds.repeat(Digest(2), LEAST, now + LEAST, drop).is_none() && holds.is_empty());
    }
}
