//! The keys of a policy file, from the top down to a route. Their doc comments go into the JSON
//! Schema, and are what an editor shows.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use http::HeaderName;
use serde_json::{Value as Json, json};

use super::{
    address::{AllowedHost, Dsn, HostPattern, Intercept, RedisUrl, VariableName, WebOrigin},
    entries::PresetRef,
    layer_keys::{BreakerKeys, LayerKeys, RetryKeys, TimeoutKeys, TlsKeys},
    merge::{ToggleBlock, layered},
    read::{FromYaml, Keys, OrAuto, OrOff, SharedList, Spanned, entries, keys},
    reader::Reader,
    scalars::{BoundedCount, BoundedSize, Delay, Identifier},
    schema::{Definitions, reference},
};
use crate::policy::{
    model::{Example, Mode, Secret, is_host_name, pattern::Pattern},
    yaml::tree::{Node, same_key},
};

/// In KiB, the unit of the bounds of a size.
const GIB: u64 = 1 << 20;

keys! {
    struct PolicyKeys {
        /// Applies to every upstream, beneath its preset.
        defaults: Spanned<LayerKeys>,
        /// The APIs that seawall stands in front of. Each is served under /NAME/.
        upstreams: NamedUpstreams,
        ..process: ProcessKeys,
    }

    struct UpstreamKeys {
        /// The name of a built-in preset, or the path of a preset file.
        provider: Spanned<PresetRef>,
        /// In a preset file only: the preset that it builds on. No address is inherited.
        extends: Spanned<PresetRef>,
        /// Kinds of call with settings of their own. The most specific match wins.
        routes: Vec<Spanned<RouteKeys>>,
        /// Named exchanges that `seawall check` classifies, and that `inject` can play.
        examples: Vec<Spanned<Arc<Example>>>,
        ..settings: UpstreamSettingsKeys,
        ..layer: LayerKeys,
    }

    struct RouteKeys {
        /// The route's label in metrics and logs.
        name: Spanned<Identifier>,
        /// `METHOD /path`, with {name} for a segment and a last {*rest}. Leave it out to tune the
        /// preset's route of the same name.
        r#match: Spanned<Vec<Spanned<Pattern>>>,
        ..layer: LayerKeys,
    }
}

layered! {
    /// What is set for an upstream as a whole, and never for a route.
    struct UpstreamSettingsKeys {
        /// A port of this upstream's own, on which paths have no /NAME prefix.
        listen: Spanned<OrOff<SocketAddr>>,
        /// Whether an open breaker wakes someone.
        page: Spanned<bool>,
        /// The p99 latency above which someone is paged.
        slow_after: Spanned<OrOff<Duration>>,
        /// What the provider's SDK needs after the base URL, such as /v1.
        sdk_path: Spanned<http::uri::PathAndQuery>,
        /// The variables from which the provider's SDKs read a base URL, for `seawall exec` to set.
        sdk_env: Spanned<SharedList<VariableName>>,
        /// While one of these variables is set, `seawall exec` leaves `sdk_env` alone.
        sdk_env_unless: Spanned<SharedList<VariableName>>,
        /// Paths that may be called without their first segment, as /messages for /v1/messages.
        sdk_short_paths: Spanned<SharedList<http::uri::PathAndQuery>>,
        /// Serve callers that have seawall as their HTTPS_PROXY: for its own hosts, or for these.
        intercept: Spanned<Intercept>,
        /// Which SDKs interception misses, for `seawall exec` to say.
        intercept_note: Spanned<OrOff<String>>,
        /// Further hosts, reached as /HOST/path under this policy.
        hosts: Spanned<SharedList<HostPattern>>,
    }

    struct ProcessKeys {
        /// The mode of every upstream and route that does not write its own.
        mode: Spanned<Mode>,
        /// Where callers connect.
        listen: Spanned<SocketAddr>,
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
        /// The certificate authority for intercepted hosts.
        ca: CaKeys,
        /// Reports of what needs a person.
        sentry: SentryKeys,
        /// Threads that serve calls; `auto` is one for each core.
        workers: Spanned<OrAuto<BoundedCount<1, 1024>>>,
    }

    struct AdminKeys {
        listen: Spanned<SocketAddr>,
        /// Needed for all but metrics and health away from loopback.
        token: Spanned<OrOff<Secret>>,
    }

    struct AllowKeys {
        /// Web origins that may call seawall, such as http://localhost:3000.
        origins: Spanned<SharedList<WebOrigin>>,
        /// Further names by which callers address seawall.
        hosts: Spanned<SharedList<AllowedHost>>,
    }

    struct LimitsKeys {
        /// All of the process's memory. `auto` is the container's limit, if it has one.
        memory: Spanned<OrAuto<OrOff<BoundedSize<{ 32 << 10 }, { 1024 * GIB }>>>>,
        /// Callers' connections, over all proxy ports.
        connections: Spanned<BoundedCount<1, 10_000_000>>,
        /// The size of a request's head.
        head: Spanned<BoundedSize<1, 16_384>>,
        /// How long a caller may take over a head, or stall in a body.
        slow_caller: Spanned<OrOff<Duration>>,
        /// How much of one request is kept for resending.
        replay: Spanned<BoundedSize<0, GIB>>,
        /// How much of all requests is kept for resending.
        buffer: Spanned<BoundedSize<1, { 1024 * GIB }>>,
    }

    struct ShutdownKeys {
        /// New calls are served until none has come for this long.
        drain: Spanned<OrOff<Delay>>,
        /// Everything ends within this time.
        grace: Spanned<Delay>,
    }

    struct LogKeys {
        level: Spanned<tracing::Level>,
        /// A request header whose value is logged as the user id.
        user_id_header: Spanned<OrOff<HeaderName>>,
    }

    struct StoreKeys {
        /// A folder for SQLite. Unset, the user's state folder.
        path: Spanned<OrOff<PathBuf>>,
        /// A Redis that all replicas share, in place of SQLite.
        redis: Spanned<OrOff<RedisUrl>>,
        /// Begins every Redis key, so that fleets can share a server. Unset, `seawall`.
        prefix: Spanned<Identifier>,
        /// For a rediss:// URL. Here, `ca_file` is trusted in place of the system's roots.
        tls: ToggleBlock<TlsKeys>,
        /// The most that is stored.
        max_size: Spanned<BoundedSize<1, { 16_384 * GIB }>>,
    }

    struct CaKeys {
        /// The folder of its keys. Unset, `ca` in the store's folder.
        path: Spanned<PathBuf>,
        /// Where ca.pem and bundle.pem are written for apps. Unset, the same folder.
        public_path: Spanned<PathBuf>,
    }

    struct SentryKeys {
        /// Unset, the variable SENTRY_DSN.
        dsn: Spanned<Dsn>,
    }
}

#[derive(Clone)]
pub struct NamedUpstream {
    pub name: Arc<str>,
    pub key: Node,
    /// `None` when it could not be read.
    pub keys: Option<Spanned<UpstreamKeys>>,
}

#[derive(Clone, Default)]
pub struct NamedUpstreams(pub Vec<NamedUpstream>);

impl FromYaml for NamedUpstreams {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let named = entries(node, "a block with each upstream under its name", reader)?;
        let upstreams = named.into_iter().map(|(name, key, value)| {
            // In a path, a dot marks a host, and a leading `_` is kept for seawall's own use.
            if !is_host_name(name) || name.contains('.') || name.starts_with('_') {
                let rule = "an upstream's name is ASCII letters, digits, - and _, with no _ first";
                reader.report(key.id, rule);
            }
            NamedUpstream {
                name: name.into(),
                key: key.clone(),
                keys: FromYaml::read(value, reader),
            }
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
pub fn misplaced_key_hint(key: &str, siblings: &[&str]) -> Option<String> {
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
    let place = if is_top && among(LayerKeys::names()) {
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

/// The JSON Schema of a policy file.
pub fn schema() -> String {
    let mut definitions = Definitions::new();
    definitions.insert("Variable".into(), json!({ "type": "string", "pattern": "\\$\\{" }));
    let properties = PolicyKeys::properties(&mut definitions);
    for name in ["Upstream", "Route"] {
        for key in LayerKeys::names() {
            definitions[name]["properties"][key] = reference(&format!("Layer/properties/{key}"));
        }
    }
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "seawall policy",
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": { "^x-": { "description": "Ignored: a home for YAML anchors." } },
        "additionalProperties": false,
        "definitions": definitions,
    });
    format!("{schema:#}\n")
}
