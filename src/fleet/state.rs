//! What calls and the background tasks share. Calls only change it and go on; the tasks sync it
//! with Redis.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::{
    due_set::DueSet,
    event::{EncodedReply, PeerEvent, PeerEventKind, Refused},
    lease::{Ask, Due, Grant, Lease, LimitTerms},
    outbox::EventOutbox,
};
use crate::{
    guard::{Blocked, ContentWrite, Cost, Footprint, Meter, RefusalRun},
    policy::RateLimit,
    proxy::{Gate, Peers, SharedLimit},
    util::{Digest, Scopes},
};

/// However short `throttle.max_wait` is, a call may wait out [`Lease::ANSWER_WITHIN`].
const MIN_WAIT: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct FleetState {
    pub outbox: EventOutbox,
    leases: Scopes<Gate<ScheduledLease>>,
    context: Arc<LeaseContext>,
}

/// What every lease needs to reach.
#[derive(Default)]
struct LeaseContext {
    replicas: AtomicU32,
    due: DueSet,
}

/// A lease that lists itself as due when it has something to ask.
pub struct ScheduledLease {
    pub lease: Lease,
    scope: Digest,
    listed: Due,
    context: Arc<LeaseContext>,
}

/// A lease's request to its bucket, which must be given its [`LeaseRequest::answer`].
pub struct LeaseRequest {
    pub scope: Digest,
    pub ask: Ask,
    gate: Arc<Gate<ScheduledLease>>,
}

impl FleetState {
    /// As last counted, this one included.
    pub fn replicas(&self) -> u32 {
        self.context.replicas.load(Relaxed).max(1)
    }

    pub fn set_replicas(&self, count: u32) {
        self.context.replicas.store(count, Relaxed);
    }

    /// Waits until some leases are due, which may then turn out to have nothing to ask.
    pub async fn next_lease_requests(&self, most: usize) -> Vec<LeaseRequest> {
        let (scopes, now) = (self.context.due.next(most).await, Instant::now());
        let request = |scope| {
            let gate = self.leases.get(scope)?;
            let ask = gate.update(|leased| leased.attend(now, |lease| lease.ask(now)))?;
            Some(LeaseRequest { scope, ask, gate })
        };
        scopes.into_iter().filter_map(request).collect()
    }

    pub(super) fn lease(
        &self,
        scope: Digest,
        terms: LimitTerms,
        now: Instant,
    ) -> Arc<Gate<ScheduledLease>> {
        self.leases.get_or_make(scope, now, || {
            let (lease, context) = (Lease::new(terms, now), Arc::clone(&self.context));
            Gate::new(ScheduledLease { lease, scope, listed: Due::Never, context })
        })
    }

    pub(super) fn post(&self, upstream: &str, scope: Digest, lasts: Duration, kind: PeerEventKind) {
        let event = PeerEvent { upstream: upstream.to_owned(), scope, lasts, kind };
        self.outbox.post(event, Instant::now());
    }
}

impl Peers for FleetState {
    fn limit(&self, scope: Digest, limit: &RateLimit, now: Instant) -> Arc<Gate<dyn SharedLimit>> {
        let gate = self.lease(scope, LimitTerms::of(limit), now);
        if limit.is_lasting() {
            gate.update(|leased| leased.lease.is_lasting = true);
        }
        gate
    }

    fn paused(&self, upstream: &str, scope: Digest, lasts: Duration, footprint: Footprint) {
        self.post(upstream, scope, lasts, PeerEventKind::Stalled(footprint));
    }

    fn paused_narrowly(&self, upstream: &str, scope: Digest, lasts: Duration) {
        self.post(upstream, scope, lasts, PeerEventKind::NarrowPause);
    }

    fn breaker_opened(&self, upstream: &str, scope: Digest) {
        self.post(upstream, scope, Duration::ZERO, PeerEventKind::BreakerOpened);
    }

    fn refused(&self, upstream: &str, key: Digest, rule: &str, run: RefusalRun) {
        let (rule, reply) = (rule.to_owned(), run.answer.map(EncodedReply::new));
        let refused = Refused { rule, count: run.count, reply };
        self.post(upstream, key, run.lasts, PeerEventKind::Refused(refused));
    }

    fn succeeded(&self, upstream: &str, key: Digest) {
        self.post(upstream, key, Duration::ZERO, PeerEventKind::Succeeded);
    }

    fn held_repeats(&self, upstream: &str, write: Digest, lasts: Duration, repeats: u32) {
        self.post(upstream, write, lasts, PeerEventKind::RepeatsHeld { repeats });
    }

    fn lifted_hold(&self, upstream: &str, write: Digest) {
        self.post(upstream, write, Duration::ZERO, PeerEventKind::HoldLifted);
    }

    fn ask_for_twins(&self, upstream: &str, write: &ContentWrite) -> usize {
        let ContentWrite { number, likeness, sent_at } = *write;
        let question = PeerEventKind::TwinsWanted { likeness, age: sent_at.elapsed() };
        self.post(upstream, Digest(number.into()), Duration::ZERO, question);
        self.replicas() as usize - 1
    }
}

impl LeaseRequest {
    /// `None` if Redis gave no answer.
    pub fn answer(self, grant: Option<Grant>, now: Instant) {
        self.gate.update(|leased| {
            leased.attend(now, |lease| match grant {
                Some(grant) => lease.granted(now, grant),
                None => lease.unanswered(now),
            });
        });
    }
}

impl ScheduledLease {
    /// For one that has been taken out of the due set.
    fn attend<T>(&mut self, now: Instant, change: impl FnOnce(&mut Lease) -> T) -> T {
        self.listed = Due::Never;
        self.with_lease(now, change)
    }

    fn with_lease<T>(&mut self, now: Instant, change: impl FnOnce(&mut Lease) -> T) -> T {
        self.lease.replicas = self.context.replicas.load(Relaxed);
        let result = change(&mut self.lease);
        let due = self.lease.due(now);
        if due > self.listed && self.context.due.list(self.scope, due, now) {
            self.listed = due;
        }
        result
    }
}

impl Meter for ScheduledLease {
    type Receipt = ();

    fn take(&mut self, now: Instant, cost: Cost) -> Result<(), Blocked> {
        self.with_lease(now, |lease| lease.take(now, cost))
    }

    fn earliest(&self, now: Instant, queued: Cost) -> Instant {
        self.lease.earliest(now, queued)
    }

    fn is_at_rest(&self, now: Instant) -> bool {
        self.lease.is_at_rest(now)
    }
}

impl SharedLimit for ScheduledLease {
    fn refund(&mut self, cost: Cost) {
        self.with_lease(Instant::now(), |lease| lease.refund(cost));
    }

    fn correct(&mut self, charged: Cost, used: u64) {
        self.with_lease(Instant::now(), |lease| lease.correct(charged, used));
    }

    fn plan_wait(&mut self, now: Instant, wanted: Instant, latest: Instant) -> Instant {
        let deadline = wanted.max(now + MIN_WAIT).min(latest);
        self.lease.patience = deadline.duration_since(now);
        deadline
    }
}
