//! The proxy's side of a fleet. Calls leave their business here and go on;
//! [`crate::fleet`] takes it to Redis in the background.

mod agenda;
mod news;
mod outbox;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use agenda::Agenda;
pub use news::{Event, News, Refused, Reply};
use outbox::Outbox;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{UpstreamState, admission::Gate};
use crate::{
    guard::{Allowance, Ask, Blocked, Cost, Due, Grant, Lease, LimitTerms, Meter, QuotaShare},
    util::{Digest, Forgettable, Scopes},
};

#[derive(Default)]
pub struct Peers {
    pub outbox: Outbox,
    leases: Scopes<Gate<Leased>>,
    desk: Arc<Desk>,
    shares: Scopes<Mutex<QuotaShare>>,
    shares_due: Agenda,
}

/// What every lease needs to reach.
#[derive(Default)]
struct Desk {
    replicas: AtomicU32,
    due: Agenda,
}

/// A lease that puts itself on the agenda.
pub struct Leased {
    pub lease: Lease,
    scope: Digest,
    listed: Due,
    desk: Arc<Desk>,
}

/// A lease's question, which must be given its [`Errand::answer`].
pub struct Errand {
    pub scope: Digest,
    pub ask: Ask,
    gate: Arc<Gate<Leased>>,
}

impl Peers {
    /// As last counted, this one included.
    pub fn replicas(&self) -> u32 {
        self.desk.replicas.load(Relaxed).max(1)
    }

    pub fn set_replicas(&self, count: u32) {
        self.desk.replicas.store(count, Relaxed);
    }

    /// Waits until some leases are due, which may then turn out to have nothing to ask.
    pub async fn next_errands(&self, most: usize) -> Vec<Errand> {
        let (scopes, now) = (self.desk.due.next(most).await, Instant::now());
        let errand = |scope| {
            let gate = self.leases.get(scope)?;
            let ask = gate.update(|leased| leased.attend(now, |lease| lease.ask(now)))?;
            Some(Errand { scope, ask, gate })
        };
        scopes.into_iter().filter_map(errand).collect()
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
    ) -> Arc<Gate<Leased>> {
        self.leases.get_or_make(scope, now, || {
            let (lease, desk) = (Lease::new(terms, now), Arc::clone(&self.desk));
            Gate::new(Leased { lease, scope, listed: Due::Never, desk })
        })
    }

    /// Counts an answer, and cuts the room that it reports down to this replica's share.
    pub(super) fn share_out(&self, scope: Digest, allowances: &mut [Allowance], now: Instant) {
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
}

impl UpstreamState {
    /// Does nothing outside a fleet.
    pub(super) fn tell_peers(&self, scope: Digest, lasts: Duration, event: impl FnOnce() -> Event) {
        if let Some(peers) = &self.peers {
            let news = News { upstream: self.name.to_string(), scope, lasts, event: event() };
            peers.outbox.post(news, Instant::now());
        }
    }
}

impl Errand {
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

impl Leased {
    /// For one that has been taken off the agenda.
    fn attend<T>(&mut self, now: Instant, business: impl FnOnce(&mut Lease) -> T) -> T {
        self.listed = Due::Never;
        self.with_lease(now, business)
    }

    fn with_lease<T>(&mut self, now: Instant, change: impl FnOnce(&mut Lease) -> T) -> T {
        self.lease.replicas = self.desk.replicas.load(Relaxed);
        let result = change(&mut self.lease);
        let due = self.lease.due(now);
        if due > self.listed && self.desk.due.list(self.scope, due, now) {
            self.listed = due;
        }
        result
    }
}

impl Meter for Leased {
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

impl Forgettable for Mutex<QuotaShare> {
    fn is_at_rest(&self, now: Instant) -> bool {
        self.lock().is_over(now)
    }
}
