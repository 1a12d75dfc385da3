//! A request, as selectors see it.

use std::{borrow::Cow, cell::OnceCell, str};

use http::{Method, header::CONTENT_TYPE, uri::PathAndQuery};

use super::{
    form, is_type,
    json::{self, Outline, Visit},
    tokens,
};
use crate::{
    policy::{Route, Selector},
    util::{Digest, Digester},
};
use http::{HeaderMap, HeaderValue};

/// Remembers the credential, so that asking again is cheap.
pub struct RequestView<'a> {
    pub(super) route: &'a Route,
    pub(super) method: &'a Method,
    pub(super) target: &'a PathAndQuery,
    pub(super) headers: &'a HeaderMap,
    pub(super) body: Option<&'a [u8]>,
    credential: OnceCell<Digest>,
    outline: Option<&'a Outline>,
}

impl<'a> RequestView<'a> {
    /// `target` is what follows the upstream's prefix. `body` is `None` when it streams through.
    pub fn new(
        route: &'a Route,
        method: &'a Method,
        target: &'a PathAndQuery,
        headers: &'a HeaderMap,
        body: Option<&'a [u8]>,
    ) -> Self {
        Self { route, method, target, headers, body, credential: OnceCell::new(), outline: None }
    }

    /// Shares what is learned of the body with its other views.
    pub fn with_outline(self, outline: Option<&'a Outline>) -> Self {
        Self { outline, ..self }
    }

    /// Whose call this is: a digest of all that the route's `identity` names.
    pub fn credential(&self) -> Digest {
        *self.credential.get_or_init(|| {
            let parts = self.route.identity.iter().filter(|part| **part != Selector::Credential);
            self.digest_of(parts)
        })
    }

    /// The first value, decoded. JSON objects and arrays come as written.
    pub fn get(&self, selector: &Selector) -> Option<Cow<'a, [u8]>> {
        let mut first = None;
        self.each(selector, &mut |value| _ = first.get_or_insert(value));
        first
    }

    /// Equal for two requests only if each selector finds the same values in both.
    pub fn digest(&self, selectors: &[Selector]) -> Digest {
        match selectors {
            [] => Digest::default(),
            [Selector::Credential] => self.credential(),
            _ => self.digest_of(selectors.iter()),
        }
    }

    /// What a provider charges against its token limit on admitting this request.
    pub fn estimated_tokens(&self) -> u32 {
        let reserved =
            self.route.throttle.reserved_tokens_from.iter().find_map(|selector| {
                str::from_utf8(&self.get(selector)?).ok()?.parse::<usize>().ok()
            });
        self.prompt_tokens().max(reserved.unwrap_or(0).try_into().unwrap_or(u32::MAX))
    }

    /// The model that its tokens are counted under.
    pub fn billed_model(&self) -> Option<Cow<'a, [u8]>> {
        self.route.spends_tokens()?.model_from.iter().find_map(|part| self.get(part))
    }

    pub fn prompt_tokens(&self) -> u32 {
        let is_text = self.is_json()
            || self.headers.get(&CONTENT_TYPE).is_some_and(|it| is_type(it.as_bytes(), "text/"));
        let prompt = if is_text { tokens::in_text(self.body.unwrap_or_default()) } else { 0 };
        prompt.try_into().unwrap_or(u32::MAX)
    }

    /// In doubt it does not: an answer that comes in one piece may rightly take long to begin.
    pub fn asks_for_stream(&self) -> bool {
        let mut asked_by = self.route.dialect.stream.iter().flat_map(|stream| &stream.asked_by);
        let is_events_only = |kinds: &[u8]| kinds.eq_ignore_ascii_case(b"text/event-stream");
        self.headers.get(http::header::ACCEPT).is_some_and(|it| is_events_only(it.as_bytes()))
            || asked_by.any(|field| self.is_set(field) == Some(true))
    }

    fn is_json(&self) -> bool {
        matches!(self.body.map(<[u8]>::trim_ascii_start), Some([b'{' | b'[', ..]))
    }

    pub fn digest_of<'s>(&self, selectors: impl Iterator<Item = &'s Selector>) -> Digest {
        let mut digester = Digester::new();
        for (number, selector) in selectors.enumerate() {
            match selector {
                Selector::Credential => {
                    digester.numbered_part(number, &self.credential().0.to_le_bytes());
                }
                _ => self.each(selector, &mut |value| digester.numbered_part(number, &value)),
            }
        }
        digester.finish()
    }

    /// Visits each value, decoded.
    pub fn each(&self, selector: &Selector, visit: Visit<'_, 'a>) {
        let query = || self.target.query().unwrap_or_default().as_bytes();
        match selector {
            Selector::Credential => visit(self.credential().0.to_le_bytes().to_vec().into()),
            Selector::Method => visit(self.method.as_str().as_bytes().into()),
            Selector::Path => visit(self.target.path().as_bytes().into()),
            Selector::PathPart(name) => {
                if let Some(part) = self.route.path_part(name, self.target.path()) {
                    visit(percent_encoding::percent_decode_str(part).into());
                }
            }
            Selector::WholeQuery => visit(query().into()),
            Selector::Query(name) => form::in_pairs(query(), name, visit),
            Selector::Header(name) => {
                let is_set_by_policy = self.route.headers.contains_key(name);
                let headers = if is_set_by_policy { &*self.route.headers } else { self.headers };
                headers.get_all(name).iter().for_each(|value| visit(value.as_bytes().into()));
            }
            Selector::Body => self.body.into_iter().for_each(|body| visit(body.into())),
            Selector::Form(name) => {
                let content_type = self.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
                form::in_body(content_type, self.body.unwrap_or_default(), name, visit);
                form::in_pairs(query(), name, visit);
            }
            Selector::Json(path) => match (self.body.unwrap_or_default(), self.outline) {
                (body, Some(outline)) => outline.find(body, path, visit),
                (body, None) => _ = json::find(body, path, visit),
            },
            Selector::Xml(_) => {}
        }
    }
}
