//! Works out under which key a write is recorded, and what a repeat must have in common with it.

use http::header::COOKIE;

use crate::{
    classify::RequestView,
    durable::{Durable, whole_body},
    policy::{Dedupe, Effect, Handler, Idempotency, Route, Selector, Upstream},
    proxy::{Call, Code, ProxyError, observe::WriteKey},
    store::{self, FormerKey, Hash, Key, KeyId, Reach, Store},
    util::Digest,
};

/// Two callers do not choose a key of this length by chance, and make the same request under it.
pub const DISTINCTIVE_KEY: usize = 12;
/// They easily do with one that is shorter than this.
const TRIVIAL_KEY: usize = 6;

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

impl KeySource<'_> {
    /// How far another credential's call, with this key and request, is taken for this one.
    fn reach(&self) -> Reach {
        match self {
            Self::Given(_, key) if key.len() >= DISTINCTIVE_KEY => Reach::All,
            Self::Given(_, key) if key.len() < TRIVIAL_KEY => Reach::None,
            // One announcement to fifty workspaces is fifty calls.
            _ => Reach::Unknown,
        }
    }
}

pub fn applies(call: &Call) -> bool {
    source(call).is_some()
}

/// The key that an observed call would have been recorded under. It needs no store.
pub fn write_key(call: &Call) -> Option<WriteKey> {
    let (source, view) = (source(call)?, call.view());
    let of = |content: Digest| call.identity(&view).and(call.target.path().as_bytes()).mix(content);
    let whole = of(Digest::of(view.content()));
    Some(match source {
        KeySource::Given(keys, text) => {
            let id =
                view.account_or_credential().and(call.route.upstream.name.as_bytes()).and(text);
            WriteKey { id, request: whole, lasts: keys.ttl }
        }
        KeySource::Content(Dedupe { window, by }) => {
            let has_all = by.iter().all(|field| view.get(field).is_some());
            let id = if has_all { of(view.digest(by)) } else { whole };
            WriteKey { id, request: id, lasts: *window }
        }
    })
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
        whole_body(call)?;
        let store = self.store.get().await?;

        let (upstream, view) = (&*call.route.upstream, call.view());
        let place = [call.method.as_str(), call.host_name(), call.target.path()].map(str::as_bytes);
        let (name, content, ttl) = match source {
            KeySource::Given(keys, text) => {
                (store.key_name(&upstream.name, text), store.hash(view.content()), keys.ttl)
            }
            KeySource::Content(Dedupe { window, by }) => {
                let content = match by.iter().all(|field| view.get(field).is_some()) {
                    true => view.digest(by).0.to_le_bytes(),
                    // Two messages that both lack a `Body` are not thereby the same message.
                    false => store.hash(view.content()),
                };
                let parts = [b"dedupe".as_slice(), upstream.name.as_bytes(), &content];
                (store.hash(parts.into_iter().chain(place)), content, *window)
            }
        };

        // Under its account, a key is found again after a rotation.
        let account = hash_of_fields(store, &view, view.account_parts().iter());
        let address = self.address_of(upstream).unwrap_or_default().as_bytes();
        let scope_of = |credential: Hash| store.hash([&account.unwrap_or(credential)[..], address]);
        let credential = hash_of_fields(store, &view, view.trusted_parts()).unwrap_or_default();
        let with_cookies = hash_of_fields(store, &view, view.listed_parts()).unwrap_or_default();
        let former = FormerKey {
            scope: scope_of(with_cookies),
            fingerprint: store.hash([&with_cookies[..], &content].into_iter().chain(place)),
            is_proof: view.doubtful_headers().iter().all(|name| **name == COOKIE),
        };

        let content = match source {
            KeySource::Given(..) if view.has_credential_in_content() => {
                store.hash(view.content_without_credential())
            }
            _ => content,
        };
        let request = [&account.unwrap_or_default()[..], address, &content];
        let fingerprint = store::fingerprint(
            store.hash(request.into_iter().chain(place)),
            store.hash([&credential[..], &view.doubts().0.to_le_bytes()]),
        );
        let may_have_rivals = account.is_none() && call.effect() == Effect::Write;
        let reach = if may_have_rivals { source.reach() } else { Reach::None };
        let id = KeyId { name, scope: scope_of(credential) };
        Ok(Some(Key { id, fingerprint, ttl, reach, former: Some(former) }))
    }

    /// The default store also serves this user's other policies, whose `api` may be another one. So
    /// there, what is stored belongs to an upstream's address as well as to its name.
    pub(in crate::durable) fn address_of<'u>(&self, upstream: &'u Upstream) -> Option<&'u str> {
        let home = upstream.routes.first().filter(|_| self.store.is_default())?;
        Some(home.target.authority.as_str())
    }
}

/// Depends only on the fields that are present, so that stored keys survive a longer list.
pub fn hash_of_fields<'s>(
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
