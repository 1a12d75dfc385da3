//! Background delivery and dead letters.
//!
//! The store holds the only copy of a job's state. A job is marked as being sent before it is
//! sent, so a crash leaves it visibly interrupted, never silently due again.

mod clearance;
mod lane;
mod letters;
mod redact;
mod schedule;
mod view;

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use clearance::Clearance;
use http::{Method, uri::PathAndQuery};
pub use letters::{Batch, Continuation, MAX_BATCH, Replay, Selection};
use parking_lot::Mutex;
pub use schedule::{Delivery, accepted, failed};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use view::{Letter, Status, Summary, decoded};

use crate::{
    policy::{Policy, Route, Upstream},
    store::{self, Backlog, Claimed, Error, Job, JobState, Key, Store, StoredRequest, Time},
};

/// The least time between two counts of the backlog.
const RECOUNT_AFTER: Duration = Duration::from_millis(100);
const RETRY_UPKEEP_AFTER: Duration = Duration::from_secs(1);

/// Sends queued calls. The proxy is one; the queue knows no more of it than this.
#[async_trait]
pub trait Courier: Send + Sync {
    fn route(&self, upstream: &str, request: &StoredRequest) -> Option<Routed>;

    /// One round. It sends nothing without clearance, and starts no attempt after `give_up`.
    async fn deliver(
        &self,
        job: &Job,
        request: StoredRequest,
        clearance: Arc<Clearance>,
        give_up: CancellationToken,
    ) -> Delivery;
}

pub struct Queue {
    /// What was queued earlier may have been queued under another policy.
    pub started: Time,
    store: store::LazyStore,
    /// What wakes each upstream's lane.
    lanes: Mutex<HashMap<String, Arc<Notify>>>,
    changed: Notify,
    census: Mutex<Census>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

/// The store as last counted.
#[derive(Clone, Default)]
pub struct Census {
    pub backlog: Vec<Backlog>,
    /// Bytes.
    pub used: u64,
    pub lost_data_at: Option<Time>,
}

impl Queue {
    pub fn new(store: store::LazyStore) -> Self {
        let (lanes, changed, census, stop, tasks) = Default::default();
        Self { started: Time::now(), store, lanes, changed, census, stop, tasks }
    }

    pub fn census(&self) -> Census {
        self.census.lock().clone()
    }

    pub fn store(&self) -> &store::LazyStore {
        &self.store
    }

    /// Returns once the job is on disk, or with what already holds its key.
    pub async fn add(&self, job: Job, key: Option<&Key>) -> Result<Claimed, Error> {
        let lane = (job.head.state == JobState::Queued).then(|| job.head.upstream.clone());
        let added = self.store.get().await?.insert(job, key, Time::now()).await;
        self.note_change(lane.as_deref());
        added
    }

    fn note_change(&self, lane: Option<&str>) {
        if let Some(wake) = lane.and_then(|upstream| self.lanes.lock().get(upstream).cloned()) {
            wake.notify_one();
        }
        self.changed.notify_one();
    }

    /// Delivers, from when the store is opened until [`Queue::stop`].
    pub async fn run(self: Arc<Self>, courier: Arc<dyn Courier>) {
        let deliver = async {
            let store = self.store.once_opened().await;
            let start_lane = |upstream: &str| {
                let (upstream, wake) = (upstream.to_owned(), Arc::new(Notify::new()));
                let (queue, store, courier) = (self.clone(), store.clone(), courier.clone());
                let lane = Arc::new(lane::Lane { upstream, queue, store, courier });
                self.tasks.spawn(lane.run(wake.clone()));
                wake
            };
            self.watch_backlog(store, |upstream| {
                let mut lanes = self.lanes.lock();
                lanes.entry(upstream.into()).or_insert_with(|| start_lane(upstream)).notify_one();
            })
            .await;
        };
        self.tasks.track_future(self.stop.run_until_cancelled(deliver)).await;
    }

    /// Starts no more sends, and waits until those under way are recorded.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Sweeps the store and keeps this process's lease on it. Must outlast every send, keyed
    /// writes included, so it ends only with the process.
    pub async fn keep_store(self: Arc<Self>) {
        let store = self.store.once_opened().await;
        loop {
            let upkeep = store.maintain(Time::now()).await;
            if let Ok(upkeep) = upkeep {
                let mut census = self.census.lock();
                (census.used, census.lost_data_at) = (upkeep.used, upkeep.lost_data_at);
                // A dead replica's jobs may have come back.
                self.changed.notify_one();
            }
            sleep(upkeep.map_or(RETRY_UPKEEP_AFTER, |upkeep| upkeep.again_in)).await;
        }
    }

    /// Counts after each change, for the gauges and to find upstreams that need a lane.
    async fn watch_backlog(&self, store: &Store, wake_lane: impl Fn(&str)) {
        loop {
            let started = Instant::now();
            let backlog = store::retry_until_ok(|| store.backlog()).await;
            backlog.iter().filter(|it| it.depth > 0).for_each(|it| wake_lane(&it.upstream));
            self.census.lock().backlog = backlog;
            // Counting a long queue takes a while; keep it to a small share of the time.
            let rest = (started.elapsed() * 50).clamp(RECOUNT_AFTER, 50 * RECOUNT_AFTER);
            sleep_until(started + rest).await;
            self.changed.notified().await;
        }
    }
}

/// A stored request under today's policy, which may differ from the one that accepted it.
pub struct Routed {
    pub route: Arc<Route>,
    pub method: Method,
    pub target: PathAndQuery,
}

impl Routed {
    pub fn find(policy: &Policy, upstream: &str, request: &StoredRequest) -> Option<Self> {
        Self::of(policy.upstream(upstream)?, request)
    }

    pub fn of(upstream: &Upstream, request: &StoredRequest) -> Option<Self> {
        let target = format!("{}{}", if request.is_bare() { "/" } else { "" }, request.target);
        let (method, target): (Method, PathAndQuery) =
            (request.method.parse().ok()?, target.parse().ok()?);
        let route = upstream.routes.get(upstream.route_index(&method, target.path()))?.clone();
        Some(Self { route, method, target })
    }
}
