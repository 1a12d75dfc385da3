//! Joins the files of a policy, loads the presets that they name, and builds the `Policy`.

use std::{collections::HashSet, num::NonZeroUsize, sync::Arc, time::Duration};

use serde_yaml::Value as Yaml;

use super::{blocks, crosscheck, intercept, presets::Presets, reconcile, upstream::RawUpstream};
use crate::policy::{
    model::{
        AdminSettings, Allow, Fallback, HostTable, Limits, LogSettings, Mode, Policy, Shutdown,
        StoreLocation, StoreSettings, Timeout, Upstream,
    },
    preset,
    raw::{
        address::RedisUrl,
        entries::PresetRef,
        layer_keys::LayerKeys,
        merge::Layered,
        policy_keys::{
            AdminKeys, AllowKeys, LimitsKeys, LogKeys, NamedUpstream, NamedUpstreams, PolicyKeys,
            ProcessKeys, SentryKeys, ShutdownKeys, StoreKeys, UpstreamKeys,
        },
        print,
        read::{FromYaml, Spanned, TWICE, items, unless_off, value},
        reader::{FileOrigin, Reader},
    },
    yaml::tree::{Node, same_key},
};

const MAX_UPSTREAMS: usize = 2000;

pub struct PolicyFiles {
    process: ProcessKeys,
    builtin: LayerKeys,
    pub defaults: Option<Spanned<LayerKeys>>,
    pub upstreams: Vec<NamedUpstream>,
    presets: Presets,
    /// The top-level keys of the files so far.
    top_keys: Vec<Node>,
}

impl PolicyFiles {
    /// The built-in defaults, and the upstreams to serve when there is no policy.
    pub fn builtin(reader: &mut Reader) -> Option<(Self, NamedUpstreams)> {
        let text = include_str!("../builtin.yaml").into();
        let root = reader.parse("(built-in defaults)".as_ref(), text, FileOrigin::BuiltIn)?;
        let keys = PolicyKeys::read(&root, reader)?;
        let mut builtin = keys.defaults?.value;
        // `builtin.yaml` gives these their defaults, but only another layer turns them on.
        builtin.idempotency.as_mut()?.on = false;
        builtin.hedge.as_mut()?.on = false;
        builtin.dedupe.as_mut()?.on = false;
        builtin.queue.as_mut()?.on = false;
        builtin.inject.as_mut()?.on = false;
        builtin.mode.overlay(&keys.process.mode);
        let document = Self {
            process: keys.process,
            builtin,
            defaults: None,
            upstreams: Vec::new(),
            presets: Presets::default(),
            top_keys: Vec::new(),
        };
        Some((document, keys.upstreams?))
    }

    pub fn add_file(&mut self, root: &Node, reader: &mut Reader) {
        let Some(keys) = PolicyKeys::read(root, reader) else { return };
        let earlier = self.top_keys.len();
        for (key, value) in root.entries() {
            let name = key.written().unwrap_or_default();
            if value.is_null()
                || reader.has_skipped(key)
                || same_key(name, "upstreams")
                || name.starts_with("x-")
            {
                continue;
            }
            let same = |other: &&Node| same_key(name, other.written().unwrap_or_default());
            match self.top_keys[..earlier].iter().find(same) {
                Some(first) => reader.conflict(key, first, TWICE),
                None => self.top_keys.push(key.clone()),
            }
        }
        self.process.overlay(&keys.process);
        self.builtin.mode.overlay(&keys.process.mode);
        self.defaults = self.defaults.take().or(keys.defaults);
        self.add_upstreams(keys.upstreams.unwrap_or_default(), reader);
    }

    pub fn add_upstreams(&mut self, upstreams: NamedUpstreams, reader: &mut Reader) {
        for upstream in upstreams.0 {
            if self.upstreams.len() == MAX_UPSTREAMS {
                let message = format!("a policy has at most {MAX_UPSTREAMS} upstreams");
                return reader.report(upstream.key.id, message);
            }
            if let Some(first) = self.upstreams.iter().find(|other| other.name == upstream.name) {
                reader.conflict(&upstream.key, &first.key, TWICE);
                continue;
            }
            if let Some(provider) = upstream.keys.as_ref().and_then(|keys| keys.provider.as_ref()) {
                self.presets.load(provider, reader);
            }
            if let Some(base) = upstream.keys.as_ref().and_then(|keys| keys.extends.as_ref()) {
                reader.report(base.node.id, "an upstream names its preset with `provider`");
            }
            self.upstreams.push(upstream);
        }
    }

    pub fn raw_upstreams(&self) -> Vec<RawUpstream<'_>> {
        let readable = self.upstreams.iter().filter_map(|upstream| {
            let user = upstream.keys.as_ref()?;
            Some(RawUpstream {
                name: &upstream.name,
                builtin: &self.builtin,
                defaults: self.defaults.as_deref(),
                preset: match user.provider.as_ref().or_else(|| self.provider_of_pool(user)) {
                    Some(provider) => Some(self.presets.get(provider)?),
                    None => None,
                },
                user,
            })
        });
        readable.collect()
    }

    /// Callers of a pool speak as they would to its first member.
    fn provider_of_pool(&self, keys: &UpstreamKeys) -> Option<&Spanned<PresetRef>> {
        let first = &items(&keys.layer.pool).first()?.relay.upstream;
        self.upstreams.iter().find(|it| it.name == *first)?.keys.as_ref()?.provider.as_ref()
    }

    /// Also fills `shown`, if given, with the policy as `check --print` shows it.
    pub fn resolve(&self, shown: Option<&mut Yaml>, reader: &mut Reader) -> Option<Policy> {
        let mut process = self.process.clone();
        reconcile::process(&mut process, reader);
        let raw_upstreams = self.raw_upstreams();
        let (mut upstreams, mut shown_upstreams) = (Vec::new(), serde_yaml::Mapping::new());
        for raw in &raw_upstreams {
            self.check_url(raw, reader);
            let name = raw.name.as_ref().into();
            let shown = shown.is_some().then(|| shown_upstreams.entry(name).or_insert(Yaml::Null));
            upstreams.push(raw.resolve(shown, reader)?);
        }
        pass_on_enforcement(&mut upstreams);
        let upstreams = upstreams.into_iter().map(Arc::new).collect();
        if let Some(shown) = shown {
            *shown = print::join([
                process.to_yaml(),
                print::block([("upstreams", shown_upstreams.into())]),
            ]);
        }
        let policy = policy(&process, self.defaults.as_deref(), upstreams, reader)?;

        let names: Vec<_> = self.upstreams.iter().map(|upstream| &*upstream.name).collect();
        crosscheck::ports(&process, &raw_upstreams, reader);
        intercept::check(&policy.upstreams, &raw_upstreams, reader);
        crosscheck::failovers(&policy, &raw_upstreams, &names, reader);
        crosscheck::pools(&policy, &raw_upstreams, &names, reader);
        let is_whole = raw_upstreams.len() == names.len()
            && !reader.has_unreadable_files()
            && !raw_upstreams.iter().any(|raw| raw.failed_to_read("routes", reader));
        if let Some(defaults) = self.defaults.as_ref().filter(|_| is_whole) {
            crosscheck::path_parts_of_defaults(&policy, &defaults.node, reader);
        }
        Some(policy)
    }

    fn check_url(&self, raw: &RawUpstream, reader: &mut Reader) {
        let layers = [raw.defaults, raw.preset.map(|preset| &preset.layer)];
        let has_url =
            layers.into_iter().flatten().chain([&raw.user.layer]).any(|l| l.url.is_some());
        let lost_default =
            self.defaults.as_ref().is_some_and(|at| reader.failed_to_read(&at.node, &["url"]));
        let is_pool = !items(&raw.user.layer.pool).is_empty() || raw.failed_to_read("pool", reader);
        if has_url || is_pool || lost_default || raw.failed_to_read("url", reader) {
            return;
        }
        let message = match (raw.preset, preset::find(raw.name)) {
            (Some(_), _) => "add `url`: this preset has no address of its own".into(),
            (None, Some(preset)) => format!("add `provider: {}`, or a `url`", preset.name),
            (None, None) => "add a `url`, or a `provider` that has one".into(),
        };
        reader.report(raw.user.node.id, message);
    }
}

/// The route that a call arrives on decides its mode, wherever the call then goes.
fn pass_on_enforcement(upstreams: &mut [Upstream]) {
    // Twice, since a spare may be a pool.
    for _ in 0..2 {
        let mut reached = HashSet::new();
        for upstream in upstreams.iter() {
            for route in &upstream.routes {
                let (is_enforced, is_reached) =
                    (route.mode == Mode::Enforce, upstream.gets_enforced_calls);
                let spares = route.fallbacks.iter().filter_map(Fallback::spare);
                let pool = route.pool.iter().filter(|_| is_enforced || is_reached);
                let members = pool.flat_map(|pool| &pool.members).map(|member| &member.relay);
                let relays = spares.filter(|_| is_enforced).chain(members);
                reached.extend(relays.map(|relay| relay.upstream.clone()));
            }
        }
        upstreams.iter_mut().for_each(|it| it.gets_enforced_calls = reached.contains(&it.name));
    }
}

fn store(keys: &StoreKeys, reader: &mut Reader) -> Option<StoreSettings> {
    let StoreKeys { path, redis, prefix, tls, max_size } = keys;
    let (path, url) = (unless_off(path), unless_off(redis));
    if let Some(redis) = redis.as_ref().filter(|_| url.is_some() && path.is_some()) {
        reader.report(redis.node.id, "the store is either `redis` or a `path`; remove one");
    }
    if let Some(prefix) = prefix.as_ref().filter(|_| redis.is_none()) {
        reader.report(prefix.node.id, "a prefix is for Redis; add `redis`, or remove this");
    }
    let has_tls = url.as_ref().is_some_and(RedisUrl::has_tls);
    if let Some(tls) = tls.as_ref().filter(|tls| tls.on && !has_tls) {
        reader.report(tls.node.id, "this needs a `redis` URL that begins with rediss://");
    }
    let backend = url.map_or(StoreLocation::Sqlite { path }, |url| StoreLocation::Redis {
        url: url.0,
        prefix: value(prefix).map_or("seawall".into(), |prefix| prefix.0),
        tls: blocks::tls(tls, reader).unwrap_or_default(),
    });
    Some(StoreSettings { backend, max_size: value(max_size)?.0 })
}

fn policy(
    keys: &ProcessKeys,
    defaults: Option<&LayerKeys>,
    upstreams: Vec<Arc<Upstream>>,
    reader: &mut Reader,
) -> Option<Policy> {
    // `mode` has become the weakest layer of each route.
    let ProcessKeys {
        mode: _,
        listen,
        admin,
        allow,
        limits,
        shutdown,
        log,
        store,
        ca,
        sentry,
        workers,
    } = keys;
    let AdminKeys { listen: admin_listen, token } = admin.as_ref()?;
    let AllowKeys { origins, hosts } = &allow.clone().unwrap_or_default();
    let LimitsKeys { memory: _, connections, head, slow_caller, replay, buffer } =
        limits.as_ref()?;
    let ShutdownKeys { drain, grace } = shutdown.as_ref()?;
    let LogKeys { level, user_id_header } = log.as_ref()?;
    let SentryKeys { dsn } = &sentry.clone().unwrap_or_default();
    let bytes = |size: u64| usize::try_from(size).unwrap_or(usize::MAX);
    Some(Policy {
        listen: value(listen)?,
        admin: AdminSettings { listen: value(admin_listen)?, token: unless_off(token) },
        allow: Allow {
            origins: items(origins).iter().map(|origin| origin.0.clone()).collect(),
            hosts: items(hosts).iter().map(|host| host.0.clone()).collect(),
        },
        limits: Limits {
            memory: reconcile::memory(limits.as_ref()?).map(bytes),
            connections: value(connections)?.0 as usize,
            head: bytes(value(head)?.0),
            slow_caller: unless_off(slow_caller).unwrap_or(Timeout::NEVER),
            replay: bytes(value(replay)?.0),
            buffer: bytes(value(buffer)?.0),
        },
        shutdown: Shutdown {
            drain: unless_off(drain).map_or(Duration::ZERO, |drain| drain.0),
            grace: value(grace)?.0,
        },
        log: LogSettings { level: value(level)?, user_id_header: unless_off(user_id_header) },
        store: self::store(store.as_ref()?, reader)?,
        intercept: intercept::settings(ca.as_ref(), defaults, &upstreams, reader),
        sentry_dsn: value(dsn).map(|dsn| dsn.0),
        workers: value(workers)?.0.and_then(|count| NonZeroUsize::new(count.0 as usize)),
        by_name: upstreams
            .iter()
            .map(|upstream| (upstream.name.clone(), upstream.clone()))
            .collect(),
        by_host: HostTable::new(&upstreams, |name| preset::find(name).is_some()),
        upstreams,
    })
}
