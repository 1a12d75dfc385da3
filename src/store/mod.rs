//! What must outlive the process: idempotency keys, queued calls and dead letters.
//!
//! [`Store`] encodes and encrypts; a [`Backend`] keeps the sealed bytes and makes each change
//! atomic and durable. So a backend never sees a key, a credential, a request or an answer.

pub mod backend;
#[cfg(test)]
pub(crate) mod behaviour;
mod error;
mod hold_file;
mod jobs;
mod keys;
mod lazy;
mod limit_file;
#[cfg(test)]
pub(crate) mod memory;
mod record;
pub mod redis;
mod rivals;
mod rollback;
mod seal;
mod sqlite;
#[cfg(test)]
mod tests;
mod time;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

pub use backend::{
    Backend, Backlog, ClaimState, Cursor, Death, DeathReason, FencingToken, Filter, Hash, JobHead,
    JobId, JobState, KeyId, OpenClaim, Upkeep,
};
pub use error::{Error, OpenError};
pub use hold_file::{HoldFile, HoldFolder, HoldRecord, HoldSlot};
pub use jobs::Job;
pub use keys::{Claimed, FormerKey, Key, KeyOutcome};
pub use lazy::{LazyStore, default_folder};
pub use limit_file::LimitFile;
pub use record::{JobProgress, Kept, LostSend, Resolution, Round, StoredRequest, StoredResponse};
pub use rivals::{Reach, fingerprint};
pub use seal::{KEY_VARIABLE, MasterKey, Stamp};
pub use time::Time;

/// How long a caller waits for a backend that has stopped answering.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_SEALING: usize = 8 << 20;
const LEAVE_WITHIN: Duration = Duration::from_millis(500);

pub struct Store {
    backend: Box<dyn Backend>,
    secret: MasterKey,
    up: AtomicBool,
    /// Bytes of large answers that may be sealed and on their way to the backend at once.
    sealing: tokio::sync::Semaphore,
}

impl Store {
    pub fn new(backend: Box<dyn Backend>, secret: MasterKey) -> Self {
        Self {
            backend,
            secret,
            up: AtomicBool::new(true),
            sealing: tokio::sync::Semaphore::new(MAX_SEALING),
        }
    }

    /// False from a refusal of new work until the store takes work again.
    pub fn is_up(&self) -> bool {
        self.up.load(Ordering::Relaxed)
    }

    /// A keyed hash, so that what is stored cannot be tested against guesses.
    pub fn hash<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>) -> Hash {
        self.secret.hash(parts)
    }

    /// See [`Backend::maintain`].
    pub async fn maintain(&self, now: Time) -> Result<Upkeep, Error> {
        let upkeep = with_timeout(self.backend.maintain(now)).await;
        self.note_health(match &upkeep {
            Ok(upkeep) if upkeep.has_room => None,
            Ok(_) => Some(&Error::Full),
            Err(error) => Some(error),
        });
        upkeep
    }

    /// See [`Backend::leave`]. If it fails, the lease runs out by itself.
    pub async fn leave(&self) {
        let _ = tokio::time::timeout(LEAVE_WITHIN, self.backend.leave()).await;
    }

    /// Logs changes only: a full store under load would otherwise fill the log as well.
    fn note_health(&self, trouble: Option<&Error>) {
        let was_up = self.up.swap(trouble.is_none(), Ordering::Relaxed);
        match trouble {
            Some(error) if was_up => tracing::error!(%error, "the store refuses new work"),
            None if !was_up => tracing::info!("the store takes new work again"),
            _ => {}
        }
    }
}

/// Repeats an operation until it succeeds: the outcome of accepted work is never given up.
pub async fn retry_until_ok<T, F: Future<Output = Result<T, Error>>>(
    mut operation: impl FnMut() -> F,
) -> T {
    let mut pause = Duration::from_millis(50);
    loop {
        match operation().await {
            Ok(done) => return done,
            Err(error) => tracing::warn!(%error, "the store will be tried again"),
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(2));
    }
}

async fn with_timeout<T>(operation: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::Unsure(format!("no answer within {PATIENCE:?}"));
    tokio::time::timeout(PATIENCE, operation).await.map_err(late)?
}
