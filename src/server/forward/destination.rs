//! Which upstream, if any, a request to the forward proxy is for.

use std::sync::Arc;

use http::{Uri, uri::Authority};

use crate::{
    durable::queue,
    policy::{EgressProxy, Policy, Target, Tls, Upstream, host_matches, path_below},
    proxy::Port,
};

/// The scheme, host and port that a caller asked for.
#[derive(Clone)]
pub struct Origin {
    pub https: bool,
    /// In lower case.
    pub host: String,
    pub port: u16,
}

impl Origin {
    /// Of a request in absolute form or authority form (RFC 9112, section 3.2).
    pub fn of(uri: &Uri) -> Option<Self> {
        let (https, default_port) = match uri.scheme_str() {
            None => (false, 443),
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            Some(_) => return None,
        };
        let (authority, host) = (uri.authority()?, uri.host()?);
        let has_port = !authority.as_str().ends_with(host);
        let port = if has_port { authority.port_u16()? } else { default_port };
        Some(Self { https, host: host.to_ascii_lowercase(), port })
    }

    pub fn target(&self, tls: Tls, proxy: Option<EgressProxy>) -> Option<Target> {
        let authority = Authority::try_from(format!("{}:{}", self.host, self.port)).ok()?;
        let base_path = String::new();
        Some(Target { https: self.https, authority, base_path, http2: false, tls, proxy })
    }

    pub fn is_among(&self, names: &[String]) -> bool {
        names.iter().any(|name| host_matches(name, &self.host))
    }

    /// Other ports of an intercepted host may speak something other than HTTP.
    pub fn intercepted_by<'p>(&self, policy: &'p Policy) -> Option<&'p Arc<Upstream>> {
        let upstream = policy.upstreams.iter().find(|it| self.is_among(&it.intercept))?;
        let url = upstream.url();
        // A name that only stands for `url` has no port of its own.
        let is_alias = !self.is_host_of(url) && !self.is_further_host_of(upstream);
        (self.port == url.port() || is_alias && matches!(self.port, 80 | 443)).then_some(upstream)
    }

    fn is_host_of(&self, url: &Target) -> bool {
        url.authority.host() == self.host
    }

    fn is_further_host_of(&self, upstream: &Upstream) -> bool {
        !upstream.hosts_replaced && upstream.allows_host(&self.host)
    }

    /// The port and path by which an SDK with a base URL would have made the same call. `None` if
    /// `path`, which may have a query, is outside the upstream's `url`.
    pub fn as_call_to(&self, upstream: &Upstream, path: &str) -> Option<(Port, String)> {
        let (name, url) = (&upstream.name, upstream.url());
        let port = |upstream| Port { upstream, loopback: true };
        if queue::is_status_path(path) {
            Some((port(None), path.into()))
        } else if let Some(rest) = path_below(&url.base_path, path).filter(|_| self.is_host_of(url))
        {
            Some((port(None), format!("/{name}{rest}")))
        } else if self.is_further_host_of(upstream) {
            // On the upstream's own port, no other upstream that lists the host can compete for it.
            let is_plain = !self.host.contains('_');
            is_plain.then(|| (port(Some(Arc::clone(name))), format!("/{}{path}", self.host)))
        } else {
            (!self.is_host_of(url)).then(|| (port(None), format!("/{name}{path}")))
        }
    }
}
