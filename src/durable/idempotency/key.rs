//! Works out under which key a write is recorded, and what a repeat must have in common with it.

use http::header::CONTENT_TYPE;

use crate::{
    classify::RequestView,
    durable::{Durable, whole_body},
    policy::{Dedupe, Effect, Handler, Idempotency, Route, Selector, Upstream},
    proxy::{Call, Code, ProxyError},
    store::{Hash, Key, KeyId, Store},
};
use http::HeaderMap;

enum KeySource<'c> {
    Given(&'c Idempotency, &'c [u8]),
    Content(&'c Dedupe),
}

/// A caller's own key says which calls are the same, so it overrules `dedupe`.
fn source(call: &Call) -> Option<KeySource<'_>> {
    let Route { idempotency, dedupe, .. } = &*call.route.policy;
    let ours = idempotency.as_deref().filter(|keys| keys.handled_by == Handler::Seawall);
    let given = ours
        .and_then(|keys| Some(KeySource::Given(keys, call.headers.get(&keys.header)?.as_bytes())));
    given.or(dedupe.as_deref().map(KeySource::Content)).filter(|_| call.effect() != Effect::None)
}

pub fn applies(call: &Call) -> bool {
    source(call).is_some()
}

impl Durable {
    pub(in crate::durable) async fn key_of(&self, call: &Call) -> Result<Option<Key>, ProxyError> {
        let Some(source) = source(call) else { return Ok(None) };
        if let KeySource::Given(keys, text) = source
            && (text.is_empty() || call.headers.get_all(&keys.header).iter().any(|it| it != text))
        {
            let message = format!("{} must have one value, and not an empty one.", keys.header);
            return Err(Code::BadRequest.because(message));
        }
        let body = whole_body(call)?;
        let store = self.store.get().await?;

        let (route, upstream, view) = (&*call.route.policy, &*call.route.upstream, call.view());
        let credential = credential(store, route, &view, |_| true);
        let place = [call.method.as_str(), call.host_name(), call.target.path()].map(str::as_bytes);
        let whole = || {
            let query = call.target.query().unwrap_or_default().as_bytes();
            store.hash([query].into_iter().chain(without_boundary(&call.headers, body)))
        };
        let (name, content, ttl) = match source {
            KeySource::Given(keys, text) => {
                (store.key_name(&upstream.name, text), whole(), keys.ttl)
            }
            KeySource::Content(Dedupe { window, by }) => {
                // Two messages that both lack a `Body` are not thereby the same message.
                let has_all = by.iter().all(|field| view.get(field).is_some());
                let content = if has_all { view.digest(by).0.to_le_bytes() } else { whole() };
                let parts = [b"dedupe".as_slice(), upstream.name.as_bytes(), &content];
                (store.hash(parts.into_iter().chain(place)), content, *window)
            }
        };

        // Under its account, a key is found again after a rotation, and then fails on the fingerprint.
        let account_from = route.idempotency.as_ref().map_or(&[][..], |keys| &keys.account_from);
        let account = found(store, &view, account_from.iter());
        let address = self.address_of(upstream).unwrap_or_default();
        let scope = store.hash([&account.unwrap_or(credential)[..], address.as_bytes()]);
        let fingerprint = store.hash([&credential[..], &content].into_iter().chain(place));
        Ok(Some(Key { id: KeyId { name, scope }, fingerprint, ttl }))
    }

    /// The default store also serves this user's other policies, whose `api` may be another one. So
    /// there, what is stored belongs to an upstream's address as well as to its name.
    pub(in crate::durable) fn address_of<'u>(&self, upstream: &'u Upstream) -> Option<&'u str> {
        let home = upstream.routes.first().filter(|_| self.store.is_default())?;
        Some(home.target.authority.as_str())
    }
}

/// As much of a credential as a GET of a job's status can present.
pub fn presentable(store: &Store, route: &Route, view: &RequestView) -> Hash {
    credential(store, route, view, |part| matches!(part, Selector::Header(_) | Selector::Query(_)))
}

/// Leaves out what the policy sets: that is the same for every caller, and may be rotated.
fn credential(
    store: &Store,
    route: &Route,
    view: &RequestView,
    counts: fn(&Selector) -> bool,
) -> Hash {
    let callers_own = route.identity.iter().filter(|part| match part {
        Selector::Header(name) => !route.headers.contains_key(name),
        part => **part != Selector::Credential,
    });
    found(store, view, callers_own.filter(|part| counts(part))).unwrap_or_default()
}

/// Depends only on the fields that are present, so that stored keys survive a longer list.
fn found<'s>(
    store: &Store,
    view: &RequestView,
    selectors: impl Iterator<Item = &'s Selector>,
) -> Option<Hash> {
    let present = selectors.filter(|selector| view.get(selector).is_some());
    let mut fields = Vec::from_iter(present.map(|selector| {
        (selector.to_string(), view.digest(std::slice::from_ref(selector)).0.to_le_bytes())
    }));
    fields.sort_unstable();
    let parts = fields.iter().flat_map(|(name, value)| [name.as_bytes(), value]);
    (!fields.is_empty()).then(|| store.hash(parts))
}

/// A client picks a new multipart boundary each time that it sends the same form.
fn without_boundary<'b>(headers: &HeaderMap, body: &'b [u8]) -> impl Iterator<Item = &'b [u8]> {
    let kind = headers.get(&CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let parameters = kind.and_then(|kind| kind.strip_prefix("multipart/")).unwrap_or_default();
    let boundary = parameters.split(';').find_map(|it| it.trim().strip_prefix("boundary="));
    let marker = boundary.map(|it| format!("--{}", it.trim_matches('"')));
    let mut rest = Some(body);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let Some(marker) = &marker else { return Some(text) };
        let Some(at) = memchr::memmem::find(text, marker.as_bytes()) else { return Some(text) };
        rest = Some(&text[at + marker.len()..]);
        Some(&text[..at])
    })
}
