//! The list of writes that may or may not have happened.
//!
//! An entry is a dead job: a dead letter of unknown outcome, or else an *unconfirmed* write, whose
//! request is masked. A live call is listed in memory before its caller is answered, and moves to
//! the store if one is open. Nothing but a [`Finding`] or old age takes an entry off the list.

mod excerpt;
mod finding;
mod memory;
mod read;
mod repeats;

use std::sync::Arc;

pub use finding::Finding;
use memory::MemoryList;
use parking_lot::Mutex;
pub use read::{Entry, Page, Place};
use repeats::HarmlessRepeats;
use tokio::{runtime::Handle, sync::RwLock};

use super::{
    Durable,
    queue::{RoundResult, schedule},
    story,
};
use crate::{
    policy::Class,
    proxy::{Call, Outcome},
    store::{ClaimState, Error, Job, JobHead, JobId, Key, KeyOutcome, Store, retry_until_ok},
};

/// An upstream with this many in the store keeps further ones in memory. An outage must not take
/// the room that keys need.
const MAX_STORED: u64 = 10_000;

#[derive(Default)]
pub(super) struct UnknownList {
    memory: Mutex<MemoryList>,
    /// Shared while entries move to the store, and taken alone to resolve one that is in memory.
    moving: RwLock<()>,
    repeats: HarmlessRepeats,
}

/// Lists a call that is dropped, as when its caller leaves, while a send of it is unanswered.
pub struct Watch<'c>(Option<(&'c Arc<Durable>, &'c Call)>);

impl Watch<'_> {
    pub fn end(mut self, outcome: &Outcome) {
        if let Some((durable, call)) = self.0.take() {
            durable.note_end(call, None, outcome);
        }
    }

    pub(super) fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if let Some((durable, call)) = self.0.filter(|(_, call)| call.may_have_happened()) {
            durable.list_broken_off(call, None, "caller_left");
        }
    }
}

impl Durable {
    pub fn watch<'c>(self: &'c Arc<Self>, call: &'c Call) -> Watch<'c> {
        Watch(Some((self, call)))
    }

    /// For an ordinary call that leaves no dead letter.
    pub(super) fn note_end(self: &Arc<Self>, call: &Call, key: Option<Key>, outcome: &Outcome) {
        if outcome.unknown {
            self.list(call, key, RoundResult::of(call, outcome, self.now()));
        } else if outcome.class == Class::Success && !outcome.is_sent_elsewhere() {
            self.supersede(self.unknown.repeats.take(call));
        }
    }

    /// For a call that has no outcome. A round of the queue is listed as its job.
    pub(super) fn list_broken_off(self: &Arc<Self>, call: &Call, key: Option<Key>, cause: &str) {
        if !call.is_round() {
            self.list(call, key, RoundResult::cut_off(call.history(), cause, self.now()));
        }
    }

    /// A crash leaves only a hash of a write. Its first repeat shows what the write was.
    pub fn list_interrupted(self: &Arc<Self>, repeat: &Call, key: Option<Key>) {
        self.list_broken_off(repeat, key, "interrupted");
    }

    pub(super) async fn list_if_orphaned(
        self: &Arc<Self>,
        store: &Store,
        call: &Call,
        key: &Key,
    ) -> Result<(), Error> {
        let orphan = async || {
            let claim = store.open_claim(key, self.now()).await?;
            Ok::<_, Error>(claim.filter(|claim| claim.state == ClaimState::Orphaned))
        };
        if orphan().await?.is_none() {
            return Ok(());
        }
        // Repeats that come together must not each list it.
        let _alone = self.unknown.moving.write().await;
        if let Some(claim) = orphan().await? {
            store.settle(key, claim.ticket, &KeyOutcome::Unknown, self.now()).await?;
            self.list_interrupted(call, Some(*key));
        }
        Ok(())
    }

    fn list(self: &Arc<Self>, call: &Call, key: Option<Key>, result: RoundResult) {
        let id = self.list_in_memory(call, key, result);
        self.supersede(self.unknown.repeats.replace(call, id));
        let has_room = self.queue.stored_unknown(&call.route.upstream.name) < MAX_STORED;
        if self.store.opened().is_some() && has_room {
            self.in_background(move |durable| async move {
                let store = async {
                    let Some(job) = durable.unknown.in_memory(id) else { return Ok(()) };
                    let upstream = job.head.upstream.clone();
                    durable
                        .add_job(job, None)
                        .await
                        .map(|_| durable.queue.note_stored_unknown(upstream))
                };
                // If the store refuses it, it stays in memory.
                let _ = durable.unknown.hand_over(id, store).await;
            });
        }
    }

    pub(super) fn list_in_memory(
        self: &Arc<Self>,
        call: &Call,
        key: Option<Key>,
        result: RoundResult,
    ) -> JobId {
        let mut job = self.record_of(call, key);
        job.head.id = call.record_id();
        job.head.queued_at = self.now().minus(call.began.elapsed());
        schedule::unconfirmed(&mut job, result, self.now());
        excerpt::mask(&mut job, call);
        log(&job.head, &job.progress.correlation_id);
        self.unknown.memory.lock().add(job);
        self.resolve_if_found(call);
        call.record_id()
    }

    /// Shutdown does not wait for the looks.
    fn resolve_if_found(self: &Arc<Self>, call: &Call) {
        let Some((inquiry, runtime)) = call.inquiry().zip(Handle::try_current().ok()) else {
            return;
        };
        let (durable, id) = (Arc::clone(self), call.record_id());
        runtime.spawn(async move {
            if let Some(record) = inquiry.ended().await {
                retry_until_ok(|| durable.resolve(id, Finding::Found(record.clone().into()))).await;
            }
        });
    }

    fn supersede(self: &Arc<Self>, earlier: Option<JobId>) {
        if let Some(id) = earlier {
            self.in_background(move |durable| async move {
                // If this fails, a person has one more to look at.
                let _ = durable.resolve(id, Finding::Repeated).await;
            });
        }
    }

    /// Shutdown waits for it. There is no runtime for a call that is dropped as the process ends.
    fn in_background<F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let Ok(runtime) = Handle::try_current() else { return };
        let (open, work) = (self.proxy.workload.begin(), work(Arc::clone(self)));
        runtime.spawn(async move {
            work.await;
            drop(open);
        });
    }
}

impl UnknownList {
    /// Takes an entry out of memory once `store` has stored it, or a dead letter in its place.
    pub async fn hand_over<E>(
        &self,
        id: JobId,
        store: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        let _moving = self.moving.read().await;
        store.await?;
        self.memory.lock().remove(id);
        Ok(())
    }

    pub fn in_memory(&self, id: JobId) -> Option<Job> {
        self.memory.lock().get(id).cloned()
    }

    /// Those in memory, each with how well the text names it.
    pub fn search(&self, text: &str) -> Vec<story::Hit> {
        let memory = self.memory.lock();
        memory.iter().filter_map(|job| story::Names::of(job).hit(&job.head, text)).collect()
    }
}

pub(super) fn log(head: &JobHead, correlation_id: &str) {
    tracing::warn!(
        message = "outcome unknown",
        upstream = head.upstream,
        route = head.route,
        correlation_id,
        id = %head.id,
        advice = "check with the provider; `seawall unknown show` has the request",
    );
}
