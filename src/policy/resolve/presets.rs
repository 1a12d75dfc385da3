//! Reads the presets that a policy names, and lays each over the one that it extends.

use std::{collections::HashMap, path::Path};

use crate::policy::{
    preset,
    raw::{
        entries::PresetRef,
        merge::Layered,
        policy_keys::{RouteKeys, UpstreamKeys},
        read::{FromYaml, Spanned},
        reader::{FileOrigin, Reader},
    },
    yaml::tree::{Node, NodeKind},
};

/// Presets in one chain of `extends`. This also ends a cycle.
const MAX_CHAIN: usize = 8;

/// `None` stands for a preset that could not be read.
#[derive(Default)]
pub struct Presets(HashMap<PresetRef, Option<Spanned<UpstreamKeys>>>);

impl Presets {
    pub fn get(&self, name: &PresetRef) -> Option<&Spanned<UpstreamKeys>> {
        self.0.get(name)?.as_ref()
    }

    pub fn load(&mut self, name: &Spanned<PresetRef>, reader: &mut Reader) {
        self.load_link(name, 1, reader);
    }

    fn load_link(&mut self, name: &Spanned<PresetRef>, link: usize, reader: &mut Reader) {
        if self.0.contains_key(name) {
            return;
        }
        if link > MAX_CHAIN {
            let message = format!("these presets form a cycle, or a chain of over {MAX_CHAIN}");
            return reader.report(name.node.id, message);
        }
        let keys = read(name, reader).and_then(|keys| match &keys.extends {
            Some(base) => {
                self.load_link(base, link + 1, reader);
                Some(Spanned { value: extend(self.get(base)?, &keys), ..keys })
            }
            None => Some(keys),
        });
        self.0.insert(name.value.clone(), keys);
    }
}

fn read(name: &Spanned<PresetRef>, reader: &mut Reader) -> Option<Spanned<UpstreamKeys>> {
    let root = match &name.value {
        PresetRef::BuiltIn(name) => {
            let text = preset::find(name)?.yaml.into();
            reader.parse(Path::new(&format!("(preset {name})")), text, FileOrigin::BuiltIn)?
        }
        PresetRef::File(path) => match reader.cache.get_mut().document(path) {
            Ok(text) => reader.parse(path, text.to_string().into(), FileOrigin::Preset)?,
            Err(error) => {
                return reader.refuse(&name.node, format!("cannot read {{value}}: {error}"));
            }
        },
    };
    let keys = Spanned::<UpstreamKeys>::read(&root, reader)?;
    if let Some(provider) = &keys.provider {
        reader.report(provider.node.id, "a preset builds on another with `extends`");
    }
    let modes = keys.layers().filter_map(|layer| Some(&layer.mode.as_ref()?.node));
    let intercept = keys.settings.intercept.iter().map(|key| &key.node);
    for node in keys.settings.listen.iter().map(|key| &key.node).chain(intercept).chain(modes) {
        reader.report(node.id, "this key belongs on an upstream, not in a preset");
    }
    (keys.extends.is_some() || !has_unread_base(&root, reader)).then_some(keys)
}

/// Without its base, a preset would give further errors for the one mistake.
fn has_unread_base(root: &Node, reader: &Reader) -> bool {
    let is_base = |key: &Node| key.written() == Some("extends");
    root.entries().iter().any(|(key, value)| is_base(key) && reader.has_skipped(value))
}

fn extend(base: &UpstreamKeys, own: &UpstreamKeys) -> UpstreamKeys {
    let mut keys = base.clone();
    // One service's credentials must never go to another's address.
    keys.layer.url = None;
    keys.settings.hosts = None;
    (keys.settings.sdk_env, keys.settings.sdk_env_unless) = (None, None);
    keys.settings.intercept_note = None;
    let routes = keys.routes.get_or_insert_default();
    routes.iter_mut().for_each(|route| route.value.layer.url = None);

    let mut own_routes = own.routes.clone().unwrap_or_default();
    for route in &mut own_routes {
        if let Some(index) = routes.iter().position(|it| name_of(it) == name_of(route)) {
            route.value = extend_route(routes.remove(index).value, route);
        }
    }
    routes.extend(own_routes);

    let own_examples = own.examples.as_deref().unwrap_or_default();
    let examples = keys.examples.get_or_insert_default();
    examples.retain(|example| own_examples.iter().all(|own| own.name != example.name));
    examples.extend_from_slice(own_examples);

    keys.settings.overlay(&own.settings);
    keys.layer.overlay(&own.layer);
    keys
}

fn name_of(route: &RouteKeys) -> Option<&str> {
    route.name.as_ref().map(|name| &*name.0)
}

/// Patterns add up, so that the base's examples still reach the route.
fn extend_route(mut route: RouteKeys, own: &RouteKeys) -> RouteKeys {
    route.layer.overlay(&own.layer);
    if let Some(mut patterns) = own.r#match.clone() {
        patterns.value.extend(route.r#match.into_iter().flat_map(|base| base.value));
        patterns.node.kind = NodeKind::List(patterns.iter().map(|it| it.node.clone()).collect());
        route.r#match = Some(patterns);
    }
    route
}
