//! What calls and the background tasks share. Calls only change it and go on; the tasks sync it
//! with Redis.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    due_set::DueSet,
    event::{EncodedReply, PeerEvent, PeerEventKind, Refused},
    lease::{Ask, Due, Grant, Lease, LimitTerms},
    outbox::EventOutbox,
    share::QuotaShare,
};
use crate::{
    guard::{Allowance, Blocked, Cost, Meter, ThrottleReport},
    policy::RateLimit,
    proxy::{Gate, Peers, RefusalRun, SharedLimit},
    util::{Digest, Forgettable, Scopes},
};

/// However short `throttle.max_wait` is, a call may wait out [`Lease::ANSWER_WITHIN`].
const MIN_WAIT: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct FleetState {
    pub outbox: EventOutbox,
    leases: Scopes<Gate<ScheduledLease>>,
    context: Arc<LeaseContext>,
    shares: Scopes<Mutex<QuotaShare>>,
    shares_due: DueSet,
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

    /// Waits until some shares have calls to report.
    pub async fn next_shares(&self, most: usize) -> Vec<(Digest, Arc<Mutex<QuotaShare>>)> {
        let scopes = self.shares_due.next(most).await;
        scopes.into_iter().filter_map(|scope| Some((scope, self.shares.get(scope)?))).collect()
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

    fn post(&self, upstream: &str, scope: Digest, lasts: Duration, kind: PeerEventKind) {
        let event = PeerEvent { upstream: upstream.to_owned(), scope, lasts, kind };
        self.outbox.post(event, Instant::now());
    }
}

impl Peers for FleetState {
    fn limit(&self, scope: Digest, limit: &RateLimit, now: Instant) -> Arc<Gate<dyn SharedLimit>> {
        self.lease(scope, LimitTerms::of(limit), now)
    }

    fn share_out(&self, scope: Digest, allowances: &mut [Allowance], now: Instant) {
        if allowances.is_empty() {
            return;
        }
        let is_short = QuotaShare::is_short(allowances);
        let share = match is_short {
            true => Some(self.shares.get_or_make(scope, now, || Mutex::new(QuotaShare::new(now)))),
            false => self.shares.get(scope),
        };
        let Some(mut share) = share.as_deref().map(Mutex::lock) else { return };
        self.shares_due.list(scope, share.answered(now, is_short), now);
        share.narrow(allowances);
    }

    fn paused(&self, upstream: &str, scope: Digest, lasts: Duration, why: Option<ThrottleReport>) {
        self.post(upstream, scope, lasts, PeerEventKind::Pause(why));
    }

    fn paused_narrowly(&self, upstream: &str, scope: Digest, lasts: Duration) {
        self.post(upstream, scope, lasts, PeerEventKind::NarrowPause);
    }

    fn breaker_opened(&self, upstream: &str, scope: Digest) {
        self.post(upstream, scope, Duration::ZERO, PeerEventKind::BreakerOpened);
    }

    fn refused(&self, upstream: &str, key: Digest, lasts: Duration, run: RefusalRun) {
        let (rule, reply) = (run.rule.to_owned(), run.reply.map(EncodedReply::new));
        let refused = Refused { rule, count: run.count, reply };
        self.post(upstream, key, lasts, PeerEventKind::Refused(refused));
    }

    fn succeeded(&self, upstream: &str, key: Digest) {
        self.post(upstream, key, Duration::ZERO, PeerEventKind::Succeeded);
    }

    fn held_repeats(&self, upstream: &str, write: Digest, lasts: Duration, repeats: u32) {
        self.post(upstream, write, lasts, PeerEventKind::RepeatsHeld { repeats });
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
    fn plan_wait(&mut self, now: Instant, wanted: Instant, latest: Instant) -> Instant {
        let deadline = wanted.max(now + MIN_WAIT).min(latest);
        self.lease.patience = deadline.duration_since(now);
        deadline
    }
}

impl Forgettable for Mutex<QuotaShare> {
    fn is_at_rest(&self, now: Instant) -> bool {
        self.lock().is_over(now)
    }
}
