//! Which upstream a request is for, and the way back for a `Location` that points into it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{
    HeaderValue, Uri,
    uri::{Authority, PathAndQuery},
};
use percent_encoding::percent_decode_str;

use super::{Call, Code, LiveUpstream, ProxyError, Snapshot};
use crate::policy::{closest, path_below};

/// One of the proxy's listeners.
#[derive(Clone, Debug)]
pub struct Port {
    /// The upstream whose own port this is.
    pub upstream: Option<Arc<str>>,
    pub loopback: bool,
}

pub struct Address<'s> {
    pub upstream: &'s LiveUpstream,
    pub host: Option<Authority>,
    pub target: PathAndQuery,
    /// No path followed the prefix.
    pub is_bare: bool,
}

pub fn resolve<'s>(
    snapshot: &'s Snapshot,
    port: &Port,
    uri: &Uri,
) -> Result<Address<'s>, ProxyError> {
    let whole = uri.path_and_query().map_or("", PathAndQuery::as_str);
    let Some(after_slash) = whole.strip_prefix('/') else {
        return Err(Code::BadRequest
            .because("No upstream has `intercept`, so seawall is not a forward proxy. Set it as the SDK's base URL."));
    };
    let (first, rest) =
        after_slash.split_at(after_slash.find(['/', '?']).unwrap_or(after_slash.len()));

    let own = port.upstream.as_deref();
    let (upstream, host, rest) = match (own, snapshot.upstream(own.unwrap_or(first))) {
        (None, Some(named)) => (named, None, rest),
        (None, None) => {
            let host = as_host(first).ok_or_else(|| unknown(snapshot, first))?;
            (by_host(snapshot, &host)?, Some(host), rest)
        }
        (Some(_), Some(own)) => match as_host(first).filter(|h| own.policy.allows_host(h.as_str()))
        {
            Some(host) => (own, Some(host), rest),
            None => (own, None, whole),
        },
        (Some(_), None) => return Err(unknown(snapshot, "")),
    };
    let is_bare = !rest.starts_with('/');
    let target = match upstream.policy.sdk.missing_prefix(rest) {
        Some(prefix) => format!("{prefix}{rest}").parse(),
        None if is_bare => format!("/{rest}").parse(),
        None => rest.parse(),
    };
    let target = target.map_err(|_| Code::BadRequest.because("The path is not a valid one."))?;
    Ok(Address { upstream, host, target, is_bare })
}

/// Servers differ in what they take for `..`, so every spelling is refused.
pub fn check_stays_inside(path: &str) -> Result<(), ProxyError> {
    if memchr::memchr2(b'.', b'%', path.as_bytes()).is_none() {
        return Ok(());
    }
    let decoded = std::borrow::Cow::from(percent_decode_str(path));
    let mut segments = decoded.split(|byte| matches!(byte, b'/' | b'\\'));
    if segments.any(|segment| segment == b".." || segment.starts_with(b"..;")) {
        return Err(Code::BadRequest.because("The path may not hold a '..' segment."));
    }
    Ok(())
}

/// Only a plain name will do: a port or a user in it could lead anywhere.
fn as_host(segment: &str) -> Option<Authority> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-');
    let is_name = segment.len() <= 253 && segment.contains('.') && segment.bytes().all(plain);
    is_name.then(|| segment.to_ascii_lowercase().try_into().ok()).flatten()
}

fn by_host<'s>(snapshot: &'s Snapshot, host: &Authority) -> Result<&'s LiveUpstream, ProxyError> {
    let holder = snapshot.policy.by_host.find(host.as_str());
    let upstream = holder.and_then(|holder| snapshot.upstream(&holder.name));
    let upstream = upstream.ok_or_else(|| unknown(snapshot, host.as_str()))?;
    // Read first, so that workers do not contend for the cache line.
    if !upstream.state.is_called_by_host.load(Relaxed) {
        upstream.state.is_called_by_host.store(true, Relaxed);
    }
    Ok(upstream)
}

/// `asked` may hold a secret, so the message gives only the policy's own names.
fn unknown(snapshot: &Snapshot, asked: &str) -> ProxyError {
    const MAX_NAMED: usize = 10;
    const MAX_COMPARED: usize = 100;
    let upstreams = &snapshot.policy.upstreams;
    let names = Vec::from_iter(upstreams.iter().take(MAX_COMPARED).map(|up| &*up.name));
    let hint = closest(asked, &names).map(|name| format!(" Did you mean /{name}/?"));
    let more = if names.len() > MAX_NAMED { " and others" } else { "" };
    let named = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| format!("/{name}/")));
    Code::UnknownUpstream.because(format!(
        "No upstream is served at this path. The policy has {}{more}.{}",
        named.join(", "),
        hint.unwrap_or_default()
    ))
}

/// Rewrites a `Location` so that following it comes back through seawall, or else leaves it for good.
pub fn relocate(header: &HeaderValue, call: &Call, port: &Port) -> Option<HeaderValue> {
    let seawall = call.addressed_as.as_ref()?.to_str().ok()?;
    let location = header.to_str().ok()?;
    let target = call.pool.target();
    let default_port = if target.https { ":443" } else { ":80" };
    let (authority, path) = match location.split_once("//") {
        Some((before, rest))
            if ["", "http:", "https:"].iter().any(|s| s.eq_ignore_ascii_case(before)) =>
        {
            let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            (Some(authority.trim_end_matches(default_port)), path)
        }
        _ if location.starts_with('/') => (None, location),
        _ => return None,
    };

    let own = target.authority.as_str().trim_end_matches(default_port);
    let origin = if authority.is_some() { format!("http://{seawall}") } else { String::new() };
    let rewritten = match authority.filter(|authority| !authority.eq_ignore_ascii_case(own)) {
        Some(other) => {
            let host =
                as_host(other).filter(|host| call.route.upstream.allows_host(host.as_str()))?;
            format!("{origin}/{host}{path}")
        }
        None => {
            let name =
                if port.upstream.is_some() { None } else { Some(&*call.route.upstream.name) };
            let prefix = call.host.as_ref().map(Authority::as_str).or(name);
            match path_below(&target.base_path, path) {
                Some(rest) => match prefix {
                    Some(prefix) => format!("{origin}/{prefix}{rest}"),
                    None => format!("{origin}/{}", rest.strip_prefix('/').unwrap_or(rest)),
                },
                None => return away_from_seawall(header, call),
            }
        }
    };
    rewritten.try_into().ok()
}

/// Spells out the origin of a `Location` that is only a path. Resolved against seawall's address,
/// it could carry the caller's credential to another upstream.
pub fn away_from_seawall(header: &HeaderValue, call: &Call) -> Option<HeaderValue> {
    let path =
        header.to_str().ok().filter(|path| path.starts_with('/') && !path.starts_with("//"))?;
    let target = call.pool.target();
    let scheme = if target.https { "https" } else { "http" };
    format!("{scheme}://{}{path}", target.authority).try_into().ok()
}
