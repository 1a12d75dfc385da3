//! The store that a fleet shares, in Redis or Valkey.
//!
//! Every change is one Lua script (`lua/`), which may run twice or arrive late without harm. Jobs
//! and leases share one Cluster slot; idempotency keys are spread over sixteen others.

mod dial;
mod jobs;
mod keys;
mod letters;
mod link;
mod parts;
mod repair;
mod survey;
#[cfg(test)]
mod tests;
mod upkeep;

use std::sync::{Arc, atomic::AtomicU64};

use async_trait::async_trait;
use bytes::Bytes;
pub use link::{Heard, Link, LinkError, Script};
use parking_lot::Mutex;

use self::{
    parts::{KEY_PARTS, Parts},
    upkeep::{Health, UpkeepError},
};
use super::{Error, MasterKey, OpenError, Time, backend::*, rollback::Journal, seal::random};
use crate::util::memory;

/// See [`Journal::new`]. In all, the journal takes four times this, or its share of memory.
const JOURNAL_OF_JOBS: usize = 16 << 20;
const JOURNAL_PERCENT: usize = 12;

pub struct Redis {
    link: Link,
    parts: Parts,
    key: MasterKey,
    journal: Arc<Journal>,
    /// Numbers the takes, so that one which arrives late can be told.
    takes: AtomicU64,
    health: Mutex<Health>,
}

impl Redis {
    /// Refuses a server that answers and is unfit. One that is away is checked when it comes.
    pub async fn open(link: Link, key: MasterKey, max_size: u64) -> Result<Self, OpenError> {
        let of_jobs = JOURNAL_OF_JOBS.min(memory::share(JOURNAL_PERCENT) / 4);
        let limits = [of_jobs].into_iter().chain([of_jobs / KEY_PARTS; KEY_PARTS]);
        let journal = Arc::new(Journal::new(hex::encode(random::<8>()), limits));
        let store = Self {
            parts: Parts::new(&link, &journal, max_size),
            link,
            key,
            journal,
            takes: AtomicU64::new(0),
            health: Mutex::default(),
        };
        match store.keep_up(Time::now()).await {
            Err(UpkeepError::Unfit(refusal)) => Err(refusal),
            Err(UpkeepError::Link(denial @ LinkError::Denied(_))) => {
                Err(OpenError::unusable(store.link.address(), denial))
            }
            Ok(_) | Err(UpkeepError::Link(_)) => Ok(store),
        }
    }

    /// Names this process among the replicas.
    fn owner(&self) -> &str {
        self.journal.owner()
    }

    fn checked(&self) -> Result<&Self, Error> {
        self.health.lock().admits_access().map(|()| self)
    }

    fn checked_for_new_work(&self) -> Result<&Self, Error> {
        self.health.lock().admits_new_work().map(|()| self)
    }
}

#[async_trait]
impl Backend for Redis {
    async fn claim(&self, claim: KeyClaim, now: Time) -> Result<Option<Held>, Error> {
        self.checked_for_new_work()?.claim_key(claim, now).await
    }

    async fn settle(&self, key: KeyId, ticket: FencingToken, how: Settlement) -> Result<(), Error> {
        self.checked()?.settle_key(key, ticket, &how).await
    }

    async fn forget(&self, name: Hash, scope: Option<Hash>) -> Result<u64, Error> {
        self.checked()?.forget_keys(name, scope).await
    }

    async fn open_claim(&self, key: KeyId, now: Time) -> Result<Option<super::OpenClaim>, Error> {
        self.checked()?.read_open_claim(key, now).await
    }

    async fn insert(
        &self,
        job: JobRow,
        claim: Option<(KeyClaim, Bytes)>,
        room: Room,
        now: Time,
    ) -> Result<Option<Held>, Error> {
        let store = self.checked_for_new_work()?;
        match claim {
            Some(claim) => store.insert_keyed(&job, claim, room, now).await,
            None => store.insert_job(&job, room, None).await.map(|()| None),
        }
    }

    async fn take(
        &self,
        upstream: &str,
        limit: usize,
        ticket: FencingToken,
        now: Time,
    ) -> Result<TakenJobs, Error> {
        self.checked()?.take_jobs(upstream, limit, ticket, now).await
    }

    async fn update(
        &self,
        from: FencingToken,
        change: JobChange,
        room: Room,
    ) -> Result<bool, Error> {
        self.checked()?.update_job(from, &change, room).await
    }

    async fn job(&self, id: JobId, with_request: bool) -> Result<Option<JobRow>, Error> {
        self.checked()?.get_job(id, with_request).await
    }

    async fn dead_letters(
        &self,
        filter: Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<JobHead>, Error> {
        self.checked()?.page_letters(&filter, after, limit).await
    }

    async fn count_dead_letters(&self, filter: Filter) -> Result<u64, Error> {
        self.checked()?.count_letters(&filter).await
    }

    async fn delete_dead_letters(&self, ids: Vec<JobId>) -> Result<u64, Error> {
        self.checked()?.delete_letters(&ids).await
    }

    async fn backlog(&self) -> Result<Vec<Backlog>, Error> {
        self.checked()?.count_backlog().await
    }

    async fn maintain(&self, now: Time) -> Result<Upkeep, Error> {
        let upkeep = self.keep_up(now).await.map_err(|it| Error::Failed(it.to_string()))?;
        self.journal.check_open().map(|()| upkeep)
    }

    async fn leave(&self) -> Result<(), Error> {
        self.checked()?.end_lease().await
    }
}

/// Tickets and the numbers of writes go through Lua as text, which keeps all their digits.
mod text {
    use std::{fmt::Display, str::FromStr};

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(number: &impl Display, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(number)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        input: D,
    ) -> Result<T, D::Error> {
        String::deserialize(input)?.parse().map_err(D::Error::custom)
    }
}
