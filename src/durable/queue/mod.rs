//! Background delivery.
//!
//! The store holds the only copy of a job's state. A job is marked as being sent before it is
//! sent, so a crash leaves it visibly interrupted, never silently due again.

mod account_holds;
mod enqueue;
mod places;
mod reader;
mod round;
pub(super) mod schedule;
mod settling;
mod status;
mod worker;

use std::{collections::HashMap, sync::Arc, time::Duration};

pub(super) use enqueue::{is_asked, replay};
use parking_lot::Mutex;
pub(super) use round::Routed;
pub(super) use schedule::RoundResult;
pub use status::is_status_path;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use worker::QueueWorker;

use super::Durable;
use crate::store::{
    self, Backlog, Claimed, DeathReason, Error, Filter, Job, JobState, Key, Store, Time,
};

/// The least time between two counts of the backlog.
const RECOUNT_AFTER: Duration = Duration::from_millis(100);
const RETRY_UPKEEP_AFTER: Duration = Duration::from_secs(1);

pub struct Queue {
    /// What was queued earlier may have been queued under another policy.
    started: Time,
    /// What wakes each upstream's worker.
    workers: Mutex<HashMap<String, Arc<Notify>>>,
    changed: Notify,
    stats: Mutex<StoreStats>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

/// The store as last counted.
#[derive(Clone, Default)]
pub struct StoreStats {
    pub backlog: Vec<Backlog>,
    /// By upstream, for those that have any.
    pub unknown: HashMap<String, u64>,
    /// Bytes.
    pub used: u64,
    pub lost_data_at: Option<Time>,
}

impl Queue {
    pub(super) fn new(started: Time) -> Self {
        let (workers, changed, stats, stop, tasks) = Default::default();
        Self { started, workers, changed, stats, stop, tasks }
    }

    pub fn stats(&self) -> StoreStats {
        self.stats.lock().clone()
    }

    pub(super) fn stored_unknown(&self, upstream: &str) -> u64 {
        self.stats.lock().unknown.get(upstream).copied().unwrap_or(0)
    }

    /// Counts may lag by seconds, in which a flood could store far more than its limit.
    pub(super) fn note_stored_unknown(&self, upstream: String) {
        *self.stats.lock().unknown.entry(upstream).or_default() += 1;
        self.changed.notify_one();
    }

    /// Starts no more sends, and waits until those under way are recorded.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Has the backlog recounted, and wakes the worker of an upstream that has a new job.
    pub(super) fn note_change(&self, upstream: Option<&str>) {
        if let Some(wake) = upstream.and_then(|name| self.workers.lock().get(name).cloned()) {
            wake.notify_one();
        }
        self.changed.notify_one();
    }

    /// Counts after each change, for the gauges and to find upstreams that need a worker.
    async fn watch_backlog(&self, store: &Store, wake_worker: impl Fn(&str)) {
        loop {
            let started = Instant::now();
            let (backlog, unknown) = store::retry_until_ok(|| count(store)).await;
            backlog.iter().filter(|it| it.depth > 0).for_each(|it| wake_worker(&it.upstream));
            {
                let mut stats = self.stats.lock();
                (stats.backlog, stats.unknown) = (backlog, unknown);
            }
            // Counting a long queue takes a while; keep it to a small share of the time.
            let rest = (started.elapsed() * 50).clamp(RECOUNT_AFTER, 50 * RECOUNT_AFTER);
            sleep_until(started + rest).await;
            self.changed.notified().await;
        }
    }
}

/// The backlog, whose `dead` are dead letters alone, and each upstream's unknown outcomes.
async fn count(store: &Store) -> Result<(Vec<Backlog>, HashMap<String, u64>), Error> {
    let (mut backlog, mut unknown) = (store.backlog().await?, HashMap::new());
    for Backlog { upstream, dead, .. } in backlog.iter_mut().filter(|it| it.dead > 0) {
        let of = |reason| {
            let (upstream, reason) = (Some(upstream.clone()), Some(reason));
            store.count_dead_letters(Filter { upstream, reason, ..Filter::default() })
        };
        let unconfirmed = of(DeathReason::Unconfirmed).await?;
        unknown.insert(upstream.clone(), unconfirmed + of(DeathReason::OutcomeUnknown).await?);
        *dead = dead.saturating_sub(unconfirmed);
    }
    Ok((backlog, unknown))
}

impl Durable {
    /// Delivers, from when the store is opened until [`Queue::stop`].
    pub async fn deliver_queued(self: Arc<Self>) {
        let queue = &self.queue;
        let deliver = async {
            let store = self.store.once_opened().await;
            let start_worker = |upstream: &str| {
                let worker = QueueWorker::new(upstream, Arc::clone(&self), Arc::clone(store));
                let wake = Arc::new(Notify::new());
                queue.tasks.spawn(worker.run(Arc::clone(&wake)));
                wake
            };
            let wake_worker = |upstream: &str| {
                let mut workers = queue.workers.lock();
                workers
                    .entry(upstream.into())
                    .or_insert_with(|| start_worker(upstream))
                    .notify_one();
            };
            queue.watch_backlog(store, wake_worker).await;
        };
        queue.tasks.track_future(queue.stop.run_until_cancelled(deliver)).await;
    }

    /// Sweeps the store and keeps this process's lease on it. Must outlast every send, keyed
    /// writes included, so it ends only with the process.
    pub async fn maintain_store(self: Arc<Self>) {
        let store = self.store.once_opened().await;
        loop {
            let upkeep = store.maintain(self.now()).await;
            if let Ok(upkeep) = upkeep {
                let mut stats = self.queue.stats.lock();
                (stats.used, stats.lost_data_at) = (upkeep.used, upkeep.lost_data_at);
                // A dead replica's jobs may have come back.
                self.queue.changed.notify_one();
            }
            sleep(upkeep.map_or(RETRY_UPKEEP_AFTER, |upkeep| upkeep.again_in)).await;
        }
    }

    /// Returns once the job is on disk, or with what already holds its key.
    pub(super) async fn add_job(&self, job: Job, key: Option<&Key>) -> Result<Claimed, Error> {
        let upstream = (job.head.state == JobState::Queued).then(|| job.head.upstream.clone());
        let added = self.store.get().await?.insert(job, key, self.now()).await;
        self.queue.note_change(upstream.as_deref());
        added
    }
}
