//! The keys that a policy file may hold. The comments on them are what an editor shows.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use http::HeaderName;
use serde_json::{Value as Json, json};

use super::{
    address::*,
    entries::Provider,
    layer::{OptIn, Stack, Switch, layered},
    message::SentHeaders,
    pattern::Pattern,
    read::{At, List, OrAuto, OrOff, Read, entries, key_name, keys},
    reader::Reader,
    scalars::*,
    schema::Definitions,
    selector::OfAnswer,
    tree::Node,
    *,
};

const GIB: u64 = 1 << 20;

keys! {
    struct PolicyKeys {
        /// Applies to every upstream, beneath its preset.
        defaults: At<Layer>,
        /// The APIs that seawall stands in front of. Each is served under /NAME/.
        upstreams: Upstreams,
        ..process: ProcessKeys
    }

    struct UpstreamKeys {
        /// The name of a built-in preset, or the path of a preset file.
        provider: At<Provider>,
        /// Kinds of call with settings of their own. The most specific match wins.
        routes: Vec<At<RouteKeys>>,
        /// Named exchanges that `seawall check` classifies, and that `inject` can play.
        examples: Vec<At<Arc<Example>>>,
        ..body: UpstreamBody
    }

    struct UpstreamBody {
        /// A port of this upstream's own, on which paths have no /NAME prefix.
        listen: At<OrOff<SocketAddr>>,
        /// Whether an open breaker wakes someone.
        page: At<bool>,
        /// The p99 latency above which someone is paged.
        slow_after: At<OrOff<Duration>>,
        /// What the provider's SDK needs after the base URL, such as /v1.
        sdk_path: At<http::uri::PathAndQuery>,
        /// Further hosts, reached as /HOST/path under this policy.
        hosts: At<List<HostPattern>>,
        ..layer: Layer
    }

    struct RouteKeys {
        /// The route's label in metrics and logs.
        name: At<Name>,
        /// `METHOD /path`, with {name} for a segment and a last {*rest}. Leave it out to tune the
        /// preset's route of the same name.
        r#match: At<Vec<At<Pattern>>>,
        ..layer: Layer
    }
}

layered! {
    struct ProcessKeys {
        /// Where callers connect.
        listen: At<SocketAddr>,
        /// The port for metrics, health, the status page and the API.
        admin: AdminKeys,
        /// Exceptions to the guard against web pages.
        allow: AllowKeys,
        /// Bounds on what callers may send.
        limits: LimitsKeys,
        /// What follows SIGTERM.
        shutdown: ShutdownKeys,
        /// What is logged.
        log: LogKeys,
        /// Where idempotency keys, the queue and dead letters are kept.
        store: StoreKeys,
        /// Reports of what needs a person.
        sentry: SentryKeys,
        /// Threads that serve calls; `auto` is one for each core.
        workers: At<OrAuto<Count<1, 1024>>>,
    }

    struct AdminKeys {
        listen: At<SocketAddr>,
        /// Needed for all but metrics and health away from loopback.
        token: At<OrOff<Secret>>,
    }

    struct AllowKeys {
        /// Web origins that may call seawall, such as http://localhost:3000.
        origins: At<List<Origin>>,
        /// Further names by which callers address seawall.
        hosts: At<List<OwnHost>>,
    }

    struct LimitsKeys {
        /// Callers' connections, over all proxy ports.
        connections: At<Count<1, 10_000_000>>,
        /// The size of a request's head.
        head: At<Size<1, 16_384>>,
        /// How long a caller may take over a head, or stall in a body.
        slow_caller: At<OrOff<Duration>>,
        /// How much of one request is kept for resending.
        replay: At<Size<0, GIB>>,
        /// How much of all requests is kept for resending.
        buffer: At<Size<1, { 1024 * GIB }>>,
    }

    struct ShutdownKeys {
        /// New calls are served until none has come for this long.
        drain: At<OrOff<Delay>>,
        /// Everything ends within this time.
        grace: At<Delay>,
    }

    struct LogKeys {
        level: At<tracing::Level>,
        /// A request header whose value is logged as the user id.
        user_id_header: At<OrOff<HeaderName>>,
    }

    struct StoreKeys {
        /// A folder for SQLite. Unset, the user's state folder.
        path: At<OrOff<PathBuf>>,
        /// A Redis that all replicas share, in place of SQLite.
        redis: At<OrOff<RedisUrl>>,
        /// Begins every Redis key, so that fleets can share a server. Unset, `seawall`.
        prefix: At<Name>,
        /// For a rediss:// URL. Here, `ca_file` is trusted in place of the system's roots.
        tls: Switch<TlsKeys>,
        /// The most that is stored.
        max_size: At<Size<1, { 16_384 * GIB }>>,
    }

    struct SentryKeys {
        /// Unset, the variable SENTRY_DSN.
        dsn: At<Dsn>,
    }

    /// The keys that `defaults`, a preset, an upstream and a route have in common.
    struct Layer {
        /// Where calls go. On an upstream, it replaces every address of the preset.
        url: At<BaseUrl>,
        /// Time limits of a call.
        timeout: Switch<TimeoutKeys>,
        /// How a failure that may pass is tried again.
        retry: Switch<RetryKeys>,
        /// Refuses calls at once while the upstream is failing.
        breaker: Switch<BreakerKeys>,
        /// Limits that seawall enforces. A route's replace its upstream's.
        rate_limit: At<List<Arc<RateLimit>>>,
        /// Bounds the calls in flight and in line.
        concurrency: Switch<ConcurrencyKeys>,
        /// How calls wait together when the provider asks for less traffic.
        throttle: Switch<ThrottleKeys>,
        /// What a call does at the provider. Unset, it follows from the method.
        effect: At<OrAuto<Effect>>,
        /// Fields that make a call a write, whatever `effect` says, when they are set.
        write_if: At<List<Selector>>,
        /// Who honours Idempotency-Key. Unset, the header is only passed on.
        idempotency: Switch<IdempotencyKeys>,
        /// Answers a repeat of a recent write with the first answer.
        dedupe: OptIn<DedupeKeys>,
        /// Takes calls with `Prefer: respond-async` and delivers them in the background.
        queue: OptIn<QueueKeys>,
        /// Keeps calls that failed for good, to be read and replayed.
        dead_letter: At<bool>,
        /// What to answer when the upstream fails, in order.
        fallback: At<List<At<Fallback>>>,
        /// Answers a share of calls with an example, to rehearse a fault.
        inject: Switch<InjectKeys>,
        /// Set on every call on its way out.
        headers: SentHeaders,
        /// The parts of a request that say whose call it is.
        identity: At<List<At<Selector>>>,
        /// Speak HTTP/2 to the upstream.
        http2: At<bool>,
        /// A private CA, and a client certificate.
        tls: Switch<TlsKeys>,
        /// An egress proxy, used through CONNECT.
        proxy: Switch<ProxyKeys>,
        /// `envelope` gives a provider's failures the form of seawall's own errors.
        errors: At<ErrorStyle>,
        /// Where an answer holds the code that `when.code` compares.
        code_from: At<List<OfAnswer>>,
        /// Where an answer holds the text that `when.message` searches.
        message_from: At<List<OfAnswer>>,
        /// The headers that hold the provider's request id.
        request_id_from: At<List<HeaderName>>,
        /// Where an answer says how long to wait, beside Retry-After.
        wait_from: At<List<OfAnswer>>,
        /// The header in which the provider says whether to retry, and which its SDKs obey.
        retry_header: At<OrOff<HeaderName>>,
        /// Whether failures hide in 2xx answers.
        errors_in_success: At<bool>,
        /// How the provider's event streams fail and end.
        stream: Switch<StreamKeys>,
        /// What the provider's SDKs need in seawall's own errors.
        own_errors: Switch<OwnErrorsKeys>,
        /// What the provider's answers mean. The first match wins, the user's before the preset's.
        rules: Stack<Arc<Rule>>,
    }

    struct TimeoutKeys {
        /// To open a connection.
        connect: At<OrOff<Duration>>,
        /// For one attempt, up to the head of its answer.
        attempt: At<OrOff<Duration>>,
        /// Between two pieces of a body.
        idle: At<OrOff<Duration>>,
        /// For all waits and attempts, up to the final head.
        total: At<OrOff<Duration>>,
        /// To the end of the answer's body.
        response: At<OrOff<Duration>>,
    }

    struct RetryKeys {
        /// Sends in all, the first included.
        attempts: At<Count<1, 1000>>,
        /// The wait before the first retry.
        base_delay: At<Delay>,
        /// How much longer each further wait is.
        multiplier: At<Multiplier>,
        /// The longest wait, unless the provider asks for more.
        max_delay: At<Delay>,
        /// How far a wait varies at random, such as 25%.
        jitter: At<OrOff<Share>>,
        /// Retries of transient failures, as a share of first sends.
        budget: At<OrOff<Share>>,
        /// Resend a write even when it may have happened.
        risk_duplicates: At<bool>,
    }

    struct BreakerKeys {
        /// Failed calls in a row that open it. `auto` is 5, and more on a busy upstream.
        failures: At<OrOff<OrAuto<Count>>>,
        /// The share of failed calls within `window` above which it opens.
        failure_rate: At<OrOff<Share>>,
        /// Calls within `window` before `failure_rate` applies.
        min_calls: At<Count>,
        window: At<Duration>,
        /// How long it refuses calls before a probe. `auto` is 5s, doubling to 60s.
        open_for: At<OrAuto<Duration>>,
        /// Keeps a breaker for each value of these parts of the request.
        per: At<List<Selector>>,
    }

    struct ConcurrencyKeys {
        /// Calls in flight.
        max: At<Count>,
        /// Calls in line for a place.
        max_waiting: At<Count<0>>,
    }

    struct ThrottleKeys {
        /// Pace calls by the limits that the provider reports.
        learn: At<bool>,
        /// The longest that a call waits in line.
        max_wait: At<Delay>,
        /// Calls that share these parts of the request share a pause.
        per: At<List<Selector>>,
        /// The headers in which the provider reports its limits.
        limit_headers: At<List<LimitHeaders>>,
        /// Fields whose number of tokens the provider charges up front.
        reserved_tokens_from: At<List<Selector>>,
        /// Request headers in which an SDK states its timeout, in seconds.
        patience_from: At<List<HeaderName>>,
    }

    struct IdempotencyKeys {
        handled_by: At<Handler>,
        /// How long a key is honoured.
        ttl: At<Duration>,
        /// The header that carries the key.
        header: At<HeaderName>,
        /// Where a request names its account, so that a key outlives a change of credential.
        account_from: At<List<Selector>>,
    }

    struct DedupeKeys {
        window: At<Duration>,
        /// The parts of the request that make two calls the same.
        by: At<List<Selector>>,
    }

    struct QueueKeys {
        /// When an undelivered call is given up.
        expires_after: At<Duration>,
        /// Rounds of delivery, each with its own quick retries.
        rounds: At<Count<1, 1_000_000>>,
        /// The wait after the first round.
        base_delay: At<Delay>,
        /// The longest wait between rounds.
        max_delay: At<Delay>,
    }

    struct InjectKeys {
        /// The name of one of the upstream's examples.
        example: At<Name>,
        /// The share of attempts that get it.
        rate: At<Share>,
    }

    struct TlsKeys {
        /// PEM certificates to trust beside the system's.
        ca_file: At<OrOff<Pem<false>>>,
        /// A PEM client certificate, with its chain.
        cert_file: At<OrOff<Pem<false>>>,
        /// The PEM key of the client certificate.
        key_file: At<OrOff<Pem<true>>>,
    }

    struct ProxyKeys {
        /// http://[user:password@]host:port
        url: At<ProxyUrl>,
        /// Names and networks that are reached directly.
        no_proxy: At<List<String>>,
    }

    struct StreamKeys {
        /// Events that report a failure.
        error_events: At<List<String>>,
        /// Fields of a first event, beside `error`, that report a failure by being there.
        error_fields: At<List<OfAnswer>>,
        /// If any is given, a stream that ends without one of them was cut.
        closing_events: At<List<String>>,
    }

    struct OwnErrorsKeys {
        /// Where the SDK looks for a request id.
        id_header: At<OrOff<HeaderName>>,
        /// The first of the numbers that stand for seawall's error codes.
        first_number: At<Count<0>>,
        /// Top-level fields. {message}, {code}, {id} and {number} are filled in.
        fields: At<OrOff<Arc<serde_json::Map<String, Json>>>>,
    }
}

impl<T: Read> Read for Arc<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        T::read(node, reader).map(Self::new)
    }

    fn schema(definitions: &mut Definitions) -> Json {
        T::schema(definitions)
    }
}

#[derive(Clone)]
pub struct NamedUpstream {
    pub name: Arc<str>,
    pub key: Node,
    /// `None` when it could not be read.
    pub keys: Option<At<UpstreamKeys>>,
}

#[derive(Clone, Default)]
pub struct Upstreams(pub Vec<NamedUpstream>);

impl Read for Upstreams {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let named = entries(node, "a block with each upstream under its name", reader)?;
        let upstreams = named.into_iter().map(|(name, key, value)| {
            // In a path, a dot marks a host, and a leading `_` is kept for seawall's own use.
            if !is_host_name(name) || name.contains('.') || name.starts_with('_') {
                let rule = "an upstream's name is ASCII letters, digits, - and _, with no _ first";
                reader.report(key.mark, rule);
            }
            NamedUpstream { name: name.into(), key: key.clone(), keys: Read::read(value, reader) }
        });
        Some(Self(upstreams.collect()))
    }

    fn schema(definitions: &mut Definitions) -> Json {
        json!({
            "type": ["object", "null"],
            "propertyNames": { "pattern": "^[A-Za-z0-9-][A-Za-z0-9_-]*$" },
            "additionalProperties": UpstreamKeys::schema(definitions),
        })
    }
}

/// What to do about a key that is unknown among `siblings`, if it is not just misspelt.
pub fn advice(key: &str, siblings: &[&str]) -> Option<String> {
    use super::read::{Keys, same_key};
    if key.contains(':') {
        return Some("put a space after the colon".into());
    }
    let among = |names: Vec<&str>| names.iter().any(|name| same_key(key, name));
    let is_top = siblings.contains(&"upstreams");
    let blocks = [
        ("retry", RetryKeys::names()),
        ("timeout", TimeoutKeys::names()),
        ("breaker", BreakerKeys::names()),
        ("tls", TlsKeys::names()),
    ];
    let block = blocks.into_iter().find(|(_, names)| among(names.clone())).map(|(block, _)| block);
    let place = if is_top && among(Layer::names()) {
        "under `defaults`, or under an upstream".into()
    } else if !is_top && !siblings.contains(&"timeout") {
        return None;
    } else if among(UpstreamKeys::names()) {
        "directly under an upstream's name".into()
    } else if among(PolicyKeys::names()) {
        "at the top of the file".into()
    } else if among(RouteKeys::names()) {
        "in an item of `routes`".into()
    } else {
        format!("under `{}`", block?)
    };
    Some(format!("it belongs {place}"))
}
