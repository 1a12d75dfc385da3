//! Keeps web pages out, but for those that `allow.origins` lists.
//!
//! A page in a developer's browser can send requests to loopback, and
//! with a name that it rebinds there it can read the answers too.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{
        ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
        ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_HEADERS,
        ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN, REFERER, USER_AGENT, VARY,
    },
    request::Parts,
    uri::Authority,
};

use super::{Body, Code, ProxyError};
use crate::policy::Allow;

static FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// Nobody outside can register a name under these.
const PRIVATE_SUFFIXES: [&str; 3] = [".svc", ".local", ".internal"];

/// The name and port by which the caller addressed seawall.
pub fn addressed_as(request: &Parts) -> Option<&str> {
    let header = || request.headers.get(HOST).map(|host| host.to_str().unwrap_or("?"));
    request.uri.authority().map(Authority::as_str).or_else(header)
}

/// `loopback` says whether the port that took the request is bound to loopback only.
pub fn check(request: &Parts, allow: &Allow, loopback: bool) -> Result<(), ProxyError> {
    check_host(request, allow, loopback)?;
    let from_elsewhere = match request.headers.get(ORIGIN) {
        Some(origin) => !is_own(origin, request) && !is_listed(origin.as_bytes(), &allow.origins),
        // Images, scripts and links carry no Origin.
        None => request.headers.get(&FETCH_SITE).is_some_and(|s| s != "same-origin" && s != "none"),
    };
    if from_elsewhere {
        return Err(Code::Forbidden.because(
            "seawall refuses calls from web pages. List this page's origin under allow.origins.",
        ));
    }
    Ok(())
}

pub fn check_host(request: &Parts, allow: &Allow, loopback: bool) -> Result<(), ProxyError> {
    let Some(authority) = addressed_as(request) else { return Ok(()) };
    let name = without_port(authority).trim_end_matches('.');
    let is_cluster_name = || {
        // `service.namespace` looks like any public name, so only a browser is refused it.
        let dots = name.matches('.').count();
        dots == 0
            || PRIVATE_SUFFIXES.iter().any(|suffix| ends_with(name, suffix))
            || (dots == 1 && !is_from_browser(request))
    };
    let known = name == "127.0.0.1"
        || name.eq_ignore_ascii_case("localhost")
        || name.parse::<IpAddr>().is_ok()
        || ends_with(name, ".localhost")
        || is_listed(name.as_bytes(), &allow.hosts)
        || (!loopback && is_cluster_name());
    if !known {
        return Err(Code::Forbidden.because(
            "seawall does not answer to this Host. Use its address, or list the name under allow.hosts.",
        ));
    }
    Ok(())
}

/// The `Origin` of a front end that the policy lets in, to which CORS headers are due.
pub fn allowed_origin(request: &Parts, allow: &Allow) -> Option<HeaderValue> {
    if allow.origins.is_empty() {
        return None;
    }
    request.headers.get(ORIGIN).filter(|o| is_listed(o.as_bytes(), &allow.origins)).cloned()
}

fn without_port(authority: &str) -> &str {
    let (rest, end) = authority.strip_prefix('[').map_or((authority, b':'), |ipv6| (ipv6, b']'));
    rest.bytes().position(|byte| byte == end).map_or(rest, |length| &rest[..length])
}

fn ends_with(name: &str, suffix: &str) -> bool {
    let start = name.len().checked_sub(suffix.len());
    start.and_then(|start| name.get(start..)).is_some_and(|end| end.eq_ignore_ascii_case(suffix))
}

fn is_listed(value: &[u8], list: &[String]) -> bool {
    list.iter().any(|listed| listed.as_bytes().eq_ignore_ascii_case(value))
}

fn is_own(origin: &HeaderValue, request: &Parts) -> bool {
    let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    authority.zip(addressed_as(request)).is_some_and(|((_, a), b)| a.eq_ignore_ascii_case(b))
}

pub fn is_from_browser(request: &Parts) -> bool {
    let headers = &request.headers;
    [&ORIGIN, &REFERER, &FETCH_SITE].into_iter().any(|name| headers.contains_key(name))
        || headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
}

/// The answer to a browser's preflight, which is seawall's to give and not the provider's.
pub fn preflight(request: &Parts) -> Option<Response<Body>> {
    let method = request.headers.get(ACCESS_CONTROL_REQUEST_METHOD);
    let method = method.filter(|_| request.method == Method::OPTIONS)?;
    let mut response = Response::new(Body::default());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, method.clone());
    if let Some(names) = request.headers.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    Some(response)
}

pub fn add_cors_headers(headers: &mut HeaderMap, origin: HeaderValue) {
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.append(VARY, ORIGIN.into());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes_beyond_loopback(host: &str, header: (&str, &str)) -> bool {
        let request = http::Request::builder().header(HOST, host).header(header.0, header.1);
        check(&request.body(()).unwrap().into_parts().0, &Allow::default(), false).is_ok()
    }

    #[test]
    fn beyond_loopback_service_names_and_pod_addresses_work_but_not_for_pages() {
        let names = ["seawall:7410", "seawall.pay", "seawall.pay.svc.cluster.local", "192.0.2.7:1"];
        for host in names {
            assert!(passes_beyond_loopback(host, ("user-agent", "node")), "{host}");
            assert!(!passes_beyond_loopback(host, ("origin", "https://page.test")), "{host}");
        }
        for rebound in ["page.test", "www.page.test"] {
            assert!(!passes_beyond_loopback(rebound, ("user-agent", "Mozilla/5.0")), "{rebound}");
        }
    }
}
