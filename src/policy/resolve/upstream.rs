//! From a preset and what the user wrote to an upstream and its routes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use serde_yaml::Value as Yaml;

use super::{
    layer::Layered,
    problem::suggest,
    read::{At, TWICE, items, unless_off, value},
    reader::Reader,
    route::{Base, Recipe, RouteLayer, attempt_of},
    router::{Router, Tree},
    tree::Node,
    written::*,
    *,
};

const MAX_ROUTES: usize = 2000;
/// Bounds the routes made for each of the user's that overlaps one of the preset's.
const MAX_PAIRS: usize = 20_000;
const SLOW_AFTER: Duration = Duration::from_secs(5);

/// All that is written about one upstream.
pub struct Sources<'a> {
    pub name: &'a Arc<str>,
    pub builtin: &'a Layer,
    pub defaults: Option<&'a Layer>,
    pub preset: Option<&'a At<UpstreamKeys>>,
    pub user: &'a At<UpstreamKeys>,
}

impl Sources<'_> {
    /// Also fills `shown`, if given, with the upstream as `check --print` shows it.
    pub fn resolve(&self, shown: Option<&mut Yaml>, reader: &mut Reader) -> Option<Upstream> {
        let examples = self.examples(reader);
        let base = self.base(&examples, reader);
        let (recipes, router) = self.recipes(reader);
        let mut routes: Vec<Arc<Route>> = Vec::with_capacity(recipes.len());
        for &(recipe, parent) in &recipes {
            let merged = recipe.merge(&base, reader);
            let route = recipe.resolve(&merged, &base, routes.get(parent).map(|r| &**r), reader)?;
            routes.push(route.into());
        }
        self.check_path_parts(&recipes, &routes, reader);

        let mut body = self.preset.map(|preset| preset.body.clone()).unwrap_or_default();
        let user = &self.user.body;
        body.listen.lay(&user.listen);
        body.page.lay(&user.page);
        body.slow_after.lay(&user.slow_after);
        body.sdk_path.lay(&user.sdk_path);
        body.hosts.lay(&user.hosts);
        if let Some(shown) = shown {
            *shown = self.show(&body, &base, &recipes, reader);
        }
        let hosts: Vec<_> = items(&body.hosts).iter().map(|host| host.0.clone()).collect();
        let sdk_path = body.sdk_path.as_ref().map_or("", |path| path.as_str());
        Some(Upstream {
            name: self.name.clone(),
            provider: self.user.provider.as_ref().map(|provider| provider.label()),
            listen: unless_off(&body.listen),
            page: value(&body.page).unwrap_or(false),
            slow_after: value(&body.slow_after).map_or(Some(SLOW_AFTER), |after| after.0),
            sdk_path: sdk_path.trim_end_matches('/').into(),
            hosts_replaced: user.layer.url.is_some() && user.hosts.is_none() && !hosts.is_empty(),
            hosts,
            routes,
            examples,
            router,
        })
    }

    /// The user's keys, then the preset's.
    fn both(&self) -> impl Iterator<Item = &At<UpstreamKeys>> {
        [self.user].into_iter().chain(self.preset)
    }

    /// Whether `key` may hold more than could be read, here or in the preset.
    pub fn lost(&self, key: &str, reader: &Reader) -> bool {
        self.both().any(|keys| reader.lost(&keys.node, &[key, "provider"]))
    }

    fn examples(&self, reader: &mut Reader) -> Vec<Arc<Example>> {
        let mut examples = Vec::new();
        for written in self.both().filter_map(|keys| keys.examples.as_ref()) {
            report_repeats(written.iter().map(|example| (&example.name, &example.node)), reader);
            examples.extend(written.iter().map(|example| example.value.clone()));
        }
        examples
    }

    fn base<'b>(&'b self, examples: &'b [Arc<Example>], reader: &Reader) -> Base<'b> {
        let preset = self.preset.map(|preset| &preset.body.layer);
        let mut weak = self.builtin.clone();
        self.defaults.into_iter().chain(preset).for_each(|layer| weak.lay(layer));
        Base {
            weak,
            upstream: &self.user.body.layer,
            given_attempt: preset.and_then(attempt_of).or(attempt_of(self.builtin)),
            examples,
            has_all_examples: !self.lost("examples", reader),
        }
    }

    /// Every route that a call can get, each with the index of its parent.
    fn recipes(&self, reader: &mut Reader) -> (Vec<(Recipe<'_>, usize)>, Router) {
        let presets = self.preset.map(|preset| named_routes(preset, reader)).unwrap_or_default();
        let (users, tunings): (Vec<_>, Vec<_>) = named_routes(self.user, reader)
            .into_iter()
            .partition(|route| route.keys.r#match.is_some());
        for tuning in tunings.iter().filter(|t| !presets.iter().any(|p| p.name == t.name)) {
            if !self.lost("routes", reader) {
                let advice = suggest(tuning.name, presets.iter().map(|route| &**route.name));
                let tune = format!(", or use the name of a preset's route to tune it: {advice}");
                let tune = if presets.is_empty() { "" } else { &tune };
                reader.report(tuning.keys.node.mark, format!("add the key `match`{tune}"));
            }
        }

        let mut recipes = vec![(Recipe::default(), usize::MAX)];
        let mut router = Router::default();
        insert_all(&presets, recipes.len(), &mut router.preset, reader);
        for &preset in &presets {
            reader.require(&preset.keys.node, "match", preset.keys.r#match.as_ref());
            let tuning = tunings.iter().copied().find(|tuning| tuning.name == preset.name);
            recipes.push((Recipe { preset: Some(preset), tuning, user: None }, 0));
        }
        let first_user = recipes.len();
        insert_all(&users, first_user, &mut router.user, reader);
        recipes.extend(
            users.iter().map(|&user| (Recipe { user: Some(user), ..Recipe::default() }, 0)),
        );

        for (preset_index, preset) in (1..).zip(&presets) {
            for (user_index, &user) in (first_user..).zip(&users) {
                let (ours, theirs) = (preset.patterns(), user.patterns());
                if !ours.iter().any(|a| theirs.iter().any(|b| a.overlaps(b))) {
                    continue;
                }
                if router.pairs.len() == MAX_PAIRS {
                    let message = format!("these overlap the preset's in over {MAX_PAIRS} ways");
                    reader.report(self.user.node.mark, format!("narrow the routes: {message}"));
                    return (recipes, router);
                }
                router.pairs.insert((preset_index, user_index), recipes.len());
                recipes
                    .push((Recipe { user: Some(user), ..recipes[preset_index].0 }, preset_index));
            }
        }
        (recipes, router)
    }

    /// A `path.NAME` must be in a pattern of its route, or of any route if it stands outside one.
    fn check_path_parts(
        &self,
        recipes: &[(Recipe, usize)],
        routes: &[Arc<Route>],
        reader: &mut Reader,
    ) {
        if self.lost("routes", reader) {
            return;
        }
        let mut scopes: HashMap<_, (&Node, BTreeSet<&str>)> = HashMap::new();
        for ((recipe, _), route) in recipes.iter().zip(routes) {
            let layers = [recipe.preset, recipe.tuning, recipe.user].into_iter().flatten();
            let nodes = layers.map(|layer| &layer.keys.node);
            for node in nodes.chain(self.both().map(|keys| &keys.node)) {
                let (_, names) = scopes.entry(node.mark).or_insert((node, BTreeSet::new()));
                names.extend(route.patterns.iter().flat_map(|pattern| pattern.names()));
            }
        }
        let mut scopes: Vec<_> = scopes.into_values().collect();
        // A route comes after its upstream, and has the last word on what stands in it.
        scopes.sort_by_key(|(node, _)| node.mark);
        let mut known_at = HashMap::new();
        for (node, names) in &scopes {
            known_at.extend(reader.path_parts.range(node.extent()).map(|(mark, _)| (*mark, names)));
        }
        for (mark, names) in known_at {
            reader.check_path_parts(mark, names);
        }
    }

    fn show(
        &self,
        body: &UpstreamBody,
        base: &Base,
        recipes: &[(Recipe, usize)],
        reader: &mut Reader,
    ) -> Yaml {
        let layer = Recipe::default().merge(base, reader).show();
        let routes = recipes.iter().filter_map(|(recipe, _)| {
            let keys = recipe.user.or(recipe.preset)?.keys;
            let beneath = recipe.user.and(recipe.preset);
            let head = print::block([
                ("name", keys.name.show()),
                ("match", keys.r#match.show()),
                ("over_preset_route", beneath.map_or(Yaml::Null, |route| route.keys.name.show())),
            ]);
            Some(print::join([head, print::difference(recipe.merge(base, reader).show(), &layer)]))
        });
        let routes = print::block([("routes", routes.collect())]);
        let slow_after = humantime::format_duration(SLOW_AFTER).to_string().into();
        let head = print::block([
            ("provider", self.user.provider.show()),
            ("listen", body.listen.show()),
            ("page", body.page.show()),
            ("slow_after", body.slow_after.as_ref().map_or(slow_after, Layered::show)),
            ("sdk_path", body.sdk_path.show()),
            ("hosts", body.hosts.show()),
        ]);
        print::join([head, layer, routes])
    }
}

fn named_routes<'a>(keys: &'a At<UpstreamKeys>, reader: &mut Reader) -> Vec<RouteLayer<'a>> {
    let written = keys.routes.as_deref().unwrap_or_default();
    if written.len() > MAX_ROUTES {
        reader.report(keys.node.mark, format!("an upstream has at most {MAX_ROUTES} routes"));
        return Vec::new();
    }
    let named = written.iter().filter_map(|keys| {
        let name = reader.require(&keys.node, "name", keys.name.as_ref())?;
        if &*name.0 == "default" {
            let message =
                "`default` is the route of calls that match no other; choose another name";
            reader.report(name.node.mark, message);
        }
        if let Some(patterns) = keys.r#match.as_ref().filter(|patterns| patterns.is_empty())
            && !reader.is_damaged(&patterns.node)
        {
            reader.report(patterns.node.mark, "add a pattern such as `POST /v1/things`");
        }
        Some(RouteLayer { name: &name.0, keys })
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

fn insert_all(routes: &[RouteLayer], first_index: usize, tree: &mut Tree, reader: &mut Reader) {
    for (index, route) in (first_index..).zip(routes) {
        for pattern in route.patterns() {
            if let Err(other) = tree.insert(pattern, index) {
                reader.conflict(&pattern.node, &routes[other - first_index].keys.node, TWICE);
            }
        }
    }
}
