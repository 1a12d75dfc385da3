//! The memory in which answers are copied for the store, or read back from it.
//!
//! An answer that finds no room is not read further until there is some. One answer of each
//! upstream may always go on, so copies that hold part of the room cannot block each other for good.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use foldhash::HashMap;
use tokio::{
    sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore},
    time::sleep,
};

use crate::{
    policy::Limits,
    util::{
        WaitLine,
        memory::{self, Watermark},
    },
};

/// A copy of up to this size is not counted, and never waits.
const UNCOUNTED: usize = 16 << 10;
/// After this, slow providers or callers must be holding the room, and any free memory is used.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct AnswerRoom {
    free: Arc<Semaphore>,
    /// What copies hold beyond the room.
    overdraft: AtomicUsize,
    overdrawing: WaitLine,
    /// By upstream, held by the copy that goes on without room.
    turns: parking_lot::Mutex<HashMap<Arc<str>, Arc<Mutex<()>>>>,
}

/// Holds its room until the last of its bytes is dropped.
pub struct AnswerCopy {
    bytes: Vec<u8>,
    room: Arc<AnswerRoom>,
    upstream: Arc<str>,
    patience: Duration,
    permits: Vec<OwnedSemaphorePermit>,
    overdraft: usize,
    turn: Option<OwnedMutexGuard<()>>,
    counted: usize,
}

impl AnswerRoom {
    pub fn new(limits: &Limits) -> Arc<Self> {
        let free = Semaphore::new(limits.share(8, 64 << 20)).into();
        Arc::new(Self {
            free,
            overdraft: 0.into(),
            overdrawing: WaitLine::default(),
            turns: Default::default(),
        })
    }

    /// Someone is reading a stream as it comes, so that waits only if memory is short.
    pub fn begin(self: &Arc<Self>, upstream: &Arc<str>, is_stream: bool) -> AnswerCopy {
        AnswerCopy {
            bytes: Vec::new(),
            room: Arc::clone(self),
            upstream: Arc::clone(upstream),
            patience: if is_stream { Duration::ZERO } else { PATIENCE },
            permits: Vec::new(),
            overdraft: 0,
            turn: None,
            counted: 0,
        }
    }

    async fn overdraw(&self, bytes: usize, patience: Duration) {
        if !patience.is_zero() {
            sleep(patience).await;
        }
        // What is promised but not yet filled is in no measurement.
        let add = |owed| Some(owed + bytes).filter(|&it| it < memory::room_below(Watermark::Short));
        self.overdrawing.wait(|| self.overdraft.fetch_update(Relaxed, Relaxed, add).ok()).await;
    }

    async fn turn(&self, upstream: &Arc<str>) -> OwnedMutexGuard<()> {
        let turn = Arc::clone(self.turns.lock().entry(Arc::clone(upstream)).or_default());
        turn.lock_owned().await
    }
}

impl AnswerCopy {
    /// `length` is that of the whole answer, if it is known. If cancelled, it adds nothing.
    pub async fn push(&mut self, piece: &[u8], length: Option<usize>) {
        let needed = self.bytes.len() + piece.len();
        let size = length.filter(|&it| it >= needed).unwrap_or(needed.next_power_of_two());
        if size > self.counted.max(UNCOUNTED) && self.turn.is_none() {
            Box::pin(self.make_room(size - self.counted)).await;
            self.counted = size;
        }
        self.bytes.reserve_exact(size - self.bytes.len());
        self.bytes.extend_from_slice(piece);
    }

    /// Holds the room for `bytes` that were read elsewhere, in place of a copy.
    pub fn adopt(mut self, bytes: Bytes) -> Bytes {
        self.bytes = bytes.into();
        self.into()
    }

    pub async fn make_room(&mut self, more: usize) {
        let permits = more.try_into().unwrap_or(u32::MAX);
        tokio::select! {
            biased;
            Ok(permit) = Arc::clone(&self.room.free).acquire_many_owned(permits) => {
                self.permits.push(permit);
            }
            () = self.room.overdraw(more, self.patience) => {
                self.overdraft += more;
                self.patience = Duration::ZERO;
            }
            turn = self.room.turn(&self.upstream) => self.turn = Some(turn),
        }
    }
}

impl AsRef<[u8]> for AnswerCopy {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<AnswerCopy> for Bytes {
    fn from(copy: AnswerCopy) -> Self {
        Self::from_owner(copy)
    }
}

impl Drop for AnswerCopy {
    fn drop(&mut self) {
        if self.overdraft > 0 {
            self.room.overdraft.fetch_sub(self.overdraft, Relaxed);
            self.room.overdrawing.wake();
        }
    }
}
