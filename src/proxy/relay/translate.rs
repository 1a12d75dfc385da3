//! Puts a call in another upstream's terms: its model, its path, and none of the caller's credentials.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, header::CONTENT_LENGTH, uri::PathAndQuery};
use indexmap::IndexMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::value::{RawValue, to_raw_value};

use super::Role;
use crate::{
    classify::{SECRET_WORDS, sounds_secret},
    policy::{Relay, Selector},
    proxy::{Call, Proxy, ReplayBody, address},
};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// `None` if the call cannot go there. The new call has no trace yet.
pub fn translate(proxy: &Proxy, call: &Call, to: &Relay, role: Role) -> Option<Call> {
    let is_spent = call.is_upgrade() || call.payload.bytes().is_none();
    if is_spent && role == Role::Spare || call.history().keeps_off(&to.upstream) {
        return None;
    }
    let mut headers = call.headers.clone();
    let (model, body) = map_model(call, to)?;
    if body.is_some() {
        headers.remove(CONTENT_LENGTH);
    }
    let mut query = call.target.query().unwrap_or_default().to_owned();
    if !to.forward_credentials {
        query = strip_credentials(call, &mut headers, &query, role)?;
    }
    if role != Role::Spare {
        headers.extend(HeaderMap::clone(&call.route.policy.headers));
    }
    headers.extend(to.headers.clone());
    let target = map_target(call, to, model.as_deref(), &query)?;

    let snapshot = proxy.snapshot();
    let upstream = snapshot.upstream(&to.upstream)?;
    let mut route = proxy.route(upstream, &call.method, target.path());
    if role != Role::Spare {
        // A reload may have made a pool of a member since the call began.
        route.policy.pool.is_none().then_some(())?;
        route = proxy.route_in_pool(&call.route, upstream, route);
    }
    if call.is_observed() {
        route = proxy.observed(upstream, &route);
    }
    let payload = match body {
        Some(mapped) => ReplayBody::new(mapped, call.payload.trailers()),
        None => call.payload.share(),
    };
    let mut moved =
        Call::untraced(proxy, route, None, call.method.clone(), target, headers, payload);
    moved.inherit(call);
    moved.is_bare &= to.path.is_none();
    // A spare has a `total` of its own. Members share the call's.
    if role != Role::Spare {
        (moved.began, moved.timeout) = (call.began, call.timeout);
        (moved.upgrade, moved.is_queued) = (call.upgrade.clone(), call.is_queued);
    } else if let Some(timeout) = call.timeout {
        moved.timeout = Some(timeout.checked_sub(call.began.elapsed())?);
    }
    Some(moved)
}

/// The model there, and the body that names it if that is not the call's own.
fn map_model(call: &Call, to: &Relay) -> Option<(Option<String>, Option<Bytes>)> {
    if to.models.is_empty() && to.path.is_none() {
        return Some((None, None));
    }
    let asked = call.model().map(|model| String::from_utf8_lossy(&model).into_owned());
    if to.models.is_empty() {
        return Some((asked, None));
    }
    let body = call.payload.bytes()?;
    let Some(asked) = asked else { return Some((None, None)) };
    let (_, model) = to.models.iter().find(|(from, _)| *from == asked)?;
    let raw_model = to_raw_value(model).ok()?;
    let mut fields: IndexMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
    fields.insert("model".into(), &raw_model);
    Some((Some(model.clone()), Some(serde_json::to_vec(&fields).ok()?.into())))
}

/// Gives the query that is left, or `None` if the credential is somewhere that it must stay.
fn strip_credentials(
    call: &Call,
    headers: &mut HeaderMap,
    query: &str,
    role: Role,
) -> Option<String> {
    let (policy, view) = (&call.route.policy, call.view());
    let is_in_body = |s: &Selector| {
        matches!(s, Selector::Form(_) | Selector::Json(_))
            && (call.payload.bytes().is_none() || view.get(s).is_some())
    };
    if policy.identity.iter().any(is_in_body) {
        return None;
    }
    let is_secret_header = |name: &&HeaderName| {
        (*name != "idempotency-key" && sounds_secret(name.as_str()))
            || policy.identity.contains(&Selector::Header((*name).clone()))
    };
    for name in Vec::from_iter(headers.keys().filter(is_secret_header).cloned()) {
        headers.remove(name);
    }
    let is_harmless = |pair: &&str| {
        form_urlencoded::parse(pair.as_bytes()).all(|(name, _)| {
            !SECRET_WORDS.iter().any(|word| name.eq_ignore_ascii_case(word))
                && !policy.identity.contains(&Selector::Query(name.into_owned()))
        })
    };
    let left = Vec::from_iter(query.split('&').filter(is_harmless)).join("&");
    // `auth_token` must not cross, and without `page_token` the answer would be wrong.
    let is_doubtful = form_urlencoded::parse(left.as_bytes()).any(|(name, _)| {
        let name = name.to_ascii_lowercase();
        SECRET_WORDS.iter().any(|word| name.ends_with(word))
    });
    (!is_doubtful || role == Role::FirstMember).then_some(left)
}

fn map_target(call: &Call, to: &Relay, model: Option<&str>, query: &str) -> Option<PathAndQuery> {
    let path = call.target.path();
    let mut target = String::new();
    let mut template = to.path.as_deref().unwrap_or_default();
    while let Some((before, rest)) = template.split_once('{') {
        let (name, after) = rest.split_once('}')?;
        target += before;
        match (name, model) {
            ("model", Some(model)) => target.extend(utf8_percent_encode(model, RESERVED)),
            _ => {
                let whole = path.strip_prefix('/').filter(|_| name == "path");
                target +=
                    call.route.policy.path_part(name.trim_start_matches('*'), path).or(whole)?;
            }
        }
        template = after;
    }
    target += if to.path.is_some() { template } else { path };
    if !query.is_empty() {
        target.push(if target.contains('?') { '&' } else { '?' });
        target += query;
    }
    target.parse().ok().filter(|t: &PathAndQuery| address::check_stays_inside(t.path()).is_ok())
}
