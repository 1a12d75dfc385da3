//! The embedded backend: one process, one thread that writes and one that reads.
//!
//! The write-ahead log is synced at every commit, and lets the reader search while the writer
//! commits. Both threads sleep until they are given work.

mod folder;
mod jobs;
mod keys;
mod writer;

use std::{
    path::Path,
    sync::mpsc::{self, SyncSender},
    thread::{self, JoinHandle},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use rusqlite::Connection;
use tokio::sync::oneshot;

use self::{
    folder::Folder,
    writer::{Operation, Write, Writer},
};
use super::{Error, MasterKey, OpenError, Time, backend::*};
use crate::util::memory;

const PAGE_SIZE: u64 = 4096;
/// Operations that may wait for each thread. More means that the disk has stalled.
const MAX_WAITING: usize = 32 * 1024;
const SWEEP_EVERY: Duration = Duration::from_secs(60);

type Read = Box<dyn FnOnce(&Connection) + Send>;

pub struct Sqlite {
    writes: SyncSender<Box<dyn Operation>>,
    reads: SyncSender<Read>,
    // After the senders, whose end is what stops the threads.
    _threads: [Joined; 2],
}

impl Sqlite {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(folder::DATABASE).exists()
    }

    /// Blocks. With no key given, uses the folder's key file, which a new store generates.
    pub fn open(
        path: &Path,
        key: Option<MasterKey>,
        max_size: u64,
    ) -> Result<(Self, MasterKey), OpenError> {
        let folder = Folder::lock(path)?;
        let key = folder.unlock(key)?;
        let (writing, reading) = connect(&folder.database())
            .or_else(|_| {
                // On a full disk, recovery needs the reserve. Any other failure comes again.
                folder.release_reserve();
                connect(&folder.database())
            })
            .map_err(|cause| folder.unusable(cause))?;

        let (writes, operations) = mpsc::sync_channel(MAX_WAITING);
        let (reads, searches) = mpsc::sync_channel::<Read>(MAX_WAITING);
        let writer = Writer::new(writing, folder, max_size);
        let threads = [
            spawn(path, "store-read", move || searches.iter().for_each(|read| read(&reading)))?,
            spawn(path, "store-write", move || writer.serve(&operations))?,
        ];
        Ok((Self { writes, reads, _threads: threads }, key))
    }

    pub fn exists_in(folder: &Path) -> bool {
        folder.join(folder::DATABASE).exists()
    }

    async fn write<T: Send + 'static>(
        &self,
        work: impl Fn(&Writer) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, result) = oneshot::channel();
        self.writes.try_send(Box::new(Write::new(work, reply))).map_err(|_| stalled())?;
        result.await.map_err(|_| Error::Unsure("the writer has stopped".into()))?
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, result) = oneshot::channel();
        let read: Read = Box::new(move |db| drop(reply.send(work(db))));
        self.reads.try_send(read).map_err(|_| stalled())?;
        result.await.map_err(|_| stalled())?
    }
}

fn connect(database: &Path) -> rusqlite::Result<(Connection, Connection)> {
    let writing = Connection::open(database)?;
    let cache_kib = memory::share(3).min(16 << 20) >> 10;
    writing.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_SIZE};
         PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL;
         PRAGMA fullfsync = ON;
         PRAGMA temp_store = MEMORY;
         PRAGMA cache_size = -{cache_kib};
         BEGIN; {} {}; COMMIT;",
        include_str!("schema.sql"),
        jobs::REQUEUE_TAKEN,
    ))?;
    writing.set_prepared_statement_cache_capacity(32);
    let reading = Connection::open(database)?;
    reading.execute_batch("PRAGMA query_only = ON; PRAGMA temp_store = MEMORY;")?;
    Ok((writing, reading))
}

fn stalled() -> Error {
    Error::Failed("it is not keeping up".into())
}

/// Waits for its thread when dropped, so that the folder is free by then.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

fn spawn(
    path: &Path,
    name: &str,
    run: impl FnOnce() + Send + 'static,
) -> Result<Joined, OpenError> {
    let thread = thread::Builder::new().name(name.into()).spawn(run);
    thread.map(|it| Joined(Some(it))).map_err(|cause| OpenError::unusable(path.display(), cause))
}

#[async_trait]
impl Backend for Sqlite {
    async fn claim(&self, claim: KeyClaim, now: Time) -> Result<Option<Held>, Error> {
        self.write(move |writer| keys::claim(writer, &claim, now)).await
    }

    async fn settle(&self, key: KeyId, ticket: FencingToken, how: Settlement) -> Result<(), Error> {
        self.write(move |writer| keys::settle(writer, key, ticket, &how)).await
    }

    async fn forget(&self, name: Hash, scope: Option<Hash>) -> Result<u64, Error> {
        self.write(move |writer| keys::forget(writer, name, scope)).await
    }

    async fn open_claim(&self, key: KeyId, now: Time) -> Result<Option<super::OpenClaim>, Error> {
        self.write(move |writer| keys::open_claim(writer, key, now)).await
    }

    async fn insert(
        &self,
        job: JobRow,
        claim: Option<(KeyClaim, Bytes)>,
        room: Room,
        now: Time,
    ) -> Result<Option<Held>, Error> {
        self.write(move |writer| jobs::insert(writer, &job, claim.as_ref(), room, now)).await
    }

    async fn take(
        &self,
        upstream: &str,
        limit: usize,
        ticket: FencingToken,
        now: Time,
    ) -> Result<TakenJobs, Error> {
        let upstream = upstream.to_owned();
        self.write(move |writer| jobs::take(&writer.db, &upstream, limit, ticket, now)).await
    }

    async fn update(
        &self,
        from: FencingToken,
        change: JobChange,
        room: Room,
    ) -> Result<bool, Error> {
        self.write(move |writer| jobs::update(writer, from, &change, room)).await
    }

    async fn job(&self, id: JobId, with_request: bool) -> Result<Option<JobRow>, Error> {
        self.read(move |db| jobs::get(db, id, with_request)).await
    }

    async fn dead_letters(
        &self,
        filter: Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<JobHead>, Error> {
        self.read(move |db| jobs::dead_letters(db, filter, after, limit)).await
    }

    async fn count_dead_letters(&self, filter: Filter) -> Result<u64, Error> {
        self.read(move |db| jobs::count_dead_letters(db, &filter)).await
    }

    async fn delete_dead_letters(&self, ids: Vec<JobId>) -> Result<u64, Error> {
        self.write(move |writer| jobs::delete_dead_letters(&writer.db, &ids)).await
    }

    async fn backlog(&self) -> Result<Vec<Backlog>, Error> {
        self.read(jobs::backlog).await
    }

    async fn maintain(&self, now: Time) -> Result<Upkeep, Error> {
        self.write(move |writer| {
            let again_in = if writer.sweep(now)? { Duration::ZERO } else { SWEEP_EVERY };
            let used = writer.used();
            // With a page to spare: a store that is full to the byte takes nothing.
            let has_room = writer.allows(Room::NewWork, used + PAGE_SIZE);
            Ok(Upkeep { again_in, used, has_room, lost_data_at: None })
        })
        .await
    }
}
