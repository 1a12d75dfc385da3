//! The one thread that writes. Whatever arrives during a commit shares the next one, so a sync
//! costs each caller less as load grows, and an idle store adds no delay.

use std::{cell::Cell, iter, sync::mpsc::Receiver, time::Duration};

use rusqlite::{Connection, ffi};
use tokio::{sync::oneshot, time::Instant};

use super::{PAGE_SIZE, folder::Folder, jobs, keys};
use crate::store::{Error, FencingToken, Time, backend::Room};

const MAX_BATCH: usize = 1024;
/// Rows of each kind that one sweep deletes, so that calls behind it wait only briefly.
const SWEEP: usize = 1000;
const MAX_RESERVE: u64 = 16 << 20;
const MIN_RESERVE: u64 = 256 << 10;
/// On a full disk, a larger answer would take the room of many outcomes.
const MAX_ON_FULL_DISK: usize = 16 << 10;
const RETRY_RESERVE_AFTER: Duration = Duration::from_secs(1);

pub trait Operation: Send {
    /// May run again, if its transaction is rolled back.
    fn run(&mut self, writer: &Writer) -> Result<(), Error>;
    fn reply(self: Box<Self>, committed: Result<(), Error>);
}

pub struct Write<T, F> {
    work: F,
    result: Result<T, Error>,
    reply: oneshot::Sender<Result<T, Error>>,
}

impl<T, F> Write<T, F> {
    pub fn new(work: F, reply: oneshot::Sender<Result<T, Error>>) -> Self {
        Self { work, result: Err(Error::Full), reply }
    }
}

impl<T: Send, F: Fn(&Writer) -> Result<T, Error> + Send> Operation for Write<T, F> {
    fn run(&mut self, writer: &Writer) -> Result<(), Error> {
        writer.refused.set(false);
        self.result = (self.work)(writer);
        match &self.result {
            // A refusal comes before any change, so the rest of the batch can go on.
            Err(error) if !writer.refused.get() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn reply(self: Box<Self>, committed: Result<(), Error>) {
        let _ = self.reply.send(committed.and(self.result));
    }
}

pub struct Writer {
    pub db: Connection,
    /// This process. Any other owner is dead, since the folder's lock is ours.
    pub owner: i64,
    max_size: u64,
    /// How large the disk would let the database grow.
    reachable: Cell<u64>,
    /// The size of the file that is given up when something else fills the disk.
    reserve: Cell<u64>,
    /// Measured for each transaction, then raised by what it adds.
    used: Cell<u64>,
    refused: Cell<bool>,
    /// When the disk was last found full. New work waits until the reserve is held again.
    disk_full: Cell<Option<Instant>>,
    // After `db`, so that the lock is released last.
    folder: Folder,
}

impl Writer {
    pub fn new(db: Connection, folder: Folder, max_size: u64) -> Self {
        let (reachable, reserve, used, refused, disk_full) = Default::default();
        Self {
            db,
            owner: FencingToken::random().0,
            max_size,
            reachable,
            reserve,
            used,
            refused,
            disk_full,
            folder,
        }
    }

    pub fn serve(self, operations: &Receiver<Box<dyn Operation>>) {
        self.hold_reserve();
        while let Ok(first) = operations.recv() {
            if self.disk_full.get().is_some_and(|at| at.elapsed() >= RETRY_RESERVE_AFTER) {
                self.hold_reserve();
            }
            let mut batch: Vec<_> =
                iter::once(first).chain(operations.try_iter()).take(MAX_BATCH).collect();
            match self.commit(&mut batch) {
                // One operation's failure must not be the others', and the reserve is now free.
                Err(Error::Full | Error::Failed(_)) => {
                    for operation in batch {
                        let mut alone = [operation];
                        let committed = self.commit(&mut alone);
                        let [operation] = alone;
                        operation.reply(committed);
                    }
                }
                committed => batch.into_iter().for_each(|it| it.reply(committed.clone())),
            }
        }
    }

    fn commit(&self, batch: &mut [Box<dyn Operation>]) -> Result<(), Error> {
        let mut transact = || {
            self.db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
            self.measure()?;
            batch.iter_mut().try_for_each(|operation| operation.run(self))?;
            self.db.prepare_cached("COMMIT")?.execute([])?;
            Ok(())
        };
        let committed = transact();
        if !self.db.is_autocommit() {
            // Should this fail too, the next BEGIN fails and comes back here.
            let _ = self.db.execute_batch("ROLLBACK");
        }
        if matches!(committed, Err(Error::Full | Error::Unsure(_))) {
            self.folder.release_reserve();
            self.disk_full.set(Some(Instant::now()));
            // Lets the log start over within the space that it already has.
            let _ = self.db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
        }
        committed
    }

    /// Accounts for `bytes` more, or refuses them. Call it before changing anything.
    pub fn make_room(&self, room: Room, bytes: usize) -> Result<(), Error> {
        // A row's columns and index entries.
        const OVERHEAD: u64 = 256;
        let used = self.used.get() + bytes as u64 + OVERHEAD;
        let crowds_out = room == Room::Answer && bytes > MAX_ON_FULL_DISK;
        if !self.allows(room, used) || (crowds_out && self.disk_full.get().is_some()) {
            self.refused.set(true);
            return Err(Error::Full);
        }
        self.used.set(used);
        Ok(())
    }

    /// As [`Writer::make_room`], but first gives up what has expired if that is needed.
    pub fn admit(&self, room: Room, bytes: usize, now: Time) -> Result<(), Error> {
        self.make_room(room, bytes).or_else(|_| {
            self.refused.set(false);
            self.sweep(now)?;
            self.make_room(room, bytes)
        })
    }

    /// True if more has expired than one sweep deletes.
    pub fn sweep(&self, now: Time) -> Result<bool, Error> {
        let swept = keys::sweep(self, now, SWEEP)?.max(jobs::sweep(self, now, SWEEP)?);
        if swept > 0 {
            self.measure()?;
        }
        Ok(swept == SWEEP)
    }

    pub fn used(&self) -> u64 {
        self.used.get()
    }

    pub fn allows(&self, room: Room, used: u64) -> bool {
        // The log takes up to half the reserve's size.
        let on_disk = self.reachable.get().saturating_sub(self.reserve.get() / 2);
        let on_disk = match room {
            Room::Spare | Room::NewWork if self.disk_full.get().is_some() => 0,
            Room::Spare | Room::NewWork => on_disk,
            // The reserve is there for accepted work.
            Room::Answer | Room::Outcome => on_disk.saturating_add(self.reserve.get()),
        };
        room.allows(used, self.max_size.min(on_disk))
    }

    fn measure(&self) -> Result<(), Error> {
        let read = |pragma| self.db.prepare_cached(pragma)?.query_row([], |row| row.get(0));
        let (pages, free): (u32, u32) =
            (read("PRAGMA page_count")?, read("PRAGMA freelist_count")?);
        self.used.set(u64::from(pages.saturating_sub(free)) * PAGE_SIZE);
        self.reachable.set(self.folder.reachable_from(u64::from(pages) * PAGE_SIZE));
        Ok(())
    }

    fn hold_reserve(&self) {
        let (wanted, room) = (MAX_RESERVE.min(self.max_size / 4), self.folder.room());
        let (size, needed) = match self.reserve.get() {
            0 => (wanted.min(room / 4), 4 * wanted.min(MIN_RESERVE)),
            // The room that releasing it made is no recovery.
            before => (before, 2 * before),
        };
        let held = room >= needed && self.folder.hold_reserve(size);
        self.disk_full.set((!held).then(Instant::now));
        if held {
            self.reserve.set(size);
            // Moving the log into the database takes room too, which the reserve must cover.
            let pages = size / 2 / PAGE_SIZE;
            let _ = self.db.execute_batch(&format!(
                "PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {size};"
            ));
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error().map(|it| it.extended_code.get()) {
            // The second is what a quota or a limit on file size looks like.
            Some(ffi::SQLITE_FULL | ffi::SQLITE_IOERR_WRITE) => Self::Full,
            // These come after the commit is written, so recovery from a crash may find it.
            Some(ffi::SQLITE_IOERR_FSYNC | ffi::SQLITE_IOERR_SHMSIZE) => {
                Self::Unsure(error.to_string())
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}
