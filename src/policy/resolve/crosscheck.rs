//! Checks that span layers or upstreams: ports, failover cycles, pools, and the notes of `check`.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::SocketAddr,
};

use super::upstream::RawUpstream;
use crate::policy::{
    model::{Fallback, Policy},
    problem::suggest,
    raw::{
        layer_keys::LayerKeys,
        merge::Layered,
        policy_keys::{ProcessKeys, UpstreamKeys},
        read::{Spanned, items},
        reader::Reader,
    },
    yaml::tree::Node,
};

const MAX_MEMBERS: usize = 64;

impl RawUpstream<'_> {
    /// Every layer that is written for this upstream, its routes' too.
    fn layers(&self) -> impl Iterator<Item = &LayerKeys> {
        let bodies = [self.user].into_iter().chain(self.preset);
        self.defaults.into_iter().chain(bodies.flat_map(|keys| keys.layers()))
    }

    /// The headers with a word such as `$KEY`, which was probably meant as a variable.
    pub fn headers_with_bare_variables(&self) -> BTreeSet<&str> {
        let is_bare = |word: &[u8]| {
            matches!(word, [b'$', b'A'..=b'Z', rest @ ..]
                if rest.iter().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_')))
        };
        let headers = self.layers().flat_map(|layer| &layer.headers).flat_map(|it| it.map.iter());
        let suspects = headers.filter(|(_, it)| it.as_bytes().split(|b| *b == b' ').any(is_bare));
        suspects.map(|(name, _)| name.as_str()).collect()
    }

    /// The keys of `defaults` that do not apply because the preset sets them.
    pub fn shadowed(&self) -> Vec<String> {
        let (Some(defaults), Some(preset)) = (self.defaults, self.preset) else {
            return Vec::new();
        };
        let (defaults, user) = (defaults.to_yaml(), self.user.layer.to_yaml());
        let presets: Vec<_> = preset.layers().map(Layered::to_yaml).collect();
        let mut shadowed = Vec::new();
        for (name, value) in defaults.as_mapping().into_iter().flatten() {
            let inner = value.as_mapping().map(|block| block.keys().map(Some).collect());
            for key in inner.unwrap_or(vec![None]) {
                let pick = |layer: &serde_yaml::Value| match key {
                    Some(key) if layer[name].is_mapping() => layer[name][key].clone(),
                    _ => layer[name].clone(),
                };
                let differs = |layer| !pick(layer).is_null() && pick(layer) != pick(&defaults);
                if name != "rules" && pick(&user).is_null() && presets.iter().any(differs) {
                    let path = [Some(name), key].into_iter().flatten().filter_map(|k| k.as_str());
                    shadowed.push(path.collect::<Vec<_>>().join("."));
                }
            }
        }
        shadowed
    }
}

impl UpstreamKeys {
    pub(super) fn layers(&self) -> impl Iterator<Item = &LayerKeys> {
        let routes = self.routes.iter().flatten().map(|route| &route.layer);
        [&self.layer].into_iter().chain(routes)
    }
}

pub(super) fn ports(process: &ProcessKeys, upstreams: &[RawUpstream], reader: &mut Reader) {
    let shared = [process.listen.as_ref(), process.admin.as_ref().and_then(|a| a.listen.as_ref())];
    let own = upstreams.iter().filter_map(|raw| {
        let Spanned { value, node, .. } = raw.user.settings.listen.as_ref()?;
        Some((value.0?, node))
    });
    let mut listeners: Vec<(SocketAddr, &Node)> =
        shared.into_iter().flatten().map(|at| (at.value, &at.node)).chain(own).collect();
    listeners.retain(|(address, _)| address.port() != 0);
    // The built-in ones first, so that a collision is reported in the user's file.
    listeners.sort_by_key(|(_, node)| node.id);

    for (index, (address, node)) in listeners.iter().enumerate() {
        let collides = |(other, _): &&(SocketAddr, &Node)| {
            let covers = |a: &SocketAddr, b: &SocketAddr| {
                a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4())
            };
            address.port() == other.port()
                && (address == other || covers(address, other) || covers(other, address))
        };
        if let Some((_, other)) = listeners[..index].iter().find(collides) {
            reader.conflict(node, other, "this port is taken by the listener at {other}");
        }
    }
    for layer in upstreams.iter().flat_map(RawUpstream::layers) {
        let proxy = layer.connection.proxy.as_ref().and_then(|proxy| proxy.keys.url.as_ref());
        let url = layer.url.as_ref().map(|url| (&url.value, &url.node));
        for (url, node) in url.into_iter().chain(proxy.map(|url| (&url.address, &url.node))) {
            if let Some((_, other)) = listeners.iter().find(|(address, _)| url.reaches(*address)) {
                let message = "this is seawall's own port ({other}), so calls would loop; \
                               give the address of the upstream itself";
                reader.conflict(node, other, message);
            }
        }
    }
}

/// `names` also holds the upstreams that could not be read.
pub(super) fn failovers(
    policy: &Policy,
    upstreams: &[RawUpstream],
    names: &[&str],
    reader: &mut Reader,
) {
    let mut leads_to: HashMap<&str, BTreeSet<&str>> = HashMap::new();
    for upstream in &policy.upstreams {
        let fallbacks = upstream.routes.iter().flat_map(|route| route.fallbacks.iter());
        leads_to.insert(&upstream.name, fallbacks.filter_map(target).collect());
    }
    for raw in upstreams {
        let name = &**raw.name;
        let mut judged = HashSet::new();
        for fallback in raw.layers().flat_map(|layer| items(&layer.fallback)) {
            let Some(other) = target(fallback).filter(|other| judged.insert(*other)) else {
                continue;
            };
            let is_used = leads_to.get(name).is_some_and(|targets| targets.contains(other));
            if !names.contains(&other) && !reader.has_unreadable_files() {
                report_unknown(&fallback.node, [name, other], names, reader);
            } else if is_used && reaches(&leads_to, other, name) {
                let message = format!(
                    "failing over leads back to `{name}`; end the cycle with `fallback: off` \
                     on the upstream that is the last resort"
                );
                reader.report(fallback.node.id, message);
            }
        }
    }
}

pub(super) fn pools(
    policy: &Policy,
    upstreams: &[RawUpstream],
    names: &[&str],
    reader: &mut Reader,
) {
    let has_pool = |name: &str| {
        policy.upstream(name).is_some_and(|it| it.routes.iter().any(|route| route.pool.is_some()))
    };
    for raw in upstreams.iter().filter(|raw| has_pool(raw.name)) {
        for pool in raw.layers().filter_map(|layer| layer.pool.as_ref()) {
            if pool.len() > MAX_MEMBERS {
                reader.report(pool.node.id, format!("a pool has at most {MAX_MEMBERS} members"));
            } else if pool.is_empty()
                && raw.user.provider.is_none()
                && raw.user.layers().chain(raw.defaults).all(|it| it.url.is_none())
            {
                reader.report(pool.node.id, "with no pool, these calls need a `url`");
            }
            let mut listed = HashSet::new();
            for Spanned { value: member, node, .. } in pool.iter() {
                let name = &*member.relay.upstream;
                if !names.contains(&name) && !reader.has_unreadable_files() {
                    report_unknown(node, [raw.name, name], names, reader);
                } else if has_pool(name) {
                    reader.report(node.id, "this upstream has a pool itself; list its members");
                } else if !listed.insert(name) {
                    reader.report(node.id, "this member is listed twice; give it a `weight`");
                }
            }
        }
    }
}

fn report_unknown(node: &Node, [own_name, other]: [&str; 2], names: &[&str], reader: &mut Reader) {
    let others = names.iter().copied().filter(|known| *known != own_name);
    let advice = match names {
        [_] => "add it under `upstreams`".into(),
        _ => suggest(other, others),
    };
    reader.report(node.id, format!("no upstream has this name; {advice}"));
}

fn target(fallback: &Fallback) -> Option<&str> {
    Some(&fallback.spare()?.upstream)
}

fn reaches(leads_to: &HashMap<&str, BTreeSet<&str>>, from: &str, to: &str) -> bool {
    let (mut seen, mut ahead) = (HashSet::from([from]), vec![from]);
    while let Some(name) = ahead.pop() {
        ahead.extend(leads_to.get(name).into_iter().flatten().filter(|next| seen.insert(next)));
    }
    seen.contains(to)
}

/// A `path.NAME` in `defaults` must be in a pattern of some upstream.
pub(super) fn path_parts_of_defaults(policy: &Policy, defaults: &Node, reader: &mut Reader) {
    let routes = policy.upstreams.iter().flat_map(|upstream| &upstream.routes);
    let names = routes.flat_map(|route| &route.patterns).flat_map(|p| p.names()).collect();
    let ids: Vec<_> = reader.path_parts.range(defaults.extent()).map(|(id, _)| *id).collect();
    ids.into_iter().for_each(|id| reader.check_path_parts(id, &names));
}
