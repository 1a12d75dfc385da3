//! The policy, its upstreams and their routes.

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, Method};

use super::{
    blocks::{
        Affinity, BreakerPolicy, Concurrency, Dedupe, Dialect, Effect, ErrorStyle, Fallback,
        HarmlessKinds, HeaderDoubts, HedgePolicy, Idempotency, Inject, Mode, PoolPolicy,
        QueuePolicy, RateLimit, Retry, Secret, Target, ThrottlePolicy, Timeout, Tls, UpstreamMode,
    },
    hosts::{HostTable, host_matches},
    intercept::{InterceptSettings, SdkSettings},
    pattern::Pattern,
    router::Router,
    rule::Example,
    selector::Selector,
    settle::SettlePolicy,
    usage::UsagePolicy,
};

#[derive(Debug)]
#[cfg_attr(test, derive(Clone))]
pub struct Policy {
    pub listen: SocketAddr,
    pub admin: AdminSettings,
    pub allow: Allow,
    pub limits: Limits,
    pub shutdown: Shutdown,
    pub log: LogSettings,
    pub store: StoreSettings,
    pub intercept: InterceptSettings,
    pub sentry_dsn: Option<Secret>,
    /// Unset, one for each core that the process may use.
    pub workers: Option<NonZeroUsize>,
    pub upstreams: Vec<Arc<Upstream>>,
    pub(in crate::policy) by_name: foldhash::HashMap<Arc<str>, Arc<Upstream>>,
    pub by_host: HostTable,
}

impl Policy {
    pub fn upstream(&self, name: &str) -> Option<&Arc<Upstream>> {
        self.by_name.get(name)
    }

    /// Sorted.
    pub fn intercepted_names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.upstreams.iter().flat_map(|it| it.intercept.clone()));
        names.sort();
        names
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdminSettings {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

/// Exceptions to the check that blocks calls from browsers. Both are in lower case.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allow {
    /// Such as `http://localhost:3000`.
    pub origins: Vec<String>,
    /// Names, without a port, by which callers may address seawall.
    pub hosts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// Bytes of the whole process.
    pub memory: Option<usize>,
    /// Callers' connections, over all proxy ports.
    pub connections: usize,
    /// Bytes in a request's head.
    pub head: usize,
    /// How long a caller may take over a head, or stall in sending or reading a body.
    pub slow_caller: Duration,
    /// Bytes of one request that are kept for resending.
    pub replay: usize,
    /// Bytes of all kept requests.
    pub buffer: usize,
}

impl Limits {
    /// The size of something that may take one of so many `parts` of the memory.
    pub fn share(&self, parts: usize, at_most: usize) -> usize {
        self.memory.map_or(at_most, |memory| at_most.min(memory / parts))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shutdown {
    /// After SIGTERM, new calls are served until none has come for this long.
    pub drain: Duration,
    /// After SIGTERM, everything ends within this time.
    pub grace: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LogSettings {
    pub level: tracing::Level,
    pub user_id_header: Option<HeaderName>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct StoreSettings {
    pub backend: StoreLocation,
    pub max_size: u64,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum StoreLocation {
    /// With no path, the user's state folder.
    Sqlite { path: Option<PathBuf> },
    Redis {
        url: Secret,
        /// Begins the name of every key and channel.
        prefix: Arc<str>,
        tls: Tls,
    },
}

#[derive(Debug)]
pub struct Upstream {
    pub name: Arc<str>,
    pub provider: Option<String>,
    pub listen: Option<SocketAddr>,
    pub page: bool,
    /// The p99 latency above which someone is paged.
    pub slow_after: Option<Duration>,
    /// What to append to the base URL for this provider's SDK, such as `/v1`.
    pub sdk_path: String,
    /// Names such as `api.example.com` and `*.example.com`, in lower case.
    pub hosts: Vec<String>,
    /// True when the user's `url` replaces the preset's addresses, `hosts` included.
    pub hosts_replaced: bool,
    /// The names for which callers reach it through the forward proxy, in the form of `hosts`.
    pub intercept: Vec<String>,
    pub sdk: SdkSettings,
    /// The first is the route `default`, which takes what no other matches. A user's route comes
    /// again, under the same name, for each of the preset's routes that it overlaps.
    pub routes: Vec<Arc<Route>>,
    pub examples: Vec<Arc<Example>>,
    pub(in crate::policy) router: Router,
    /// It is a member or a spare of an upstream that enforces.
    pub(in crate::policy) gets_enforced_calls: bool,
}

impl Upstream {
    /// The index in `routes` for a call. `path` is what follows `/NAME`, without the query.
    pub fn route_index(&self, method: &Method, path: &str) -> usize {
        self.router.find(method, path)
    }

    pub fn mode(&self) -> UpstreamMode {
        match self.routes.iter().filter(|route| route.mode == Mode::Observe).count() {
            0 => UpstreamMode::Enforce,
            observed if observed == self.routes.len() && !self.gets_enforced_calls => {
                UpstreamMode::Observe
            }
            _ => UpstreamMode::Mixed,
        }
    }

    /// Where calls go that no route sends elsewhere.
    pub fn url(&self) -> &Target {
        &self.routes[0].target
    }

    /// Whether `host` is a plain host name, with no port, that `hosts` lists.
    pub fn allows_host(&self, host: &str) -> bool {
        self.hosts.iter().any(|listed| host_matches(listed, host)) && is_host_name(host)
    }
}

/// All that applies to one kind of call.
#[derive(Clone, Debug)]
pub struct Route {
    pub name: Arc<str>,
    /// Of the calls that arrive on it. Stored calls, and those of another upstream, keep their own.
    pub mode: Mode,
    pub target: Arc<Target>,
    /// Unset, it follows from the method.
    pub effect: Option<Effect>,
    /// A call in which one of these is set is a write.
    pub write_if: Vec<Selector>,
    /// So is one that lists an item of any other kind than these.
    pub write_unless: Vec<Arc<HarmlessKinds>>,
    /// And one in which one of these is anything but GraphQL queries.
    pub graphql_from: Vec<Selector>,
    /// Set on the way out.
    pub headers: Arc<HeaderMap>,
    pub identity: Arc<[Selector]>,
    pub doubts: Arc<HeaderDoubts>,
    pub dialect: Arc<Dialect>,
    pub errors: ErrorStyle,
    pub timeout: Timeout,
    pub retry: Retry,
    pub hedge: Option<HedgePolicy>,
    pub throttle: Arc<ThrottlePolicy>,
    pub breaker: Option<Owned<BreakerPolicy>>,
    pub rate_limits: Vec<Owned<RateLimit>>,
    pub concurrency: Option<Owned<Concurrency>>,
    pub idempotency: Option<Arc<Idempotency>>,
    pub dedupe: Option<Arc<Dedupe>>,
    /// How long an identical write is refused after one that got no answer.
    pub hold_repeats: Option<Duration>,
    /// Present if it is on, and the route has a `lookup` that it can use.
    pub settle: Option<SettlePolicy>,
    pub queue: Option<Arc<QueuePolicy>>,
    pub dead_letter: bool,
    pub fallbacks: Arc<[Fallback]>,
    /// Its calls go to these members, and never to `target`.
    pub pool: Option<Arc<PoolPolicy>>,
    pub affinity: Option<Arc<Affinity>>,
    pub usage: Option<Arc<UsagePolicy>>,
    pub inject: Option<Inject>,
    /// Those of its patterns that have a `{name}`, the user's first.
    pub(in crate::policy) patterns: Box<[Pattern]>,
}

impl Route {
    /// This route of a member's, as it is for the calls that come through the route `outer` of a pool.
    pub fn in_pool(&self, outer: &Self) -> Self {
        let (hedge, inject) = (outer.hedge, outer.inject.clone().or(self.inject.clone()));
        let mut route = Self { hedge, inject, fallbacks: [].into(), ..self.clone() };
        let Some(pool) = &outer.pool else { return route };
        if let (Some(own), Some(outer)) = (&mut route.usage, &outer.usage)
            && !outer.by.is_empty()
        {
            Arc::make_mut(own).by.clone_from(&outer.by);
        }
        if pool.sets_timeout {
            route.timeout = outer.timeout;
        }
        if pool.sets_retry {
            route.retry = outer.retry;
        }
        if pool.sets_effect {
            route.effect = outer.effect;
            route.write_if.extend_from_slice(&outer.write_if);
            route.write_unless.extend_from_slice(&outer.write_unless);
            route.graphql_from.extend_from_slice(&outer.graphql_from);
        }
        route
    }

    /// What `{name}` takes of `path`, still percent-encoded.
    pub fn path_part<'p>(&self, name: &str, path: &'p str) -> Option<&'p str> {
        self.patterns.iter().find_map(|pattern| pattern.part(name, path))
    }

    /// Its `usage`, if that says where answers report tokens.
    pub fn spends_tokens(&self) -> Option<&Arc<UsagePolicy>> {
        self.usage.as_ref().filter(|usage| !usage.reports.is_empty())
    }

    /// Whether a stream is held back until its first content.
    pub fn awaits_content(&self) -> bool {
        self.dialect.stream.is_some() || self.timeout.first_token.is_some() || self.hedge.is_some()
    }

    /// Whether a call's effect depends on more than its method.
    pub fn has_conditional_effect(&self) -> bool {
        !self.write_if.is_empty() || !self.write_unless.is_empty() || !self.graphql_from.is_empty()
    }

    /// The worst-case effect of a call whose fields have not been looked at.
    pub fn effect_of(&self, method: &Method) -> Effect {
        if self.has_conditional_effect() { Effect::Write } else { self.usual_effect(method) }
    }

    /// The effect of a call whose fields do not make it a write.
    pub fn usual_effect(&self, method: &Method) -> Effect {
        self.effect.unwrap_or(match *method {
            Method::GET | Method::HEAD | Method::OPTIONS => Effect::None,
            Method::PUT | Method::DELETE => Effect::Idempotent,
            _ => Effect::Write,
        })
    }
}

/// A block that has live state. Routes share the upstream's unless they write their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Owned<T> {
    /// The name of the route that wrote the block, if one did.
    pub route: Option<Arc<str>>,
    pub block: Arc<T>,
}

pub(in crate::policy) fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
