//! All that seawall has learnt of one upstream. It survives a reload.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    admission::{
        Gate, LimitLedger, NarrowPauses, OverloadMeter, Pacers, ScopedBreaker, Switch, SwitchCell,
    },
    findings::Findings,
    latency::KindLatency,
    peers::Peers,
    remembered::RulesInUse,
    repeats::{HeldInquiries, Holds},
    settle::Settling,
};
use crate::{
    guard::{
        BreakerState, Budget, BufferShare, Bulkhead, CriticalErrors, FailedRequests, HedgeBudget,
        Limiter, Pacer,
    },
    store::HoldFolder,
    telemetry::{SavingsMetrics, TokenMetrics, UpstreamMetrics},
    util::{Scopes, WaitLine},
};

pub struct UpstreamState {
    pub name: Arc<str>,
    pub metrics: UpstreamMetrics,
    pub tokens: TokenMetrics,
    pub savings: SavingsMetrics,
    pub findings: Findings,
    pub switch: SwitchCell,
    /// Some call has reached it as `/HOST/…` on the shared port.
    pub is_called_by_host: AtomicBool,
    pub breakers: Scopes<ScopedBreaker>,
    pub pacers: Pacers,
    pub narrow_pauses: NarrowPauses,
    pub repeat_holds: Holds,
    pub(super) held_inquiries: HeldInquiries,
    pub settling: Settling,
    pub critical_errors: CriticalErrors,
    pub(super) failed_requests: FailedRequests,
    pub(super) limiters: Scopes<Gate<Limiter>>,
    pub(super) ledger: Arc<LimitLedger>,
    pub(super) bulkheads: Scopes<Gate<Bulkhead>>,
    pub overloads: Scopes<Gate<OverloadMeter>>,
    pub(super) budget: Mutex<Budget>,
    /// By route.
    pub(super) hedge_budgets: Scopes<Mutex<HedgeBudget>>,
    pub(super) latencies: Scopes<KindLatency>,
    pub(super) buffer: BufferShare,
    /// By credential, those that wait for room in the buffer. The tickets are of calls that hold
    /// some while they wait to be sent.
    pub(super) buffer_lines: Scopes<WaitLine>,
    /// Held by the one call that may wait for more of the buffer while it holds some.
    pub(super) buffer_turn: tokio::sync::Mutex<()>,
    pub(super) remembering: RulesInUse,
    /// `None` without Redis.
    pub(super) peers: Option<Arc<dyn Peers>>,
    pub waiting: Gauge,
    pub in_flight: Gauge,
    pub(super) retries_in_flight: Gauge,
    shadow: OnceLock<Arc<Self>>,
    /// Its guards hold nothing back, so nobody is told when they trip.
    pub(super) is_shadow: bool,
}

/// What all the upstreams of a process share.
#[derive(Clone, Default)]
pub struct Commons {
    pub buffer: Arc<AtomicUsize>,
    pub ledger: Arc<LimitLedger>,
    /// `None` without Redis.
    pub peers: Option<Arc<dyn Peers>>,
    pub hold_folder: Option<HoldFolder>,
}

#[derive(Default)]
pub struct Gauge(AtomicUsize);

/// Counts in its gauge for as long as it lives.
pub struct Counted<'g>(&'g Gauge);

impl UpstreamState {
    pub(super) fn new(name: &Arc<str>, commons: &Commons) -> Self {
        let Commons { buffer: common_buffer, ledger, peers, hold_folder } = commons.clone();
        Self {
            name: Arc::clone(name),
            metrics: UpstreamMetrics::new(name),
            tokens: TokenMetrics::default(),
            savings: SavingsMetrics::default(),
            findings: Findings::default(),
            switch: SwitchCell::default(),
            is_called_by_host: false.into(),
            breakers: Scopes::default(),
            pacers: Pacers::default(),
            narrow_pauses: NarrowPauses::default(),
            repeat_holds: Holds::kept_in(hold_folder, name),
            held_inquiries: HeldInquiries::default(),
            settling: Settling::default(),
            critical_errors: CriticalErrors::default(),
            failed_requests: FailedRequests::default(),
            limiters: Scopes::default(),
            ledger,
            bulkheads: Scopes::default(),
            overloads: Scopes::default(),
            budget: Mutex::new(Budget::new(Instant::now())),
            hedge_budgets: Scopes::default(),
            latencies: Scopes::default(),
            buffer: BufferShare::new(common_buffer),
            buffer_lines: Scopes::default(),
            buffer_turn: Default::default(),
            remembering: RulesInUse::default(),
            peers,
            waiting: Gauge::default(),
            in_flight: Gauge::default(),
            retries_in_flight: Gauge::default(),
            shadow: OnceLock::new(),
            is_shadow: false,
        }
    }

    /// The guards that observed calls consult. They have no peers and no files, so what they
    /// learn reaches no enforced call, here or at another replica.
    pub(super) fn shadow(&self) -> &Arc<Self> {
        let apart = || Self::new(&self.name, &Commons::default());
        self.shadow.get_or_init(|| Arc::new(Self { is_shadow: true, ..apart() }))
    }

    /// The kill switch if it is set, else the worst of the breakers.
    pub fn breaker_state(&self, now: Instant) -> BreakerState {
        match self.switch.get() {
            Switch::Open => BreakerState::Open,
            Switch::Closed => BreakerState::Closed,
            Switch::Auto => {
                let states = self.breakers.iter().map(|scope| scope.breaker.lock().state(now));
                states.max().unwrap_or(BreakerState::Closed)
            }
        }
    }

    /// The learned concurrency of the services that are overloaded, if any is.
    pub fn overload_limit(&self, now: Instant) -> Option<u32> {
        let limits = self.overloads.iter().filter_map(|gate| gate.read(|meter| meter.limit(now)));
        limits.reduce(u32::saturating_add)
    }

    pub fn paused_scopes(&self, now: Instant) -> usize {
        let paused = |pacer: &Arc<Gate<Pacer>>| pacer.read(|p| p.paused_until(now)).is_some();
        self.pacers.iter().filter(paused).count() + self.narrow_pauses.ends(now).count()
    }
}

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn count(&self) -> Counted<'_> {
        self.raise();
        Counted(self)
    }

    pub(super) fn raise(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub(super) fn lower(&self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.lower();
    }
}
