//! Reads the list, from memory and the store together.

use std::{cmp::Reverse, collections::HashMap};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::finding::surely_names;
use crate::{
    durable::Durable,
    store::{Cursor, DeathReason, Error, Filter, Job, JobHead, JobId, Time},
    util::KeyMatch,
};

/// Jobs that are read at once.
const AT_ONCE: usize = 32;

/// A line in the list.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: JobId,
    pub upstream: String,
    pub route: String,
    /// When seawall gave up on the call.
    pub at: Time,
    pub kept_in: Place,
    pub correlation_id: Option<String>,
    pub key: Option<String>,
    /// The provider's own id, if it answered at all.
    pub request_id: Option<String>,
    /// What came instead of a result: the provider's status, or seawall's own word.
    pub cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Place {
    Memory,
    Store,
    DeadLetter,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    pub outcomes: Vec<Entry>,
    pub total: u64,
    pub next: Option<Cursor>,
}

impl Entry {
    /// For an entry that a search for `text` has found: whether it can be the only one meant.
    pub fn is_surely(&self, text: &str) -> bool {
        let is_by_key = |key: &&String| KeyMatch::of(text, key) != KeyMatch::None;
        self.correlation_id.as_deref() == Some(text)
            || self.key.as_ref().filter(is_by_key).is_none_or(|key| surely_names(text, key))
    }
}

impl Durable {
    /// By upstream. Those in the store are as last counted.
    pub fn count_unknown(&self) -> HashMap<String, u64> {
        let (mut counts, mut memory) = (self.queue.stats().unknown, self.unknown.memory.lock());
        memory.expire(self.now());
        for (upstream, count) in memory.counts() {
            *counts.entry(upstream.clone()).or_default() += count;
        }
        counts
    }

    /// `None` unless the job is on the list.
    pub async fn listed(&self, id: JobId, with_request: bool) -> Result<Option<Job>, Error> {
        let job = match (self.unknown.in_memory(id), self.store.opened()) {
            (None, Some(store)) => store.job(id, with_request).await?,
            (job, _) => job,
        };
        Ok(job.filter(|job| job.head.is_unknown()))
    }

    /// Newest first, from just past `after`.
    pub async fn unknown_page(
        &self,
        upstream: Option<&str>,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Page, Error> {
        // Otherwise an entry on its way to the store would be counted twice, or not at all.
        let alone = self.unknown.moving.write().await;
        let (mut heads, mut total) = (Vec::new(), 0);
        {
            let mut memory = self.unknown.memory.lock();
            memory.expire(self.now());
            let all = memory.iter().map(|job| &job.head);
            for head in all.filter(|head| upstream.is_none_or(|name| name == head.upstream)) {
                total += 1;
                heads.extend(after.is_none_or(|after| head.cursor() < after).then(|| head.clone()));
            }
        }
        for reason in DeathReason::UNKNOWN {
            let Some(store) = self.store.opened() else { break };
            let upstream = upstream.map(str::to_owned);
            let filter = Filter { upstream, reason: Some(reason), ..Filter::default() };
            heads.extend(store.dead_letters(filter.clone(), after, limit + 1).await?);
            total += store.count_dead_letters(filter).await?;
        }
        drop(alone);
        heads.sort_by_key(|head| Reverse(head.cursor()));
        heads.dedup_by_key(|head| head.id);
        let has_more = heads.len() > limit;
        heads.truncate(limit);
        let next = heads.last().filter(|_| has_more).map(JobHead::cursor);
        let mut outcomes = Vec::new();
        for heads in heads.chunks(AT_ONCE) {
            outcomes.extend(try_join_all(heads.iter().map(|head| self.entry(head))).await?);
        }
        Ok(Page { outcomes, total, next })
    }

    /// Those that a text names: see [`Durable::search`].
    pub async fn unknown_known_as(&self, text: &str) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        for job in self.search(text, JobHead::is_unknown).await?.jobs {
            entries.push(self.entry(&job.head).await?);
        }
        Ok(entries)
    }

    /// A damaged job is listed too, by its head alone.
    async fn entry(&self, head: &JobHead) -> Result<Entry, Error> {
        let kept_in = match self.unknown.in_memory(head.id) {
            Some(_) => Place::Memory,
            None if head.is_dead_letter() => Place::DeadLetter,
            None => Place::Store,
        };
        let progress = match self.listed(head.id, false).await {
            Err(Error::Damaged) => None,
            job => job?.map(|job| job.progress),
        };
        let mut rounds = progress.iter().flat_map(|progress| &progress.history);
        let round = rounds.rfind(|round| round.unknown && round.attempts > 0);
        let status = round.and_then(|round| round.status).map(|status| format!("status_{status}"));
        let error = round.and_then(|round| round.error.as_deref());
        let error = error.map(|code| if code == "outcome_unknown" { "no_answer" } else { code });
        Ok(Entry {
            id: head.id,
            upstream: head.upstream.clone(),
            route: head.route.clone(),
            at: head.at,
            kept_in,
            request_id: round.and_then(|round| round.request_id.clone()),
            cause: status.or(error.map(str::to_owned)),
            key: progress.as_ref().and_then(|progress| progress.key_text.clone()),
            correlation_id: progress.map(|progress| progress.correlation_id),
        })
    }
}
