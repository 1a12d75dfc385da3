//! What an operator does with dead letters, a bounded batch at a time.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::{
    durable::{Durable, queue::schedule},
    store::{Cursor, Error, FencingToken, Filter, JobHead, JobId, Store, Time},
};

pub const MAX_BATCH: usize = 500;
/// Letters that are read and rewritten at once, and so share a commit.
const AT_ONCE: usize = 16;

#[derive(Clone, Debug)]
pub enum Selection {
    Ids(Vec<JobId>),
    Matching(Filter),
}

pub struct Replay {
    /// Also send those that may already have happened.
    pub include_unknown: bool,
    /// From one letter's due time to the next's.
    pub spacing: Duration,
    /// Replace the stored request's headers of the same names.
    pub headers: HeaderMap,
}

/// What one batch did or, in a dry run, would do.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// All that the selection matches. On the first batch only.
    pub total: Option<u64>,
    pub changed: u64,
    /// Left alone for want of `include_unknown`.
    pub unknown: u64,
    /// No longer there, not dead, or damaged.
    pub missed: Vec<JobId>,
    /// Pass this back for the next batch.
    pub next: Option<Continuation>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Continuation {
    after: Cursor,
    /// Carries the pace from batch to batch.
    due: Time,
}

impl Durable {
    pub async fn replay(
        &self,
        selection: Selection,
        from: Option<Continuation>,
        how: &Replay,
        dry_run: bool,
    ) -> Result<Batch, Error> {
        let (mut letters, mut batch) = self.select(selection, from).await?;
        let selected = letters.len();
        letters.retain(|head| how.include_unknown || !head.is_unknown());
        batch.unknown = (selected - letters.len()) as u64;
        batch.changed = letters.len() as u64;
        let Some(store) = self.store.opened().filter(|_| !dry_run) else { return Ok(batch) };

        let start = from.map_or(self.now(), |from| from.due.max(self.now()));
        let due = |place: usize| start.plus(how.spacing.saturating_mul(place as u32));
        batch.next.iter_mut().for_each(|next| next.due = due(letters.len()));
        let revivals = letters.into_iter().enumerate().map(|(place, head)| async move {
            let revived = revive(store, head.id, how, due(place)).await;
            self.queue.note_change(Some(&head.upstream));
            revived.map(|revived| (!revived).then_some(head.id))
        });
        let missed: Vec<_> = stream::iter(revivals).buffered(AT_ONCE).try_collect().await?;
        for id in missed.into_iter().flatten() {
            batch.changed -= 1;
            batch.missed.push(id);
        }
        Ok(batch)
    }

    pub async fn delete(
        &self,
        selection: Selection,
        from: Option<Continuation>,
        dry_run: bool,
    ) -> Result<Batch, Error> {
        let (letters, mut batch) = self.select(selection, from).await?;
        batch.changed = letters.len() as u64;
        if let Some(store) = self.store.opened().filter(|_| !dry_run) {
            let ids = letters.iter().map(|head| head.id).collect();
            batch.changed = store.delete_dead_letters(ids).await?;
            self.queue.note_change(None);
        }
        Ok(batch)
    }

    /// Newest first, so that a letter which is replayed and dies again is not met twice.
    async fn select(
        &self,
        selection: Selection,
        from: Option<Continuation>,
    ) -> Result<(Vec<JobHead>, Batch), Error> {
        let mut batch = Batch::default();
        let mut letters = Vec::new();
        match (selection, self.store.opened()) {
            (Selection::Ids(ids), store) => {
                batch.total = Some(ids.len() as u64);
                for id in ids {
                    let head = match store {
                        Some(store) => store.head(id).await?,
                        None => None,
                    };
                    match head.filter(JobHead::is_dead_letter) {
                        Some(head) => letters.push(head),
                        None => batch.missed.push(id),
                    }
                }
            }
            (Selection::Matching(_), None) => batch.total = Some(0),
            (Selection::Matching(filter), Some(store)) => {
                if from.is_none() {
                    batch.total = Some(store.count_dead_letters(filter.clone()).await?);
                }
                letters = store.dead_letters(filter, from.map(|it| it.after), MAX_BATCH).await?;
                let last = letters.get(MAX_BATCH - 1);
                batch.next =
                    last.map(|head| Continuation { after: head.cursor(), due: self.now() });
            }
        }
        Ok((letters, batch))
    }
}

/// False if the letter has changed since it was selected, as when two people replay it at once.
async fn revive(store: &Store, id: JobId, how: &Replay, due: Time) -> Result<bool, Error> {
    let job = match store.job(id, !how.headers.is_empty()).await {
        Err(Error::Damaged) => None,
        job => job?,
    };
    let wanted =
        |head: &JobHead| head.is_dead_letter() && (how.include_unknown || !head.is_unknown());
    let Some(mut job) = job.filter(|job| wanted(&job.head)) else { return Ok(false) };
    if let Some(request) = &mut job.request {
        request.headers.extend(how.headers.clone());
    }
    if let Some(key) = job.progress.key.filter(|_| job.head.is_unknown()) {
        store.forget_key(&key).await?;
    }
    schedule::revive(&mut job, due);
    store.update(&job, FencingToken::random()).await
}
