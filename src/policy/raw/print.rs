//! A layered policy as YAML, for `check --print`.
//!
//! Values are shown as they were written, so a variable appears as its name. What may be a secret
//! written out in full is masked.

use serde_yaml::Value as Yaml;

use crate::policy::yaml::tree::{Node, NodeKind, same_key};

pub(super) const MASK: &str = "***";

/// Leaves out the keys that have no value.
pub fn block<'a>(entries: impl IntoIterator<Item = (&'a str, Yaml)>) -> Yaml {
    let entries = entries.into_iter().filter(|(_, value)| !value.is_null());
    Yaml::Mapping(entries.map(|(key, value)| (key.into(), masked(key, value))).collect())
}

pub(super) fn as_written(node: &Node) -> Yaml {
    match &node.kind {
        NodeKind::Null => Yaml::Null,
        NodeKind::Text(text) => text.as_ref().into(),
        NodeKind::Literal(text) => {
            let same = |value: &Yaml| {
                serde_yaml::to_string(value).is_ok_and(|s| s.trim().eq_ignore_ascii_case(text))
            };
            serde_yaml::from_str(text).ok().filter(same).unwrap_or_else(|| text.as_ref().into())
        }
        NodeKind::List(items) => items.iter().map(as_written).collect(),
        NodeKind::Map(entries) => block(
            entries.iter().filter_map(|(key, value)| Some((key.written()?, as_written(value)))),
        ),
    }
}

fn masked(key: &str, mut value: Yaml) -> Yaml {
    let is = |names: &[&str]| names.iter().any(|name| same_key(key, name));
    match &mut value {
        Yaml::Mapping(headers) if is(&["headers"]) => {
            headers.values_mut().for_each(|value| *value = MASK.into());
        }
        Yaml::String(url) if is(&["url", "redis", "path"]) => {
            let user = url.rfind('@').filter(|_| !is(&["path"]));
            if let Some(query) = url.find('?') {
                url.replace_range(query + 1.., MASK);
            }
            if let Some(end) = user {
                let end = if url.get(end..=end) == Some("@") { end } else { url.len() };
                url.replace_range(url[..end].find("://").map_or(0, |scheme| scheme + 3)..end, MASK);
            }
        }
        _ if is(&["token", "dsn"]) => value = MASK.into(),
        _ => {}
    }
    value
}

/// The entries of each block in turn.
pub fn join(blocks: impl IntoIterator<Item = Yaml>) -> Yaml {
    let entries = blocks.into_iter().flat_map(|block| match block {
        Yaml::Mapping(entries) => entries,
        _ => Default::default(),
    });
    Yaml::Mapping(entries.collect())
}

/// What a route has that its upstream has not.
pub fn difference(mut route: Yaml, upstream: &Yaml) -> Yaml {
    if let Yaml::Mapping(entries) = &mut route {
        entries.retain(|key, value| {
            let inherited = &upstream[key];
            if value == inherited {
                return false;
            }
            match (&mut *value, inherited) {
                (Yaml::Sequence(rules), Yaml::Sequence(inherited)) if key == "rules" => {
                    rules.retain(|rule| !inherited.contains(rule));
                }
                _ => *value = difference(std::mem::take(value), inherited),
            }
            true
        });
    }
    route
}
