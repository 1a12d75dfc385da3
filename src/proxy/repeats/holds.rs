//! One upstream's holds, each with a copy on disk for the next process.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    guard::{RepeatHold, RepeatHolds},
    policy::Timeout,
    store::{HoldFile, HoldFolder, HoldRecord, HoldSlot, Time},
    util::Digest,
};

pub struct Holds {
    table: RepeatHolds<Option<HoldSlot>>,
    /// Read on first use, so that an upstream which holds nothing leaves the folder alone.
    file: OnceLock<Arc<HoldFile>>,
    place: Option<(HoldFolder, Arc<str>)>,
    /// Writes that were on the wire when an earlier process ended, and that no list has yet.
    interrupted: Mutex<HashSet<Digest>>,
}

impl Holds {
    pub fn kept_in(folder: Option<HoldFolder>, upstream: &Arc<str>) -> Self {
        let place = folder.map(|folder| (folder, Arc::clone(upstream)));
        let (table, file, interrupted) = Default::default();
        Self { table, file, place, interrupted }
    }

    /// If so, a write need not be looked up.
    pub(super) fn is_empty(&self) -> bool {
        self.file();
        self.table.is_empty()
    }

    /// Begins a hold, or takes in another replica's.
    pub fn insert(&self, write: Digest, hold: RepeatHold) {
        let file = self.file();
        self.table.insert(write, hold, |hold| file?.put(&record(write, hold)));
    }

    pub(super) fn repeat(&self, write: Digest, least: Duration) -> Option<RepeatHold> {
        let file = self.file();
        self.table.repeat(write, least, Instant::now(), |hold| file?.put(&record(write, hold)))
    }

    pub fn lift(&self, write: Digest) {
        self.file();
        self.table.lift(write, Instant::now());
    }

    /// Says how many there were.
    pub fn clear(&self) -> usize {
        self.file();
        self.table.clear(Instant::now())
    }

    /// For as long as the slot is kept, the end of this process begins a hold.
    pub(super) fn note_on_wire(
        &self,
        write: impl FnOnce() -> Option<Digest>,
        until: Instant,
    ) -> Option<HoldSlot> {
        let (file, hold) = (self.file()?, RepeatHold { until, repeats: 0, seen: Instant::now() });
        file.put(&HoldRecord { is_on_wire: true, ..record(write()?, hold) })
    }

    /// True once for each.
    pub(super) fn take_interrupted(&self, write: Digest) -> bool {
        self.interrupted.lock().remove(&write)
    }

    fn file(&self) -> Option<&Arc<HoldFile>> {
        let (folder, upstream) = self.place.as_ref()?;
        Some(self.file.get_or_init(|| {
            let ((file, left), now, time) = (folder.open(upstream), Instant::now(), Time::now());
            for left in left.into_iter().filter(|it| it.until > time) {
                let until = now + left.until.since(time).min(Timeout::NEVER);
                let seen = now.checked_sub(time.since(left.seen)).unwrap_or(now);
                let hold = RepeatHold { until, repeats: left.repeats, seen };
                self.table.insert(left.write, hold, |hold| file.put(&record(left.write, hold)));
                self.interrupted.lock().extend(left.is_on_wire.then_some(left.write));
            }
            file
        }))
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        self.file.get().inspect(|file| file.close());
    }
}

fn record(write: Digest, RepeatHold { until, repeats, seen }: RepeatHold) -> HoldRecord {
    let (now, time) = (Instant::now(), Time::now());
    let (until, seen) = (time.plus(until - now), time.minus(now - seen));
    HoldRecord { write, until, seen, repeats, is_on_wire: false }
}
