//! The headers that seawall reads, writes and keeps from crossing.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONNECTION, CONTENT_LENGTH, COOKIE, Entry, TE, TRANSFER_ENCODING, UPGRADE},
};
use smallvec::SmallVec;

pub static CORRELATION_ID: HeaderName = HeaderName::from_static("x-correlation-id");
pub static CLASS: HeaderName = HeaderName::from_static("seawall-class");
pub static ATTEMPTS: HeaderName = HeaderName::from_static("seawall-attempts");
pub static RULE: HeaderName = HeaderName::from_static("seawall-rule");
pub static SOURCE: HeaderName = HeaderName::from_static("seawall-source");
pub static UPSTREAM: HeaderName = HeaderName::from_static("seawall-upstream");
pub static OUTCOME: HeaderName = HeaderName::from_static("seawall-outcome");
pub static STOPPED: HeaderName = HeaderName::from_static("seawall-stopped");
pub static TIMEOUT: HeaderName = HeaderName::from_static("seawall-timeout");
pub static PRIORITY: HeaderName = HeaderName::from_static("seawall-priority");

const MAX_CORRELATION_ID: usize = 128;

/// Removes what concerns one connection only, and seawall's own headers.
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    strip(headers, |name| name.starts_with("seawall-") || is_hop_by_hop(name));
}

/// Removes what concerns one connection only (RFC 9110, section 7.6.1).
pub fn strip_connection_headers(headers: &mut HeaderMap) {
    strip(headers, is_hop_by_hop);
}

fn strip(headers: &mut HeaderMap, is_unwanted: impl Fn(&str) -> bool) {
    let mut doomed: SmallVec<[HeaderName; 4]> = SmallVec::new();
    for (name, value) in headers.iter() {
        if name == CONNECTION {
            let named = tokens(value).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
            doomed.extend(named.filter_map(|token| HeaderName::from_bytes(token).ok()));
        } else if name == TRANSFER_ENCODING {
            doomed.push(CONTENT_LENGTH);
        } else if !is_unwanted(name.as_str()) {
            continue;
        }
        doomed.push(name.clone());
    }
    for name in doomed {
        headers.remove(name);
    }
}

fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "keep-alive"
            | "te"
            | "upgrade"
            | "expect"
            | "http2-settings"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
    )
}

pub fn tokens<V: AsRef<[u8]> + ?Sized>(value: &V) -> impl Iterator<Item = &[u8]> {
    value.as_ref().split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

pub fn has_token(values: impl IntoIterator<Item: AsRef<[u8]>>, token: &str) -> bool {
    let is_token = |found: &[u8]| found.eq_ignore_ascii_case(token.as_bytes());
    values.into_iter().any(|value| tokens(&value).any(is_token))
}

pub fn set_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

pub fn accept_trailers(headers: &mut HeaderMap) {
    headers.insert(TE, HeaderValue::from_static("trailers"));
}

/// HTTP/2 may split `Cookie`; HTTP/1.1 needs it whole (RFC 9113, section 8.2.3).
pub fn join_cookies(headers: &mut HeaderMap) {
    let crumbs = Vec::from_iter(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes));
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}

/// The caller's id if it is fit for logs, and otherwise a new one.
pub fn correlation_id(given: Option<&HeaderValue>) -> HeaderValue {
    let is_sane = |id: &[u8]| {
        (1..=MAX_CORRELATION_ID).contains(&id.len())
            && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/=+@|".contains(byte))
    };
    let new = || hexadecimal(fastrand::u128(..).to_ne_bytes());
    given.filter(|id| is_sane(id.as_bytes())).map_or_else(new, detach)
}

pub fn ensure_correlation_id(headers: &mut HeaderMap) -> HeaderValue {
    match headers.entry(&CORRELATION_ID) {
        Entry::Vacant(entry) => entry.insert(correlation_id(None)).clone(),
        Entry::Occupied(mut entry) => {
            let id = correlation_id(Some(entry.get()));
            entry.insert(id.clone());
            id
        }
    }
}

/// From the system's generator: two calls with one key would be taken for one payment.
pub fn unique_key() -> HeaderValue {
    let random = aws_lc_rs::rand::generate(&aws_lc_rs::rand::SystemRandom::new());
    hexadecimal(random.map_or_else(|_| fastrand::u128(..).to_ne_bytes(), |bytes| bytes.expose()))
}

fn hexadecimal(bytes: [u8; 16]) -> HeaderValue {
    let mut text = [0; 32];
    let _ = hex::encode_to_slice(bytes, &mut text);
    HeaderValue::from_maybe_shared(Bytes::copy_from_slice(&text))
        .unwrap_or(HeaderValue::from_static(""))
}

/// A copy that does not keep the connection's whole read buffer alive.
fn detach(value: &HeaderValue) -> HeaderValue {
    HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone())
}
