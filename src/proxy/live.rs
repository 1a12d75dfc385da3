//! Joins the immutable policy to the state that outlives it.
//!
//! A reload swaps the [`Snapshot`]. Breakers, buckets and pauses belong to the [`UpstreamState`]
//! of the same name and pools to the [`Proxy`], so they carry over, and a call in flight keeps
//! the route that it began with.

use std::{
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use foldhash::HashMap;
use http::{Method, uri::Authority};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Commons, ScopedBreaker, UpstreamState, Workload, admission::RouteGates, balancer::PoolState,
    fallback::LastGood, latency::LatencySampler, observe::ShadowMemory, relay::Holders,
};
use crate::{
    guard::{BufferLimits, HedgeBudget, NegativeCache, SlowReads},
    policy::{Policy, Route, Target, Upstream},
    telemetry::RouteMetrics,
    upstream::{Dial, Pool},
    util::{Digest, Scopes},
};

type Dialer = Box<dyn Fn(&Target) -> Box<dyn Dial> + Send + Sync>;

pub struct Proxy {
    snapshot: ArcSwap<Snapshot>,
    pub workload: Workload,
    pub negative_cache: NegativeCache,
    pub(super) shadow: LazyLock<ShadowMemory>,
    commons: Commons,
    pub(super) last_good: Arc<LastGood>,
    pub(super) holders: Holders,
    pools: Scopes<Pool>,
    dialer: Dialer,
}

pub struct Snapshot {
    pub policy: Policy,
    upstreams: HashMap<Arc<str>, LiveUpstream>,
}

pub struct LiveUpstream {
    pub policy: Arc<Upstream>,
    pub state: Arc<UpstreamState>,
    buffer_limits: BufferLimits,
    /// Made on first use: a policy may have thousands.
    routes: Box<[OnceLock<Arc<LiveRoute>>]>,
}

/// A route with all that its calls would otherwise have to look up.
pub struct LiveRoute {
    pub policy: Arc<Route>,
    pub upstream: Arc<Upstream>,
    pub state: Arc<UpstreamState>,
    pub metrics: RouteMetrics,
    pub(super) buffer_limits: BufferLimits,
    pub(super) gates: RouteGates,
    pub(super) answer_time: AnswerTime,
    pub(super) slow_reads: Mutex<SlowReads>,
    pub(super) sampler: LatencySampler,
    pub(super) hedge_budget: Arc<Mutex<HedgeBudget>>,
    pub(super) pool: Arc<Pool>,
    /// Empty unless the route has a pool of upstreams.
    pub(super) members: PoolState,
    /// It is a member's route, as a pool's calls have it.
    pub(super) is_in_pool: bool,
    /// Present if its calls are only observed: the same route, with the shadow's guards.
    pub(super) shadow: Option<Arc<Self>>,
    observed: OnceLock<Arc<Self>>,
}

/// How long the route's last success took to its head, so that no call waits until it is too late
/// for an answer. It is noted only while some call is waiting.
#[derive(Default)]
pub(super) struct AnswerTime {
    micros: AtomicU64,
}

impl AnswerTime {
    pub fn note(&self, took: Duration) {
        self.micros.store(took.as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn with_margin(&self) -> Duration {
        Duration::from_micros(self.micros.load(Relaxed)) * 5 / 4
    }
}

impl Proxy {
    pub fn new(
        policy: Policy,
        dialer: impl Fn(&Target) -> Box<dyn Dial> + Send + Sync + 'static,
        commons: Commons,
    ) -> Arc<Self> {
        let negative_cache = NegativeCache::new(policy.limits.share(16, NegativeCache::MAX_BYTES));
        let last_good = LastGood::new(&policy.limits).into();
        let snapshot = Snapshot::new(policy, None, &commons);
        Arc::new(Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            commons,
            workload: Workload::default(),
            negative_cache,
            shadow: LazyLock::new(ShadowMemory::default),
            last_good,
            holders: Holders::default(),
            pools: Scopes::default(),
            dialer: Box::new(dialer),
        })
    }

    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    pub fn apply(&self, policy: Policy) {
        let next = Arc::new(Snapshot::new(policy, Some(&self.snapshot()), &self.commons));
        self.snapshot.store(Arc::clone(&next));
        for LiveUpstream { policy, state, .. } in next.upstreams() {
            ScopedBreaker::drop_orphans(&state.breakers, policy);
        }
    }

    /// `path` has no query, and no prefix that names the upstream.
    pub fn route(&self, upstream: &LiveUpstream, method: &Method, path: &str) -> Arc<LiveRoute> {
        let index = upstream.policy.route_index(method, path);
        let make = || Arc::new(self.route_of(upstream, Arc::clone(&upstream.policy.routes[index])));
        Arc::clone(upstream.routes[index].get_or_init(make))
    }

    /// The route `own` of a `member`, for the calls that come through `outer`.
    pub(super) fn route_in_pool(
        &self,
        outer: &LiveRoute,
        member: &LiveUpstream,
        own: Arc<LiveRoute>,
    ) -> Arc<LiveRoute> {
        outer.members.route_at(Arc::clone(&own), || {
            let policy = own.policy.in_pool(&outer.policy).into();
            Arc::new(LiveRoute { is_in_pool: true, ..self.route_of(member, policy) })
        })
    }

    /// `route` of `upstream`, for calls that are only observed.
    pub(super) fn observed(&self, upstream: &LiveUpstream, route: &LiveRoute) -> Arc<LiveRoute> {
        let with = |state| self.live_route(upstream, state, Arc::clone(&route.policy));
        let make = || {
            let shadow = Some(Arc::new(with(route.state.shadow())));
            Arc::new(LiveRoute { shadow, is_in_pool: route.is_in_pool, ..with(&route.state) })
        };
        Arc::clone(route.observed.get_or_init(make))
    }

    fn route_of(&self, upstream: &LiveUpstream, policy: Arc<Route>) -> LiveRoute {
        self.live_route(upstream, &upstream.state, policy)
    }

    fn live_route(
        &self,
        upstream: &LiveUpstream,
        state: &Arc<UpstreamState>,
        policy: Arc<Route>,
    ) -> LiveRoute {
        let (name, now) = (Digest::of([policy.name.as_bytes()]), Instant::now());
        LiveRoute {
            answer_time: AnswerTime::default(),
            slow_reads: Mutex::default(),
            sampler: LatencySampler::new(now),
            hedge_budget: state.hedge_budgets.get_or_make(name, now, Mutex::default),
            metrics: state.metrics.route(&policy.name),
            buffer_limits: upstream.buffer_limits,
            gates: RouteGates::new(&policy, state),
            pool: self.pool(&policy.target),
            members: policy.pool.as_deref().map(PoolState::new).unwrap_or_default(),
            is_in_pool: false,
            shadow: None,
            observed: OnceLock::new(),
            policy,
            upstream: Arc::clone(&upstream.policy),
            state: Arc::clone(state),
        }
    }

    /// The pool for a call that named one of the upstream's `hosts`.
    pub(super) fn pool_for_host(&self, route: &LiveRoute, host: &Authority) -> Arc<Pool> {
        if route.upstream.hosts_replaced {
            return Arc::clone(&route.pool);
        }
        let target = &route.policy.target;
        let with_port = |port| format!("{host}:{port}").parse().ok();
        let authority = target.authority.port_u16().and_then(with_port).unwrap_or(host.clone());
        self.pool(&Target { authority, base_path: String::new(), ..Target::clone(target) })
    }

    pub fn buffered_bytes(&self) -> usize {
        let snapshot = self.snapshot();
        let own = snapshot.upstreams().map(|upstream| upstream.state.buffer.own_bytes());
        own.sum::<usize>() + self.commons.buffer.load(Relaxed)
    }

    fn pool(&self, target: &Target) -> Arc<Pool> {
        let make = || Pool::new(target.clone(), (self.dialer)(target));
        self.pools.get_or_make(Digest::of_hash(target), Instant::now(), make)
    }
}

impl Snapshot {
    fn new(policy: Policy, previous: Option<&Self>, commons: &Commons) -> Self {
        let buffer_limits = BufferLimits::new(policy.limits.buffer, policy.upstreams.len());
        let live = |upstream: &Arc<Upstream>| {
            let state = match previous.and_then(|previous| previous.upstream(&upstream.name)) {
                Some(kept) => Arc::clone(&kept.state),
                None => Arc::new(UpstreamState::new(&upstream.name, commons)),
            };
            let routes = upstream.routes.iter().map(|_| OnceLock::new()).collect();
            let live = LiveUpstream { policy: Arc::clone(upstream), state, buffer_limits, routes };
            (Arc::clone(&upstream.name), live)
        };
        Self { upstreams: policy.upstreams.iter().map(live).collect(), policy }
    }

    pub fn upstream(&self, name: &str) -> Option<&LiveUpstream> {
        self.upstreams.get(name)
    }

    /// In the policy's order.
    pub fn upstreams(&self) -> impl Iterator<Item = &LiveUpstream> {
        self.policy.upstreams.iter().filter_map(|upstream| self.upstream(&upstream.name))
    }
}
