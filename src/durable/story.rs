//! Follows a call past its caller's answer, and finds its record by any of its ids.
//!
//! Correlation ids and keys are sealed in the store, so a search reads the dead jobs. What it has
//! read it keeps for the next.

use std::{cmp::Reverse, collections::HashMap};

use futures_util::future::join_all;
use tokio::sync::Mutex;

use super::Durable;
use crate::{
    policy::Class,
    store::{Cursor, DeathReason, Error, Filter, Job, JobHead, JobId, JobState, Store},
    telemetry::recent::{Failure, RECENT, Stage},
    util::KeyMatch,
};

/// Of the dead letters, and again of the unconfirmed writes, the newest that a search reads.
pub const MAX_SEARCHED: usize = 20_000;
const PAGE: usize = 1000;
const AT_ONCE: usize = 32;
/// One id names many calls if an app uses it for them all.
const MAX_FOUND: usize = 100;

#[derive(Default)]
pub(super) struct Catalog(Mutex<HashMap<JobId, (Cursor, Names)>>);

/// What a person may know a call by, beside the id of its record.
#[derive(Default)]
pub struct Names {
    key: Option<String>,
    /// The correlation id, and the provider's request ids.
    ids: Vec<String>,
}

pub struct Hit {
    head: JobHead,
    fit: KeyMatch,
}

pub struct Found {
    /// Newest first, and without their requests.
    pub jobs: Vec<Job>,
    /// False if there are dead jobs that were too old to be searched.
    pub is_complete: bool,
}

impl Names {
    pub fn of(Job { progress, .. }: &Job) -> Self {
        let request_ids = progress.history.iter().filter_map(|round| round.request_id.clone());
        let ids = [progress.correlation_id.clone()].into_iter().chain(request_ids).collect();
        Self { key: progress.key_text.clone(), ids }
    }

    pub fn hit(&self, head: &JobHead, text: &str) -> Option<Hit> {
        let fit = match &self.key {
            _ if self.ids.iter().any(|id| id == text) => KeyMatch::Whole,
            Some(key) => KeyMatch::of(text, key),
            None => KeyMatch::None,
        };
        (fit != KeyMatch::None).then(|| Hit { head: head.clone(), fit })
    }
}

impl Durable {
    /// The `wanted` records whose id, correlation id, request id or key is `text`. If there is none,
    /// those whose key ends with it.
    pub async fn search(&self, text: &str, wanted: fn(&JobHead) -> bool) -> Result<Found, Error> {
        if let Ok(id) = text.parse()
            && let Some(job) = self.record(id).await?
        {
            return Ok(Found {
                jobs: Vec::from_iter(wanted(&job.head).then_some(job)),
                is_complete: true,
            });
        }
        let (mut hits, mut is_complete) = (self.unknown.search(text), true);
        if let Some(store) = self.store.opened() {
            is_complete = self.catalog.search(store, text, &mut hits).await?;
        }
        hits.retain(|hit| wanted(&hit.head));
        let best = hits.iter().map(|hit| hit.fit).max();
        hits.retain(|hit| Some(hit.fit) == best);
        hits.sort_by_key(|hit| Reverse(hit.head.id));
        hits.dedup_by_key(|hit| hit.head.id);
        let mut jobs = Vec::new();
        for hit in hits.iter().take(MAX_FOUND) {
            jobs.extend(self.record(hit.head.id).await?);
        }
        Ok(Found { jobs, is_complete })
    }

    /// A job, a dead letter or an unknown outcome, in whatever state.
    pub async fn record(&self, id: JobId) -> Result<Option<Job>, Error> {
        match (self.unknown.in_memory(id), self.store.opened()) {
            (None, Some(store)) => store.job(id, false).await,
            (job, _) => Ok(job),
        }
    }
}

impl Catalog {
    /// Says whether it has searched all.
    async fn search(&self, store: &Store, text: &str, hits: &mut Vec<Hit>) -> Result<bool, Error> {
        let mut known = self.0.lock().await;
        let (mut heads, mut is_complete) = (Vec::new(), true);
        for reason in [None, Some(DeathReason::Unconfirmed)] {
            let newest = newest(store, Filter { reason, ..Filter::default() }).await?;
            is_complete &= newest.len() < MAX_SEARCHED;
            heads.extend(newest);
        }
        let current = HashMap::<_, _>::from_iter(heads.iter().map(|it| (it.id, it.cursor())));
        known.retain(|id, (cursor, _)| current.get(id) == Some(cursor));
        let unread = Vec::from_iter(heads.iter().filter(|head| !known.contains_key(&head.id)));
        for heads in unread.chunks(AT_ONCE) {
            let jobs = join_all(heads.iter().map(|head| store.job(head.id, false))).await;
            for (head, job) in heads.iter().zip(jobs) {
                let job = if matches!(job, Err(Error::Damaged)) { None } else { job? };
                let names = job.as_ref().map(Names::of).unwrap_or_default();
                known.insert(head.id, (head.cursor(), names));
            }
        }
        hits.extend(heads.iter().filter_map(|head| known.get(&head.id)?.1.hit(head, text)));
        Ok(is_complete)
    }
}

async fn newest(store: &Store, filter: Filter) -> Result<Vec<JobHead>, Error> {
    let mut heads = Vec::<JobHead>::new();
    loop {
        let after = heads.last().map(JobHead::cursor);
        let page = store.dead_letters(filter.clone(), after, PAGE).await?;
        let is_last = page.len() < PAGE;
        heads.extend(page);
        if is_last || heads.len() >= MAX_SEARCHED {
            return Ok(heads);
        }
    }
}

pub fn stage(Job { head, progress, .. }: &Job) -> Stage {
    match (progress.resolution, head.state) {
        (Some(resolution), _) => resolution.stage,
        (None, JobState::Queued | JobState::Sending) => Stage::Queued,
        (None, JobState::Done) => Stage::Delivered,
        (None, JobState::Dead) if head.is_unknown() => Stage::Unknown,
        (None, JobState::Dead) => Stage::Dead,
    }
}

/// The job may have been delivered already.
pub(super) fn note_accepted(job: &Job) {
    RECENT.amend(&job.head.id.to_string(), |entry| {
        entry.filter(|entry| entry.stage.is_some()).or_else(|| Some(first_entry(job)))
    });
}

/// Brings the job's entry among the recent calls up to date.
pub(super) fn note(job: &Job) {
    RECENT.amend(&job.head.id.to_string(), |entry| {
        let mut entry = entry.unwrap_or_else(|| first_entry(job));
        let (head, history) = (&job.head, &job.progress.history);
        (entry.stage, entry.outcome_unknown) = (Some(stage(job)), head.is_unknown());
        entry.is_clean &= history.iter().all(|round| round.class == Class::Success);
        if let Some(death) = &head.death {
            (entry.class, entry.is_clean) = (Some(death.class), false);
            entry.rule = death.rule.as_deref().map(Into::into);
        }
        if job.progress.resolution.is_none() {
            let has_ended = matches!(head.state, JobState::Done | JobState::Dead);
            entry.duration_ms = has_ended.then(|| head.at.since(head.queued_at).as_millis() as u64);
        }
        Some(entry)
    });
}

fn first_entry(job @ Job { head, progress, .. }: &Job) -> Failure {
    Failure {
        at: head.at.into(),
        id: Some(head.id.to_string()),
        stage: Some(stage(job)),
        key: progress.key_text.as_deref().map(Into::into),
        is_clean: true,
        correlation_id: progress.correlation_id.clone(),
        upstream: head.upstream.as_str().into(),
        route: head.route.as_str().into(),
        attempts: progress.history.iter().map(|round| round.attempts).sum(),
        ..Failure::default()
    }
}
