//! The query and body of a request, in pieces that are the same each time it is repeated.

use http::{HeaderMap, header::CONTENT_TYPE};

use super::{RequestView, is_type};
use crate::policy::Selector;

impl<'a> RequestView<'a> {
    /// Stored keys are derived from these pieces, so they must never change.
    pub fn content(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        [self.query()].into_iter().chain(without_boundary(self.headers, self.body_or_empty()))
    }

    pub fn has_credential_in_content(&self) -> bool {
        self.listed_parts().any(|part| {
            matches!(part, Selector::Query(_) | Selector::Form(_)) && self.get(part).is_some()
        })
    }

    /// Less the fields that `identity` lists, so that a renewed token makes no other request.
    pub fn content_without_credential(&self) -> impl Iterator<Item = &'a [u8]> {
        let pairs = |text: &'a [u8], is_query: bool| {
            text.split(|&byte| byte == b'&').filter(move |pair| {
                let Some((name, _)) = form_urlencoded::parse(pair).next() else { return true };
                !self.listed_parts().any(|part| match part {
                    Selector::Query(listed) => is_query && *listed == name,
                    Selector::Form(listed) => *listed == name,
                    _ => false,
                })
            })
        };
        let kind = self.headers.get(CONTENT_TYPE);
        let is_form =
            kind.is_some_and(|it| is_type(it.as_bytes(), "application/x-www-form-urlencoded"));
        let body = self.body_or_empty();
        let (form, other) = if is_form { (body, &[][..]) } else { (&[][..], body) };
        // No pair is `&`, so it marks where the query ends.
        pairs(self.query(), true)
            .chain([&b"&"[..]])
            .chain(pairs(form, false))
            .chain(without_boundary(self.headers, other))
    }

    fn query(&self) -> &'a [u8] {
        self.target.query().unwrap_or_default().as_bytes()
    }

    fn body_or_empty(&self) -> &'a [u8] {
        self.body.unwrap_or_default()
    }
}

/// A client picks a new multipart boundary each time that it sends the same form.
fn without_boundary<'b>(
    headers: &HeaderMap,
    body: &'b [u8],
) -> impl Iterator<Item = &'b [u8]> + use<'b> {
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
