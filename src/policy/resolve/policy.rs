//! The files of a policy as one document, with the presets that it names.

use std::{collections::HashMap, num::NonZeroUsize, path::Path, sync::Arc, time::Duration};

use serde_yaml::Value as Yaml;

use super::{
    entries::Provider,
    layer::Layered,
    read::{At, Read, TWICE, items, same_key, unless_off, value},
    reader::{Author, Reader},
    tree::Node,
    upstream::Sources,
    written::*,
    *,
};

const MAX_UPSTREAMS: usize = 2000;

pub struct Document {
    process: ProcessKeys,
    builtin: Layer,
    defaults: Option<At<Layer>>,
    pub upstreams: Vec<NamedUpstream>,
    presets: HashMap<Provider, Option<At<UpstreamKeys>>>,
    /// The top-level keys of the files so far.
    top_keys: Vec<Node>,
}

impl Document {
    /// The built-in defaults, and the upstreams to serve when there is no policy.
    pub fn builtin(reader: &mut Reader) -> Option<(Self, Upstreams)> {
        let text = include_str!("../builtin.yaml").into();
        let root = reader.parse("(built-in defaults)".as_ref(), text, Author::Preset)?;
        let keys = PolicyKeys::read(&root, reader)?;
        let mut builtin = keys.defaults?.value;
        builtin.idempotency.as_mut()?.on = false;
        builtin.dedupe.as_mut()?.on = false;
        builtin.queue.as_mut()?.on = false;
        builtin.inject.as_mut()?.on = false;
        let document = Self {
            process: keys.process,
            builtin,
            defaults: None,
            upstreams: Vec::new(),
            presets: HashMap::new(),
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
                || reader.is_damaged(key)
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
        self.process.lay(&keys.process);
        self.defaults = self.defaults.take().or(keys.defaults);
        self.add_upstreams(keys.upstreams.unwrap_or_default(), reader);
    }

    pub fn add_upstreams(&mut self, upstreams: Upstreams, reader: &mut Reader) {
        for upstream in upstreams.0 {
            if self.upstreams.len() == MAX_UPSTREAMS {
                let message = format!("a policy has at most {MAX_UPSTREAMS} upstreams");
                return reader.report(upstream.key.mark, message);
            }
            if let Some(first) = self.upstreams.iter().find(|other| other.name == upstream.name) {
                reader.conflict(&upstream.key, &first.key, TWICE);
                continue;
            }
            if let Some(provider) = upstream.keys.as_ref().and_then(|keys| keys.provider.as_ref()) {
                let entry = self.presets.entry(provider.value.clone());
                entry.or_insert_with(|| read_preset(provider, reader));
            }
            self.upstreams.push(upstream);
        }
    }

    pub fn sources(&self) -> Vec<Sources<'_>> {
        let readable = self.upstreams.iter().filter_map(|upstream| {
            let user = upstream.keys.as_ref()?;
            Some(Sources {
                name: &upstream.name,
                builtin: &self.builtin,
                defaults: self.defaults.as_deref(),
                preset: match &user.provider {
                    Some(provider) => Some(self.presets.get(provider)?.as_ref()?),
                    None => None,
                },
                user,
            })
        });
        readable.collect()
    }

    /// Also fills `shown`, if given, with the policy as `check --print` shows it.
    pub fn resolve(&self, shown: Option<&mut Yaml>, reader: &mut Reader) -> Option<Policy> {
        let mut process = self.process.clone();
        reconcile::process(&mut process, reader);
        let sources = self.sources();
        let (mut upstreams, mut shown_upstreams) = (Vec::new(), serde_yaml::Mapping::new());
        for sources in &sources {
            self.check_url(sources, reader);
            let name = sources.name.as_ref().into();
            let shown = shown.is_some().then(|| shown_upstreams.entry(name).or_insert(Yaml::Null));
            upstreams.push(Arc::new(sources.resolve(shown, reader)?));
        }
        if let Some(shown) = shown {
            *shown = print::join([
                process.show(),
                print::block([("upstreams", shown_upstreams.into())]),
            ]);
        }
        let policy = policy(&process, upstreams, reader)?;

        let names: Vec<_> = self.upstreams.iter().map(|upstream| &*upstream.name).collect();
        crosscheck::ports(&process, &sources, reader);
        crosscheck::failovers(&policy, &sources, &names, reader);
        let is_whole = sources.len() == names.len()
            && !reader.has_unreadable_files()
            && !sources.iter().any(|sources| sources.lost("routes", reader));
        if let Some(defaults) = self.defaults.as_ref().filter(|_| is_whole) {
            crosscheck::path_parts_of_defaults(&policy, &defaults.node, reader);
        }
        Some(policy)
    }

    fn check_url(&self, sources: &Sources, reader: &mut Reader) {
        let layers = [sources.defaults, sources.preset.map(|preset| &preset.body.layer)];
        let has_url =
            layers.into_iter().flatten().chain([&sources.user.body.layer]).any(|l| l.url.is_some());
        let lost_default = self.defaults.as_ref().is_some_and(|at| reader.lost(&at.node, &["url"]));
        if has_url || lost_default || sources.lost("url", reader) {
            return;
        }
        let message = match (sources.preset, preset::find(sources.name)) {
            (Some(_), _) => "add `url`: this preset has no address of its own".into(),
            (None, Some(preset)) => format!("add `provider: {}`, or a `url`", preset.name),
            (None, None) => "add a `url`, or a `provider` that has one".into(),
        };
        reader.report(sources.user.node.mark, message);
    }
}

fn read_preset(provider: &At<Provider>, reader: &mut Reader) -> Option<At<UpstreamKeys>> {
    let root = match &provider.value {
        Provider::BuiltIn(name) => {
            let text = preset::find(name)?.yaml.into();
            reader.parse(Path::new(&format!("(preset {name})")), text, Author::Preset)?
        }
        Provider::File(path) => {
            reader.referenced_files.insert(path.clone());
            match files::read_text(path) {
                Ok(text) => reader.parse(path, text.into(), Author::Preset)?,
                Err(error) => {
                    return reader
                        .refuse(&provider.node, format!("cannot read {{value}}: {error}"));
                }
            }
        }
    };
    let keys = At::<UpstreamKeys>::read(&root, reader)?;
    let nodes =
        [keys.provider.as_ref().map(|at| &at.node), keys.body.listen.as_ref().map(|at| &at.node)];
    for node in nodes.into_iter().flatten() {
        reader.report(node.mark, "this key belongs on an upstream, not in a preset");
    }
    Some(keys)
}

fn store_backend(store: &StoreKeys, reader: &mut Reader) -> Backend {
    let (path, redis) = (unless_off(&store.path), unless_off(&store.redis));
    if let Some(redis) = store.redis.as_ref().filter(|_| redis.is_some() && path.is_some()) {
        reader.report(redis.node.mark, "the store is either `redis` or a `path`; remove one");
    }
    if let Some(prefix) = store.prefix.as_ref().filter(|_| store.redis.is_none()) {
        reader.report(prefix.node.mark, "a prefix is for Redis; add `redis`, or remove this");
    }
    let has_tls = redis.as_ref().is_some_and(address::RedisUrl::has_tls);
    if let Some(tls) = store.tls.as_ref().filter(|tls| tls.on && !has_tls) {
        reader.report(tls.node.mark, "this needs a `redis` URL that begins with rediss://");
    }
    redis.map_or(Backend::Sqlite { path }, |url| Backend::Redis {
        url: url.0,
        prefix: value(&store.prefix).map_or("seawall".into(), |prefix| prefix.0),
        tls: route::tls(store.tls.as_ref(), reader).unwrap_or_default(),
    })
}

fn policy(
    keys: &ProcessKeys,
    upstreams: Vec<Arc<Upstream>>,
    reader: &mut Reader,
) -> Option<Policy> {
    let (admin, limits) = (keys.admin.as_ref()?, keys.limits.as_ref()?);
    let (shutdown, log, store) =
        (keys.shutdown.as_ref()?, keys.log.as_ref()?, keys.store.as_ref()?);
    let allow = keys.allow.clone().unwrap_or_default();
    let bytes = |size: u64| usize::try_from(size).unwrap_or(usize::MAX);
    let backend = store_backend(store, reader);
    Some(Policy {
        listen: value(&keys.listen)?,
        admin: Admin { listen: value(&admin.listen)?, token: unless_off(&admin.token) },
        allow: Allow {
            origins: items(&allow.origins).iter().map(|origin| origin.0.clone()).collect(),
            hosts: items(&allow.hosts).iter().map(|host| host.0.clone()).collect(),
        },
        limits: Limits {
            connections: value(&limits.connections)?.0 as usize,
            head: bytes(value(&limits.head)?.0),
            slow_caller: unless_off(&limits.slow_caller).unwrap_or(Timeout::NEVER),
            replay: bytes(value(&limits.replay)?.0),
            buffer: bytes(value(&limits.buffer)?.0),
        },
        shutdown: Shutdown {
            drain: unless_off(&shutdown.drain).map_or(Duration::ZERO, |drain| drain.0),
            grace: value(&shutdown.grace)?.0,
        },
        log: Log { level: value(&log.level)?, user_id_header: unless_off(&log.user_id_header) },
        store: Store { backend, max_size: value(&store.max_size)?.0 },
        sentry_dsn: keys.sentry.as_ref().and_then(|sentry| value(&sentry.dsn)).map(|dsn| dsn.0),
        workers: value(&keys.workers)?.0.and_then(|count| NonZeroUsize::new(count.0 as usize)),
        by_name: upstreams
            .iter()
            .map(|upstream| (upstream.name.clone(), upstream.clone()))
            .collect(),
        upstreams,
        referenced_files: reader.referenced_files.iter().cloned().collect(),
    })
}
