//! Takes the credentials out of a stored exchange, wherever they stand.
//!
//! It first collects them: what the route's `identity` names, and any header, query parameter or
//! body field whose name suggests one. Then it masks each, also where a provider echoes it.

use std::cmp::Reverse;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName};
use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use crate::{
    classify::{RequestView, sounds_secret},
    durable::queue::Routed,
    store::StoredRequest,
};

const MASK: &str = "***";
/// Anything shorter is masked only under its own name: elsewhere it would match by chance.
const MIN_ECHO: usize = 6;
/// Bounds the passes over each text. Those of `identity` and of headers come first.
const MAX_SECRETS: usize = 64;
/// Of a form, the fields that are shown decoded.
const MAX_FIELDS: usize = 200;

/// Any other header may be a credential under a name of its own, so its value is masked.
const PLAIN_HEADERS: [&str; 15] = [
    "accept",
    "accept-charset",
    "accept-encoding",
    "content-encoding",
    "content-length",
    "content-type",
    "date",
    "host",
    "idempotency-key",
    "request-id",
    "retry-after",
    "server",
    "user-agent",
    "x-correlation-id",
    "x-request-id",
];

pub struct Redactor {
    secrets: Vec<String>,
    /// The route's own headers for ids, which a person needs in order to ask the provider.
    id_headers: Vec<HeaderName>,
}

impl Redactor {
    pub fn new(request: &StoredRequest, routed: Option<&Routed>) -> Self {
        let mut values: Vec<String> = Vec::new();
        let mut id_headers = Vec::new();
        if let Some(Routed { route, method, target }) = routed {
            id_headers.extend(route.dialect.request_id_from.iter().cloned());
            id_headers.extend(route.idempotency.iter().map(|keys| keys.header.clone()));
            let view =
                RequestView::new(route, method, target, &request.headers, Some(&request.body));
            let identity = route.identity.iter().filter_map(|selector| view.get(selector));
            values.extend(identity.map(|value| text(&value)));
            values.extend(route.headers.values().map(|value| text(value.as_bytes())));
        }
        let named = request.headers.iter().filter(|(name, _)| !is_plain(name, &id_headers));
        let secret = named.filter(|(name, _)| sounds_secret(name.as_str()));
        values.extend(secret.map(|(_, value)| text(value.as_bytes())));

        let mut secrets: Vec<_> = (values.iter().flat_map(|value| spellings(value)))
            .filter(|secret| secret.len() >= MIN_ECHO)
            .collect::<IndexSet<_>>()
            .into_iter()
            .take(MAX_SECRETS)
            .collect();
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        Self { secrets, id_headers }
    }

    pub fn headers(&self, headers: &HeaderMap) -> IndexMap<String, String> {
        let shown = |(name, value): (&HeaderName, &http::HeaderValue)| {
            let value = if is_plain(name, &self.id_headers) {
                self.mask(text(value.as_bytes()))
            } else {
                MASK.into()
            };
            (name.to_string(), value)
        };
        headers.iter().map(shown).collect()
    }

    pub fn target(&self, target: &str) -> String {
        self.mask(match target.split_once('?') {
            Some((path, query)) => format!("{path}?{}", mask_form(query)),
            None => target.to_owned(),
        })
    }

    /// `None` for a body that is not text, in which a credential could not be found.
    pub fn body(&self, body: &[u8], headers: &HeaderMap) -> Option<String> {
        let body = str::from_utf8(body).ok()?;
        let kind = headers.get(http::header::CONTENT_TYPE).map(|kind| text(kind.as_bytes()));
        Some(self.mask(match serde_json::from_str(body) {
            Ok(mut json) => {
                if mask_json(&mut json, false) {
                    json.to_string()
                } else {
                    body.to_owned()
                }
            }
            Err(_) if kind.is_none_or(|kind| kind.contains("form-urlencoded")) => mask_form(body),
            Err(_) => body.to_owned(),
        }))
    }

    /// The fields of a form that [`Self::body`] has masked. Decoding may uncover another spelling.
    pub fn form(&self, body: &str, headers: &HeaderMap) -> Option<Vec<(String, String)>> {
        let kind = headers.get(http::header::CONTENT_TYPE)?.to_str().ok()?;
        let fields =
            form_urlencoded::parse(body.as_bytes()).take(MAX_FIELDS).map(|(name, value)| {
                let value =
                    if sounds_secret(&name) { MASK.into() } else { self.mask(value.into()) };
                (self.mask(name.into()), value)
            });
        kind.contains("form-urlencoded").then(|| fields.collect())
    }

    fn mask(&self, text: String) -> String {
        self.secrets.iter().fold(text, |text, secret| text.replace(secret, MASK))
    }
}

/// The forms in which one credential may turn up: whole, without its scheme, URL-encoded, and for
/// Basic the password, or the user name if that is all there is.
fn spellings(value: &str) -> Vec<String> {
    let token = value.rsplit(' ').next().unwrap_or(value);
    let basic = value.strip_prefix("Basic ").and_then(|pair| BASE64_STANDARD.decode(pair).ok());
    let password = basic.map(|pair| text(&pair)).and_then(|pair| {
        let (user, password) = pair.split_once(':')?;
        Some(if password.is_empty() { user } else { password }.to_owned())
    });
    let encoded = form_urlencoded::byte_serialize(token.as_bytes()).collect();
    [value.to_owned(), token.to_owned(), encoded].into_iter().chain(password).collect()
}

fn mask_form(form: &str) -> String {
    let shown = |pair: &str| match pair.split_once('=') {
        Some((name, _)) if sounds_secret(name) => format!("{name}={MASK}"),
        _ => pair.to_owned(),
    };
    form.split('&').map(shown).collect::<Vec<_>>().join("&")
}

/// True if it changed anything. The parser has bounded the depth.
fn mask_json(json: &mut Value, secret: bool) -> bool {
    match json {
        Value::String(value) if secret => {
            *value = MASK.into();
            true
        }
        Value::Array(items) => items.iter_mut().fold(false, |any, it| mask_json(it, secret) | any),
        Value::Object(fields) => fields
            .iter_mut()
            .fold(false, |any, (name, it)| mask_json(it, secret || sounds_secret(name)) | any),
        _ => false,
    }
}

fn is_plain(name: &HeaderName, id_headers: &[HeaderName]) -> bool {
    PLAIN_HEADERS.contains(&name.as_str()) || id_headers.contains(name)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
