//! Makes a failed call again at another upstream, in that upstream's terms.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName,
    header::{CONTENT_LENGTH, LOCATION},
    uri::PathAndQuery,
};
use indexmap::IndexMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::value::{RawValue, to_raw_value};

use crate::{
    classify::{SECRET_WORDS, sounds_secret},
    policy::{Class, Failover, Fallback, Selector, Step},
    proxy::{Call, Outcome, Proxy, Source, Stop, address, headers, pipeline, report},
};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The spare's outcome if it is any better, and otherwise the first failure with the spare's sends added.
pub async fn run(proxy: &Proxy, call: &Call, spare: &Failover, failure: Outcome) -> Outcome {
    let is_safe = |moved: &Call| moved.history().allows(&moved.destination(), call.began.elapsed());
    let Some(moved) = translate(proxy, call, spare).filter(is_safe) else { return failure };
    let mut outcome = pipeline::deliver(proxy, &moved).await;
    call.set_history(moved.history());
    report::ended(&moved, &mut outcome);
    let attempts = failure.attempts + outcome.attempts;
    if !matches!(outcome.class, Class::Success | Class::Business) {
        // An upstream that the call had to keep away from has no failure of its own to give.
        let was_passed_over = failure.attempts == 0 && failure.stop == Some(Stop::UnsafeToResend);
        let unknown = outcome.unknown;
        return Outcome { attempts, unknown, ..if was_passed_over { outcome } else { failure } };
    }
    mark_as_spares(&moved, &mut outcome);
    Outcome { attempts, failed_attempts: failure.failed_attempts, ..outcome }
}

/// Readies the outcome of `moved` for a caller who asked another upstream.
pub fn mark_as_spares(moved: &Call, outcome: &mut Outcome) {
    outcome.source = Some(Source::Failover);
    let Ok(answer) = &mut outcome.result else { return };
    if let Some(location) = answer.headers_mut().get_mut(LOCATION)
        && let Some(absolute) = address::away_from_seawall(location, moved)
    {
        *location = absolute;
    }
    if let Ok(name) = moved.route.upstream.name.parse() {
        answer.headers_mut().insert(&headers::UPSTREAM, name);
    }
}

/// The call as each of its spares would get it.
pub fn at_spares(proxy: &Proxy, call: &Call) -> impl Iterator<Item = Call> {
    call.route.policy.fallbacks.iter().filter_map(move |fallback| match fallback {
        Fallback::Upstream(spare) => translate(proxy, call, spare),
        _ => None,
    })
}

fn translate(proxy: &Proxy, call: &Call, spare: &Failover) -> Option<Call> {
    if call.is_upgrade() || call.history().keeps_off(&spare.upstream) {
        return None;
    }
    let timeout = match call.timeout {
        Some(timeout) => Some(timeout.checked_sub(call.began.elapsed())?),
        None => None,
    };
    let mut headers = call.headers.clone();
    let (model, body) = map_model(call, spare)?;
    if call.payload.bytes() != Some(&body) {
        headers.remove(CONTENT_LENGTH);
    }
    let mut query = call.target.query().unwrap_or_default().to_owned();
    if !spare.forward_credentials {
        query = strip_credentials(call, &mut headers, &query)?;
    }
    headers.extend(spare.headers.clone());
    let target = map_target(call, spare, model.as_deref(), &query)?;

    let route =
        proxy.route(proxy.snapshot().upstream(&spare.upstream)?, &call.method, target.path());
    let mut moved =
        Call::new(proxy, route, None, call.method.clone(), target, headers, body.into());
    moved.inherit(call);
    moved.timeout = timeout;
    moved.is_bare &= spare.path.is_none();
    Some(moved)
}

/// The model at the spare, and the body that names it.
fn map_model(call: &Call, spare: &Failover) -> Option<(Option<String>, Bytes)> {
    let body = call.payload.bytes()?;
    let asked = call.view().get(&Selector::Json(vec![Step::Key("model".into())]));
    let asked = asked.map(|model| String::from_utf8_lossy(&model).into_owned());
    let Some(asked) = asked.as_ref().filter(|_| !spare.models.is_empty()) else {
        return Some((asked, body.clone()));
    };
    let (_, model) = spare.models.iter().find(|(from, _)| from == asked)?;
    let raw_model = to_raw_value(model).ok()?;
    let mut fields: IndexMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
    fields.insert("model".into(), &raw_model);
    Some((Some(model.clone()), serde_json::to_vec(&fields).ok()?.into()))
}

/// Gives the query that is left, or `None` if the credential is somewhere that it must stay.
fn strip_credentials(call: &Call, headers: &mut HeaderMap, query: &str) -> Option<String> {
    let (policy, view) = (&call.route.policy, call.view());
    let is_in_body =
        |s: &Selector| matches!(s, Selector::Form(_) | Selector::Json(_)) && view.get(s).is_some();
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
    (!is_doubtful).then_some(left)
}

fn map_target(
    call: &Call,
    spare: &Failover,
    model: Option<&str>,
    query: &str,
) -> Option<PathAndQuery> {
    let path = call.target.path();
    let mut target = String::new();
    let mut template = spare.path.as_deref().unwrap_or_default();
    while let Some((before, rest)) = template.split_once('{') {
        let (name, after) = rest.split_once('}')?;
        target += before;
        match (name, model) {
            ("model", Some(model)) => target.extend(utf8_percent_encode(model, RESERVED)),
            _ => target += call.route.policy.path_part(name.trim_start_matches('*'), path)?,
        }
        template = after;
    }
    target += if spare.path.is_some() { template } else { path };
    if !query.is_empty() {
        target.push(if target.contains('?') { '&' } else { '?' });
        target += query;
    }
    target.parse().ok().filter(|t: &PathAndQuery| address::check_stays_inside(t.path()).is_ok())
}
