//! The unknown outcomes that are in no store, in bounded memory.

use std::collections::{BTreeMap, HashMap};

use crate::{
    store::{Job, JobId, Time},
    util::memory,
};

const MAX_BYTES: usize = 16 << 20;
const MAX_PERCENT: usize = 5;
/// What an entry takes beside its texts, roughly.
const OVERHEAD: usize = 1536;
const PER_HEADER: usize = 96;

#[derive(Default)]
pub struct MemoryList {
    upstreams: HashMap<String, Entries>,
}

#[derive(Default)]
struct Entries {
    /// Ids begin with the time, so the oldest is first.
    jobs: BTreeMap<JobId, Job>,
    bytes: usize,
}

impl MemoryList {
    /// Room is made at the upstream that has most, so a flood pushes out no other's.
    pub fn add(&mut self, job: Job) {
        self.remove(job.head.id);
        let entries = self.upstreams.entry(job.head.upstream.clone()).or_default();
        entries.bytes += size(&job);
        entries.jobs.insert(job.head.id, job);
        let most = MAX_BYTES.min(memory::share(MAX_PERCENT));
        while self.upstreams.values().map(|it| it.bytes).sum::<usize>() > most
            && let Some(largest) = self.upstreams.values_mut().max_by_key(|it| it.bytes)
            && let Some(Job { head, .. }) = largest.pop_oldest()
        {
            let message = "unknown outcome dropped for want of room";
            tracing::warn!(message, upstream = head.upstream, id = %head.id);
        }
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.upstreams.values().find_map(|entries| entries.jobs.get(&id))
    }

    pub fn remove(&mut self, id: JobId) {
        for entries in self.upstreams.values_mut() {
            entries.bytes -= entries.jobs.remove(&id).as_ref().map_or(0, size);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.upstreams.values().flat_map(|entries| entries.jobs.values())
    }

    pub fn counts(&self) -> impl Iterator<Item = (&String, u64)> {
        self.upstreams.iter().map(|(name, entries)| (name, entries.jobs.len() as u64))
    }

    pub fn expire(&mut self, now: Time) {
        let has_expired = |job: &Job| job.head.keep_until.is_some_and(|until| until <= now);
        self.upstreams.retain(|_, entries| {
            while entries.jobs.values().next().is_some_and(has_expired) {
                entries.pop_oldest();
            }
            !entries.jobs.is_empty()
        });
    }
}

impl Entries {
    fn pop_oldest(&mut self) -> Option<Job> {
        self.jobs.pop_first().map(|(_, job)| job).inspect(|job| self.bytes -= size(job))
    }
}

fn size(job: &Job) -> usize {
    let request = job.request.iter().map(|it| (&it.headers, it.target.len() + it.body.len()));
    let answer = job.progress.answer.iter().map(|it| (&it.headers, it.body.len()));
    let message = |(headers, texts): (&http::HeaderMap, usize)| {
        let header = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
            PER_HEADER + name.as_str().len() + value.len()
        };
        texts + headers.iter().map(header).sum::<usize>()
    };
    OVERHEAD + job.progress.correlation_id.len() + request.chain(answer).map(message).sum::<usize>()
}
