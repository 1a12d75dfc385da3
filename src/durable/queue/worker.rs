//! Delivers one upstream's jobs, so that a slow upstream holds up no other.
//!
//! A worker sleeps until it is woken, a send ends or its next job is due. It never polls.

use std::{future, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{
    RoundResult, Routed,
    account_holds::{AccountHolds, JobOrigin},
    places::{PLACES, Places},
    round,
    schedule::{self, QueueTerms},
};
use crate::{
    durable::{Durable, story, unknown},
    policy::{Class, Effect},
    proxy::{Call, Code, Inquiry, pipeline},
    store::{
        FencingToken, Job, JobHead, JobId, JobState, KeyOutcome, Store, StoredRequest, Time,
        retry_until_ok,
    },
    util::memory::{self, Watermark},
};

/// No more jobs are taken while the bodies of those under way hold this much.
const MAX_BYTES: usize = 16 << 20;
/// The same, when memory is full.
const MIN_BYTES: usize = 256 << 10;
/// How long a job that seawall itself turned back keeps its place. Behind an open breaker, a long
/// queue would otherwise be read and rewritten as fast as the disk allows.
const TURNED_BACK_PAUSE: Duration = Duration::from_millis(100);
/// Timers follow the monotonic clock, and due times a wall clock that can be set or suspended.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub struct QueueWorker {
    upstream: String,
    durable: Arc<Durable>,
    store: Arc<Store>,
    holds: Mutex<AccountHolds>,
    places: Places,
}

/// How a job was left by its turn.
enum Advanced {
    Decided,
    /// By seawall itself.
    TurnedBack,
    Looking(Inquiry, QueueTerms),
}

impl QueueWorker {
    pub fn new(upstream: &str, durable: Arc<Durable>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            upstream: upstream.to_owned(),
            durable,
            store,
            holds: Mutex::default(),
            places: Places::default(),
        })
    }

    pub async fn run(self: Arc<Self>, wake: Arc<Notify>) {
        let mut sends = JoinSet::new();
        let mut bytes = 0;
        while !self.durable.queue.stop.is_cancelled() {
            let mut next_due = None;
            let most_bytes = memory::room_below(Watermark::Full).clamp(MIN_BYTES, MAX_BYTES);
            if sends.len() < PLACES && bytes < most_bytes {
                let (limit, ticket) = (PLACES - sends.len(), FencingToken::random());
                let jobs;
                (jobs, next_due) = retry_until_ok(|| {
                    self.store.take(&self.upstream, limit, ticket, self.durable.now())
                })
                .await;
                for job in jobs {
                    let request = job.as_ref().ok().and_then(|job| job.request.as_ref());
                    let size = request.map_or(0, |request| request.body.len());
                    bytes += size;
                    let worker = Arc::clone(&self);
                    sends.spawn(async move {
                        match job {
                            Ok(job) => worker.process_or_recover(job).await,
                            Err(head) => worker.dead_letter(*head, ticket).await,
                        }
                        size
                    });
                }
            }
            tokio::select! {
                biased;
                Some(first) = sends.join_next() => {
                    let others = std::iter::from_fn(|| sends.try_join_next());
                    bytes -= [first].into_iter().chain(others).flatten().sum::<usize>();
                }
                () = wake.notified() => {}
                () = until(next_due, self.durable.now()) => {}
                () = self.durable.queue.stop.cancelled() => {}
            }
        }
        while sends.join_next().await.is_some() {}
    }

    async fn process_or_recover(self: &Arc<Self>, job: Job) {
        let (id, ticket) = (job.head.id, job.ticket);
        if AssertUnwindSafe(self.process(job)).catch_unwind().await.is_err() {
            self.recover(id, ticket).await;
        }
    }

    async fn process(self: &Arc<Self>, mut job: Job) {
        let Some(request) = job.request.take() else {
            return self.dead_letter(job.head, job.ticket).await;
        };
        match self.advance(&mut job, request).await {
            Advanced::Decided => self.save(job).await,
            Advanced::TurnedBack => {
                self.save(job).await;
                self.durable.queue.stop.run_until_cancelled(sleep(TURNED_BACK_PAUSE)).await;
            }
            Advanced::Looking(inquiry, terms) => {
                let worker = Arc::clone(self);
                self.durable.queue.tasks.spawn(async move {
                    worker.durable.await_record(&worker.store, &mut job, inquiry, &terms).await;
                    worker.save(job).await;
                });
            }
        }
    }

    /// After a panic, as after a crash, the stored job says whether a send may have been made.
    async fn recover(&self, id: JobId, ticket: FencingToken) {
        let stored = retry_until_ok(|| self.store.job(id, false)).await;
        let Some(mut job) = stored.filter(|job| job.ticket == ticket) else { return };
        let now = self.durable.now();
        let result = RoundResult::broken_off(&job, Code::InternalError.into(), now);
        schedule::after_round(&mut job, result, &QueueTerms::of(None), now, fastrand::f64());
        self.save(job).await;
    }

    async fn save(&self, mut job: Job) {
        if job.head.state == JobState::Dead {
            self.give_up_key(&mut job).await;
        }
        let version = FencingToken::random();
        if retry_until_ok(|| self.store.update(&job, version)).await {
            story::note(&job);
            self.report(&job.head, &job.progress.correlation_id);
        }
    }

    /// Runs a round, if the job may have one.
    async fn advance(&self, job: &mut Job, request: StoredRequest) -> Advanced {
        let (durable, snapshot) = (&self.durable, Arc::clone(&self.durable.proxy.snapshot()));
        let routed =
            snapshot.policy.upstream(&self.upstream).and_then(|it| Routed::of(it, &request));
        let terms = QueueTerms::of(routed.as_ref().map(|it| &*it.route));

        let mut call = durable.restore(job, request);
        let has_effect = call.as_ref().is_none_or(|call| call.effect() != Effect::None);
        schedule::note_interruption(job, has_effect, durable.now());
        call.iter_mut().for_each(|call| round::resume(call, job));
        let is_known = !job.progress.sends.is_unknown();
        let may_send = call.as_ref().map_or(is_known, |call| durable.may_send(call, job));
        if let (false, Some(call), Some(lost)) = (may_send, &call, &job.progress.lost_send)
            && let Some(inquiry) =
                pipeline::resume_inquiry(&durable.proxy, call, lost, durable.now())
        {
            return Advanced::Looking(inquiry, terms);
        }
        if !schedule::before_round(job, &terms, may_send, durable.now()) {
            return Advanced::Decided;
        }
        let (result, inquiry) = match call {
            Some(call) => {
                let (origin, waiting) = (origin(job, &call), call.route.state.waiting.get());
                let Some(_place) = self.places.take(origin.account, waiting, Instant::now()) else {
                    schedule::make_way(job, durable.now());
                    return Advanced::TurnedBack;
                };
                self.round_unless_held(job, origin, call).await
            }
            // A reload, or a replica with a newer policy, may yet know the upstream.
            None => (RoundResult::turned_back(Code::UnknownUpstream.into(), durable.now()), None),
        };
        if let Some(inquiry) = inquiry {
            schedule::lose_reply(job, result);
            return Advanced::Looking(inquiry, terms);
        }
        let turned_back = result.round.attempts == 0 && result.may_pass;
        schedule::after_round(job, result, &terms, durable.now(), fastrand::f64());
        if turned_back { Advanced::TurnedBack } else { Advanced::Decided }
    }

    async fn round_unless_held(
        &self,
        job: &mut Job,
        origin: JobOrigin,
        call: Call,
    ) -> (RoundResult, Option<Inquiry>) {
        let now = self.durable.now();
        if let Some(hold) = self.holds.lock().hold(origin, now) {
            return (RoundResult::held(job, hold, now), None);
        }
        let (result, inquiry) = self.durable.round(&self.store, job, call).await;
        self.holds.lock().learn(origin, &result.round);
        (result, inquiry)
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
        let outcome = KeyOutcome::of_failure(job.progress.sends.is_unknown());
        retry_until_ok(|| self.store.settle(&key, ticket, &outcome, self.durable.now())).await;
    }

    /// A damaged job cannot be sent, and must not stay in the way of the rest.
    async fn dead_letter(&self, mut head: JobHead, from: FencingToken) {
        schedule::damaged(&mut head, self.durable.now());
        let version = FencingToken::random();
        retry_until_ok(|| self.store.dead_letter(head.clone(), from, version)).await;
        self.report(&head, "");
    }

    fn report(&self, head: &JobHead, correlation_id: &str) {
        self.durable.queue.note_change(None);
        let end = head.death.as_ref().map(|death| death.class);
        if let Some(class) = end.or((head.state == JobState::Done).then_some(Class::Success))
            && let Some(upstream) = self.durable.proxy.snapshot().upstream(&head.upstream)
        {
            upstream.state.metrics.count_queued(&head.route, class);
        }
        if head.is_unknown() {
            unknown::log(head, correlation_id);
        }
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

fn origin(job: &Job, call: &Call) -> JobOrigin {
    let view = call.view();
    let parts = view.trusted_parts().chain(view.account_parts());
    let account = view.digest_of(parts).and(call.destination().address.as_bytes());
    let was_refused = schedule::was_refused(job);
    JobOrigin { job: job.head.id, account, doubts: view.doubts(), was_refused }
}

async fn until(due: Option<Time>, now: Time) {
    match due {
        Some(due) => sleep(due.since(now).min(MAX_SLEEP)).await,
        None => future::pending().await,
    }
}
