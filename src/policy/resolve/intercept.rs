//! Which names each upstream intercepts.

use std::{net::IpAddr, sync::Arc};

use super::{blocks, upstream::RawUpstream};
use crate::policy::{
    model::{InterceptSettings, SdkSettings, Upstream, hosts_overlap, is_host_name},
    raw::{
        address::{BaseUrl, Intercept, VariableName},
        layer_keys::LayerKeys,
        policy_keys::{CaKeys, UpstreamSettingsKeys},
        read::{items, unless_off, value},
        reader::Reader,
    },
};

/// Each needs a root certificate of its own.
const MAX_NAMES: usize = 256;

impl RawUpstream<'_> {
    /// `hosts` are the upstream's, with every layer applied.
    pub(super) fn intercepted(&self, hosts: &[String], reader: &mut Reader) -> Vec<String> {
        let Some(key) = &self.user.settings.intercept else { return Vec::new() };
        let mut names = match &key.value {
            Intercept::Names(names) => names.iter().map(|name| name.0.clone()).collect(),
            Intercept::OwnHosts => self.own_hosts(hosts),
        };
        let is_unknown = self.failed_to_read("url", reader);
        if matches!(key.value, Intercept::OwnHosts) && names.is_empty() && !is_unknown {
            let message = "this upstream has no host name; list the names by which callers know \
                           it, as in `intercept: [api.example.com]`";
            reader.report(key.node.id, message);
        }
        if names.iter().any(|name| is_address(name)) {
            reader.report(key.node.id, "only names can be intercepted, and not IP addresses");
        }
        names.sort();
        names.dedup();
        names
    }

    fn own_hosts(&self, hosts: &[String]) -> Vec<String> {
        let name_in = |layer: Option<&LayerKeys>| host_name(layer?.url.as_ref()?);
        let written = name_in(Some(&self.user.layer));
        // It is another service that speaks the preset's API, and must not get the provider's keys.
        let is_elsewhere = written.as_ref().is_some_and(|name| name.contains('.'));
        let mut names = Vec::from_iter(written);
        if !is_elsewhere {
            names.extend(name_in(self.preset.map(|preset| &preset.layer).or(self.defaults)));
        }
        if !is_elsewhere || self.user.settings.hosts.is_some() {
            names.extend_from_slice(hosts);
        }
        names
    }
}

fn is_address(name: &str) -> bool {
    name.parse::<IpAddr>().is_ok()
}

fn host_name(url: &BaseUrl) -> Option<String> {
    let host = url.authority.host();
    (is_host_name(host) && !is_address(host) && host != "localhost").then(|| host.into())
}

pub(super) fn sdk(keys: &UpstreamSettingsKeys) -> SdkSettings {
    let names = |list: &[VariableName]| list.iter().map(|name| name.0.clone()).collect();
    SdkSettings {
        env: names(items(&keys.sdk_env)),
        env_unless: names(items(&keys.sdk_env_unless)),
        short_paths: items(&keys.sdk_short_paths).iter().map(ToString::to_string).collect(),
        intercept_note: unless_off(&keys.intercept_note),
    }
}

pub(super) fn settings(
    ca: Option<&CaKeys>,
    defaults: Option<&LayerKeys>,
    upstreams: &[Arc<Upstream>],
    reader: &mut Reader,
) -> InterceptSettings {
    let CaKeys { path, public_path } = &ca.cloned().unwrap_or_default();
    let defaults = defaults.filter(|_| upstreams.iter().any(|it| !it.intercept.is_empty()));
    InterceptSettings {
        ca_path: value(path),
        ca_public_path: value(public_path),
        proxy: defaults.and_then(|keys| blocks::egress_proxy(&keys.connection.proxy, reader)),
    }
}

/// A host has one upstream, so that adding another cannot take its calls.
pub(super) fn check(upstreams: &[Arc<Upstream>], raw: &[RawUpstream], reader: &mut Reader) {
    let mut taken = Vec::new();
    for (upstream, raw) in upstreams.iter().zip(raw) {
        let Some(key) = &raw.user.settings.intercept else { continue };
        if taken.len() + upstream.intercept.len() > MAX_NAMES {
            let message = format!("a policy intercepts at most {MAX_NAMES} names");
            return reader.report(key.node.id, message);
        }
        let is_wanted = |name: &str| upstream.intercept.iter().any(|own| hosts_overlap(own, name));
        if let Some(&(_, other)) = taken.iter().find(|&&(name, _)| is_wanted(name)) {
            let message = "a host here is also intercepted at {other}; leave it to one upstream";
            reader.conflict(&key.node, other, message);
        }
        taken.extend(upstream.intercept.iter().map(|name| (name.as_str(), &key.node)));
    }
}
