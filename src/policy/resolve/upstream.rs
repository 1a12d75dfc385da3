//! Builds an upstream and its routes from a preset and the user's keys.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use serde_yaml::Value as Yaml;

use super::{
    intercept,
    route::{NamedRoute, RouteLayers, UpstreamBase, attempt_of},
};
use crate::policy::{
    model::{
        Example, Route, Upstream,
        router::{RouteTrie, Router},
    },
    problem::suggest,
    raw::{
        layer_keys::LayerKeys,
        merge::Layered,
        policy_keys::{UpstreamKeys, UpstreamSettingsKeys},
        print,
        read::{OrOff, Spanned, TWICE, items, unless_off, value},
        reader::Reader,
    },
    yaml::tree::Node,
};

const MAX_ROUTES: usize = 2000;
/// Bounds the routes made for each of the user's that overlaps one of the preset's.
const MAX_PAIRS: usize = 20_000;
const DEFAULT_SLOW_AFTER: Duration = Duration::from_secs(5);

/// All that is written about one upstream.
pub struct RawUpstream<'a> {
    pub name: &'a Arc<str>,
    pub builtin: &'a LayerKeys,
    pub defaults: Option<&'a LayerKeys>,
    pub preset: Option<&'a Spanned<UpstreamKeys>>,
    pub user: &'a Spanned<UpstreamKeys>,
}

impl RawUpstream<'_> {
    /// Also fills `shown`, if given, with the upstream as `check --print` shows it.
    pub fn resolve(&self, shown: Option<&mut Yaml>, reader: &mut Reader) -> Option<Upstream> {
        let examples = self.examples(reader);
        let base = self.base(&examples, reader);
        let (route_layers, router) = self.route_layers(reader);
        let mut routes: Vec<Arc<Route>> = Vec::with_capacity(route_layers.len());
        for &(layers, parent) in &route_layers {
            let route = layers.resolve(&base, routes.get(parent).map(|r| &**r), reader)?;
            routes.push(route.into());
        }
        self.check_path_parts(&route_layers, &routes, reader);

        let settings = self.settings();
        if let Some(shown) = shown {
            *shown = self.to_yaml(&settings, &base, &route_layers, reader);
        }
        let UpstreamSettingsKeys { listen, page, slow_after, sdk_path, hosts, .. } = &settings;
        let hosts: Vec<_> = items(hosts).iter().map(|host| host.0.clone()).collect();
        let sdk_path = sdk_path.as_ref().map_or("", |path| path.as_str());
        Some(Upstream {
            name: self.name.clone(),
            provider: self.user.provider.as_ref().map(|provider| provider.label()),
            listen: unless_off(listen),
            page: value(page).unwrap_or(false),
            slow_after: unless_off(slow_after),
            sdk_path: sdk_path.trim_end_matches('/').into(),
            hosts_replaced: self.user.layer.url.is_some()
                && self.user.settings.hosts.is_none()
                && !hosts.is_empty(),
            intercept: self.intercepted(&hosts, reader),
            sdk: intercept::sdk(&settings),
            hosts,
            routes,
            examples,
            router,
            gets_enforced_calls: false,
        })
    }

    fn settings(&self) -> UpstreamSettingsKeys {
        let mut settings = self.preset.map(|preset| preset.settings.clone()).unwrap_or_default();
        settings.overlay(&self.user.settings);
        settings.slow_after.get_or_insert_with(|| Spanned {
            value: OrOff(Some(DEFAULT_SLOW_AFTER)),
            node: Node::literal(humantime::format_duration(DEFAULT_SLOW_AFTER)),
            by_user: false,
        });
        settings
    }

    /// The user's keys, then the preset's.
    fn user_and_preset(&self) -> impl Iterator<Item = &Spanned<UpstreamKeys>> {
        [self.user].into_iter().chain(self.preset)
    }

    /// Whether some of `key` may have failed to read, here or in the preset.
    pub fn failed_to_read(&self, key: &str, reader: &Reader) -> bool {
        self.user_and_preset().any(|keys| reader.failed_to_read(&keys.node, &[key, "provider"]))
    }

    fn examples(&self, reader: &mut Reader) -> Vec<Arc<Example>> {
        let mut examples = Vec::new();
        for written in self.user_and_preset().filter_map(|keys| keys.examples.as_ref()) {
            report_repeats(written.iter().map(|example| (&example.name, &example.node)), reader);
            examples.extend(written.iter().map(|example| example.value.clone()));
        }
        examples
    }

    fn base<'b>(&'b self, examples: &'b [Arc<Example>], reader: &Reader) -> UpstreamBase<'b> {
        let preset = self.preset.map(|preset| &preset.layer);
        let mut weak = self.builtin.clone();
        self.defaults.into_iter().chain(preset).for_each(|layer| weak.overlay(layer));
        UpstreamBase {
            weak,
            upstream: &self.user.layer,
            given_attempt: preset.and_then(attempt_of).or(attempt_of(self.builtin)),
            examples,
            has_all_examples: !self.failed_to_read("examples", reader),
        }
    }

    /// Every route that a call can get, each with the index of its parent.
    fn route_layers(&self, reader: &mut Reader) -> (Vec<(RouteLayers<'_>, usize)>, Router) {
        let presets = self.preset.map(|preset| named_routes(preset, reader)).unwrap_or_default();
        let (users, tunings): (Vec<_>, Vec<_>) = named_routes(self.user, reader)
            .into_iter()
            .partition(|route| route.keys.r#match.is_some());
        for tuning in tunings.iter().filter(|t| !presets.iter().any(|p| p.name == t.name)) {
            if !self.failed_to_read("routes", reader) {
                let advice = suggest(tuning.name, presets.iter().map(|route| &**route.name));
                let tune = format!(", or use the name of a preset's route to tune it: {advice}");
                let tune = if presets.is_empty() { "" } else { &tune };
                reader.report(tuning.keys.node.id, format!("add the key `match`{tune}"));
            }
        }

        let mut route_layers = vec![(RouteLayers::default(), usize::MAX)];
        let mut router = Router::default();
        insert_all(&presets, route_layers.len(), &mut router.preset, reader);
        for &preset in &presets {
            reader.require(&preset.keys.node, "match", preset.keys.r#match.as_ref());
            let tuning = tunings.iter().copied().find(|tuning| tuning.name == preset.name);
            route_layers.push((RouteLayers { preset: Some(preset), tuning, user: None }, 0));
        }
        let first_user = route_layers.len();
        insert_all(&users, first_user, &mut router.user, reader);
        route_layers.extend(
            users
                .iter()
                .map(|&user| (RouteLayers { user: Some(user), ..RouteLayers::default() }, 0)),
        );

        for (preset_index, preset) in (1..).zip(&presets) {
            for (user_index, &user) in (first_user..).zip(&users) {
                let (ours, theirs) = (preset.patterns(), user.patterns());
                if !ours.iter().any(|a| theirs.iter().any(|b| a.overlaps(b))) {
                    continue;
                }
                if router.pairs.len() == MAX_PAIRS {
                    let message = format!("these overlap the preset's in over {MAX_PAIRS} ways");
                    reader.report(self.user.node.id, format!("narrow the routes: {message}"));
                    return (route_layers, router);
                }
                router.pairs.insert((preset_index, user_index), route_layers.len());
                route_layers.push((
                    RouteLayers { user: Some(user), ..route_layers[preset_index].0 },
                    preset_index,
                ));
            }
        }
        (route_layers, router)
    }

    /// A `path.NAME` must be in a pattern of its route, or of any route if it stands outside one.
    fn check_path_parts(
        &self,
        route_layers: &[(RouteLayers, usize)],
        routes: &[Arc<Route>],
        reader: &mut Reader,
    ) {
        if self.failed_to_read("routes", reader) {
            return;
        }
        let mut scopes: HashMap<_, (&Node, BTreeSet<&str>)> = HashMap::new();
        for ((layers, _), route) in route_layers.iter().zip(routes) {
            let written = [layers.preset, layers.tuning, layers.user].into_iter().flatten();
            let nodes = written.map(|route| &route.keys.node);
            for node in nodes.chain(self.user_and_preset().map(|keys| &keys.node)) {
                let (_, names) = scopes.entry(node.id).or_insert((node, BTreeSet::new()));
                names.extend(route.patterns.iter().flat_map(|pattern| pattern.names()));
            }
        }
        let mut scopes: Vec<_> = scopes.into_values().collect();
        // A route sorts after its upstream, so within a route its own names replace the upstream's.
        scopes.sort_by_key(|(node, _)| node.id);
        let mut known_at = HashMap::new();
        for (node, names) in &scopes {
            known_at.extend(reader.path_parts.range(node.extent()).map(|(id, _)| (*id, names)));
        }
        for (id, names) in known_at {
            reader.check_path_parts(id, names);
        }
    }

    fn to_yaml(
        &self,
        settings: &UpstreamSettingsKeys,
        base: &UpstreamBase,
        route_layers: &[(RouteLayers, usize)],
        reader: &mut Reader,
    ) -> Yaml {
        let layer = RouteLayers::default().merge(base, reader).to_yaml();
        let routes = route_layers.iter().filter_map(|(layers, _)| {
            let keys = layers.user.or(layers.preset)?.keys;
            let beneath = layers.user.and(layers.preset);
            let head = print::block([
                ("name", keys.name.to_yaml()),
                ("match", keys.r#match.to_yaml()),
                (
                    "over_preset_route",
                    beneath.map_or(Yaml::Null, |route| route.keys.name.to_yaml()),
                ),
            ]);
            Some(print::join([
                head,
                print::difference(layers.merge(base, reader).to_yaml(), &layer),
            ]))
        });
        let routes = print::block([("routes", routes.collect())]);
        let provider = print::block([("provider", self.user.provider.to_yaml())]);
        print::join([provider, settings.to_yaml(), layer, routes])
    }
}

fn named_routes<'a>(keys: &'a Spanned<UpstreamKeys>, reader: &mut Reader) -> Vec<NamedRoute<'a>> {
    let written = keys.routes.as_deref().unwrap_or_default();
    if written.len() > MAX_ROUTES {
        reader.report(keys.node.id, format!("an upstream has at most {MAX_ROUTES} routes"));
        return Vec::new();
    }
    let named = written.iter().filter_map(|keys| {
        let name = reader.require(&keys.node, "name", keys.name.as_ref())?;
        if &*name.0 == "default" {
            let message =
                "`default` is the route of calls that match no other; choose another name";
            reader.report(name.node.id, message);
        }
        if let Some(patterns) = keys.r#match.as_ref().filter(|patterns| patterns.is_empty())
            && !reader.has_skipped(&patterns.node)
        {
            reader.report(patterns.node.id, "add a pattern such as `POST /v1/things`");
        }
        Some(NamedRoute { name: &name.0, keys })
    });
    let routes: Vec<_> = named.collect();
    report_repeats(routes.iter().map(|route| (route.name, &route.keys.node)), reader);
    routes
}

fn report_repeats<'a>(named: impl Iterator<Item = (&'a Arc<str>, &'a Node)>, reader: &mut Reader) {
    let mut seen = HashMap::new();
    for (name, node) in named {
        if let Some(first) = seen.insert(name, node) {
            reader.conflict(node, first, "its name is taken at {other}; give each its own");
        }
    }
}

fn insert_all(
    routes: &[NamedRoute],
    first_index: usize,
    tree: &mut RouteTrie,
    reader: &mut Reader,
) {
    for (index, route) in (first_index..).zip(routes) {
        for pattern in route.patterns() {
            if let Err(other) = tree.insert(pattern, index) {
                reader.conflict(&pattern.node, &routes[other - first_index].keys.node, TWICE);
            }
        }
    }
}
