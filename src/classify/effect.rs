//! What a call does at the provider. Any doubt makes it a write.
//!
//! This may scan the body once for each field that the route names, so ask only when something
//! depends on the answer.

use apollo_parser::{Parser, cst::Definition};
use http::{Method, header::CONTENT_ENCODING, uri::PathAndQuery};

use super::{RequestView, json};
use crate::policy::{Effect, HarmlessKinds, Route, Selector, Step};

/// At the end of a kind's name, it stands for a version such as `20250305` or `2025_08_26`.
const DATE: &str = "{date}";
/// A GraphQL document past either of these is a write.
const MAX_DEPTH: usize = 100;
const MAX_TOKENS: usize = 50_000;
const GRAPHQL_PATHS: [&str; 3] = ["/graphql", "/graphql/", "/graphql.json"];
/// The fields of a request in the GraphQL over HTTP specification.
const GRAPHQL_FIELDS: [&str; 4] = ["query", "operationName", "variables", "extensions"];

impl RequestView<'_> {
    /// False if the route and method settle the effect.
    pub fn effect_needs_body(route: &Route, method: &Method, target: &PathAndQuery) -> bool {
        route.has_conditional_effect() || may_be_graphql(route, method, target)
    }

    pub fn effect(&self) -> Effect {
        if may_be_graphql(self.route, self.method, self.target) && self.is_plain_graphql_query() {
            return Effect::None;
        }
        let is_write = self.route.write_if.iter().any(|field| self.is_set(field) != Some(false))
            || self.route.write_unless.iter().any(|kinds| self.has_only(kinds).is_none())
            || !self.route.graphql_from.iter().all(|field| self.holds_only_queries(field));
        if is_write { Effect::Write } else { self.route.usual_effect(self.method) }
    }

    /// `None` if the field cannot be read.
    pub(super) fn is_set(&self, field: &Selector) -> Option<bool> {
        let mut is_set = false;
        self.each_strictly(field, |value| is_set |= value != b"false")?;
        Some(is_set)
    }

    /// Any other field, such as the id of a stored document, may be what the server runs.
    fn is_plain_graphql_query(&self) -> bool {
        let is_known = |key: &[u8]| GRAPHQL_FIELDS.iter().any(|field| field.as_bytes() == key);
        let body = self.plain_body().unwrap_or_default().trim_ascii();
        body.starts_with(b"{")
            && json::all_keys(body, is_known)
            && self.holds_only_queries(&Selector::Json(vec![Step::Key("query".into())]))
    }

    fn holds_only_queries(&self, field: &Selector) -> bool {
        let mut verdict = None;
        let note =
            |document: &[u8]| verdict = Some(verdict != Some(false) && are_queries(document));
        self.each_strictly(field, note).and(verdict) == Some(true)
    }

    /// `None` if the field cannot be read.
    fn each_strictly(&self, field: &Selector, mut note: impl FnMut(&[u8])) -> Option<()> {
        if let Selector::Json(path) = field {
            let body = self.plain_body()?;
            json::find_strictly(body, path, &mut |value| json::decoded(value).map(|it| note(&it)))?;
        } else {
            if matches!(field, Selector::Form(_) | Selector::Body) {
                self.plain_body()?;
            }
            self.each(field, &mut |value| note(&value));
        }
        Some(())
    }

    /// `None` if some item is of another kind, or cannot be read.
    fn has_only(&self, kinds: &HarmlessKinds) -> Option<()> {
        let body = self.plain_body()?;
        let mut check = |item| is_harmless(item, kinds).then_some(());
        kinds.lists.iter().filter(|_| !body.is_empty()).try_for_each(|path| {
            json::find_strictly(body, path, &mut |list| match list.first()? {
                b'[' => json::find_strictly(list, &[Step::Each], &mut check),
                // Some servers take one item for a list of one.
                _ => check(list),
            })
        })
    }

    fn plain_body(&self) -> Option<&[u8]> {
        let encoding = self.headers.get(CONTENT_ENCODING);
        self.body.filter(|_| encoding.is_none_or(|it| it == "identity"))
    }
}

/// A POST to the usual GraphQL path, of whose effect the policy says nothing. A server may take
/// the document from the URL in place of the body, so there must be no query string.
fn may_be_graphql(route: &Route, method: &Method, target: &PathAndQuery) -> bool {
    route.effect.is_none()
        && method == Method::POST
        && GRAPHQL_PATHS.iter().any(|end| target.as_str().ends_with(end))
        && target.query().is_none()
        && !route.has_conditional_effect()
}

fn are_queries(document: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(document) else { return false };
    let tree = Parser::new(text).recursion_limit(MAX_DEPTH).token_limit(MAX_TOKENS).parse();
    let is_query = |definition| match definition {
        Definition::OperationDefinition(it) => {
            it.operation_type().is_none_or(|it| it.query_token().is_some())
        }
        other => matches!(other, Definition::FragmentDefinition(_)),
    };
    tree.errors().len() == 0 && tree.document().definitions().all(is_query)
}

fn is_harmless(item: &[u8], kinds: &HarmlessKinds) -> bool {
    let is_listed = |kind: &[u8]| kinds.names.iter().any(|name| names(name, kind));
    if !item.starts_with(b"{") {
        return kinds.allows_unnamed;
    }
    if kinds.kind_from.is_empty() {
        return json::all_keys(item, is_listed);
    }
    let mut parts = Vec::new();
    let is_readable = kinds.kind_from.iter().all(|path| {
        json::find_strictly(item, path, &mut |part| json::decoded(part).map(|it| parts.push(it)))
            .is_some()
    });
    is_readable
        && if parts.is_empty() { kinds.allows_unnamed } else { is_listed(&parts.join(&b'/')) }
}

fn names(name: &str, kind: &[u8]) -> bool {
    let Some(stem) = name.strip_suffix(DATE) else { return name.as_bytes() == kind };
    kind.strip_prefix(stem.as_bytes()).is_some_and(|date| {
        !date.is_empty() && date.iter().all(|byte| byte.is_ascii_digit() || *byte == b'_')
    })
}
