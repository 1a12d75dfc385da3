//! Delivers one upstream's jobs, so that a slow upstream holds up no other.
//!
//! A lane sleeps until it is woken, a send ends or its next job is due. It never polls.

use std::{future, sync::Arc, time::Duration};

use tokio::{sync::Notify, task::JoinSet, time::sleep};

use super::{
    Clearance, Courier, Delivery, Queue,
    schedule::{self, Terms},
};
use crate::store::{
    FencingToken, Job, JobHead, JobState, KeyOutcome, Store, StoredRequest, Time, retry_until_ok,
};

/// Jobs in line or being sent at once.
const MAX_SENDS: usize = 64;
/// No more jobs are taken while the bodies of those under way hold this much.
const MAX_BYTES: usize = 16 << 20;
/// How long a job that seawall itself turned back keeps its place. Behind an open breaker, a long
/// queue would otherwise be read and rewritten as fast as the disk allows.
const TURNED_BACK_PAUSE: Duration = Duration::from_millis(100);
/// Timers follow the monotonic clock, and due times a wall clock that can be set or suspended.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub struct Lane {
    pub upstream: String,
    pub queue: Arc<Queue>,
    pub store: Arc<Store>,
    pub courier: Arc<dyn Courier>,
}

impl Lane {
    pub async fn run(self: Arc<Self>, wake: Arc<Notify>) {
        let mut sends = JoinSet::new();
        let mut bytes = 0;
        while !self.queue.stop.is_cancelled() {
            let mut next_due = None;
            if sends.len() < MAX_SENDS && bytes < MAX_BYTES {
                let (limit, ticket) = (MAX_SENDS - sends.len(), FencingToken::random());
                let jobs;
                (jobs, next_due) =
                    retry_until_ok(|| self.store.take(&self.upstream, limit, ticket, Time::now()))
                        .await;
                for job in jobs {
                    let request = job.as_ref().ok().and_then(|job| job.request.as_ref());
                    let size = request.map_or(0, |request| request.body.len());
                    bytes += size;
                    let lane = self.clone();
                    sends.spawn(async move {
                        match job {
                            Ok(job) => lane.carry(job).await,
                            Err(head) => lane.bury(*head, ticket).await,
                        }
                        size
                    });
                }
            }
            tokio::select! {
                Some(first) = sends.join_next() => {
                    let others = std::iter::from_fn(|| sends.try_join_next());
                    bytes -= [first].into_iter().chain(others).flatten().sum::<usize>();
                }
                () = wake.notified() => {}
                () = until(next_due) => {}
                () = self.queue.stop.cancelled() => {}
            }
        }
        while sends.join_next().await.is_some() {}
    }

    async fn carry(&self, mut job: Job) {
        let Some(request) = job.request.take() else {
            return self.bury(job.head, job.ticket).await;
        };
        let terms = Terms::of(self.courier.route(&self.upstream, &request));
        let mut turned_back = false;
        if schedule::before_round(&mut job, &terms, Time::now()) {
            let delivery = self.round(&job, request).await;
            turned_back = delivery.round.attempts == 0 && delivery.may_pass;
            schedule::after_round(&mut job, delivery, &terms, Time::now(), fastrand::f64());
        }
        if job.head.state == JobState::Dead {
            self.give_up_key(&mut job).await;
        }
        let version = FencingToken::random();
        if retry_until_ok(|| self.store.update(&job, version)).await {
            self.report(&job.head, &job.progress.correlation_id);
        }
        if turned_back {
            self.queue.stop.run_until_cancelled(sleep(TURNED_BACK_PAUSE)).await;
        }
    }

    async fn round(&self, job: &Job, request: StoredRequest) -> Delivery {
        let (clearance, give_up) = (Arc::new(Clearance::default()), self.queue.stop.child_token());
        let mark_as_sent = async {
            clearance.asked().await;
            let mut marked = job.clone();
            marked.progress.sending = true;
            // It fails if the store does, or if another replica has taken this one for dead.
            if self.store.update(&marked, job.ticket).await == Ok(true) {
                clearance.give();
                future::pending().await
            }
        };
        let mut delivery = self.courier.deliver(job, request, clearance.clone(), give_up.clone());
        tokio::select! {
            delivery = &mut delivery => return delivery,
            () = mark_as_sent => {}
            () = sleep(job.progress.expires.since(Time::now())) => {}
        }
        give_up.cancel();
        delivery.await
    }

    /// Before the death is recorded, so that no replay can meet the job's own claim.
    async fn give_up_key(&self, job: &mut Job) {
        let Some((key, ticket)) = job.progress.key.zip(job.progress.holds_key.take()) else {
            return;
        };
        // After a stall, another replica may have taken the job over and delivered it.
        let stored = retry_until_ok(|| self.store.job(job.head.id, false)).await;
        if stored.is_none_or(|stored| stored.ticket != job.ticket) {
            return;
        }
        let fate =
            if job.progress.unknown { KeyOutcome::Unknown } else { KeyOutcome::DidNotHappen };
        retry_until_ok(|| self.store.settle(&key, ticket, &fate, Time::now())).await;
    }

    /// A damaged job cannot be sent, and must not stay in the way of the rest.
    async fn bury(&self, mut head: JobHead, from: FencingToken) {
        schedule::damaged(&mut head, Time::now());
        let version = FencingToken::random();
        retry_until_ok(|| self.store.bury(head.clone(), from, version)).await;
        self.report(&head, "");
    }

    fn report(&self, head: &JobHead, correlation_id: &str) {
        self.queue.note_change(None);
        if let Some(death) = &head.death {
            tracing::warn!(
                correlation_id,
                upstream = head.upstream,
                route = head.route,
                class = %death.class,
                rule = death.rule,
                reason = %death.reason,
                id = %head.id,
                "a queued call became a dead letter"
            );
        }
    }
}

async fn until(due: Option<Time>) {
    match due {
        Some(due) => sleep(due.since(Time::now()).min(MAX_SLEEP)).await,
        None => future::pending().await,
    }
}
