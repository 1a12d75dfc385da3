//! Egress proxies: those that the environment names, and whether one applies to a target.

use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::BoxError;
use crate::policy::{EgressProxy, Secret, Target};

/// Names and addresses of loopback, as `NO_PROXY` has them. Some clients do not read a range.
pub const LOOPBACK: &str = "localhost,127.0.0.1,::1";

/// For targets that have no proxy of their own.
#[derive(Clone, Default)]
pub struct EgressProxies {
    pub http: Option<EgressProxy>,
    pub https: Option<EgressProxy>,
}

impl EgressProxies {
    pub fn from_environment() -> Self {
        let named = |name| proxy_in(name).or_else(|| proxy_in("ALL_PROXY"));
        Self { http: named("HTTP_PROXY"), https: named("HTTPS_PROXY") }
    }

    pub fn apply(&self, target: Target) -> Target {
        let fallback = if target.https { &self.https } else { &self.http };
        Target { proxy: target.proxy.or_else(|| fallback.clone()), ..target }
    }
}

/// The value of a variable such as `NO_PROXY`, which may be in either letter case.
pub fn proxy_variable(name: &str) -> Option<String> {
    let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    value(name).or_else(|| value(&name.to_ascii_lowercase()))
}

pub(super) fn proxy_in(variable: &str) -> Option<EgressProxy> {
    let exceptions = proxy_variable("NO_PROXY").unwrap_or_default();
    let url = Secret::new(proxy_variable(variable)?);
    Some(EgressProxy { url, no_proxy: format!("{LOOPBACK},127.0.0.0/8,{exceptions}") })
}

/// The target's proxy, unless `no_proxy` excepts its host.
pub fn proxy_for(target: &Target) -> Result<Option<Intercept>, BoxError> {
    let Some(proxy) = &target.proxy else { return Ok(None) };
    let matcher = Matcher::builder().all(proxy.url.expose()).no(&proxy.no_proxy).build_strict();
    Ok(matcher.map_err(|_| "proxy.url is not a usable address")?.intercept(&target.origin()?))
}
