//! An answer, as rules see it. Nothing is decoded or searched until a rule asks.

use std::{borrow::Cow, cell::OnceCell};

use http::{HeaderMap, StatusCode};
use smallvec::SmallVec;

use super::{ResponseView, decode, event::Event, is_event_stream, json, xml};
use crate::policy::{Dialect, Route, Selector, Step, Test, When};

/// More values than this are not kept, as if the body ended there.
const MAX_VALUES: usize = 10_000;
const MAX_MESSAGE: usize = 1000;

pub(super) struct Evidence<'a> {
    dialect: &'a Dialect,
    headers: &'a HeaderMap,
    received: &'a [u8],
    text: OnceCell<Cow<'a, [u8]>>,
    codes: OnceCell<Found<'static>>,
    messages: OnceCell<Found<'static>>,
}

#[derive(Default)]
pub(super) struct Found<'a> {
    pub values: SmallVec<[Cow<'a, [u8]>; 2]>,
    /// The body broke off, so there may be values that were not seen.
    partial: bool,
}

/// What a failure's body says of it.
pub struct ErrorWords {
    pub kind: Option<String>,
    pub code: Option<String>,
    pub message: Option<String>,
}

/// Reads the form that seawall's own errors share with many providers', and else the route's.
pub fn error_words(route: &Route, answer: &ResponseView) -> ErrorWords {
    let evidence = Evidence::new(&route.dialect, answer.headers, answer.body);
    let usual = |key| evidence.find([&in_error(key)]).first();
    ErrorWords {
        kind: usual("type"),
        code: usual("code").or_else(|| evidence.codes().first()),
        message: usual("message").or_else(|| evidence.message()),
    }
}

fn in_error(key: &str) -> Selector {
    Selector::Json(vec![Step::Key("error".into()), Step::Key(key.into())])
}

impl<'a> Evidence<'a> {
    pub fn new(dialect: &'a Dialect, headers: &'a HeaderMap, received: &'a [u8]) -> Self {
        let (text, codes, messages) = Default::default();
        Self { dialect, headers, received, text, codes, messages }
    }

    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// Tests all of `when` but its status.
    pub fn meets(&self, when: &When) -> bool {
        when.fields.iter().all(|(field, test)| self.find([field]).passes(test))
            && when.code.as_ref().is_none_or(|test| self.codes().passes(test))
            && when.message.as_ref().is_none_or(|test| self.messages().passes(test))
    }

    pub fn message(&self) -> Option<String> {
        self.messages().first()
    }

    /// The status of a failure that came without one, if its code is such a number.
    pub fn stated_status(&self) -> Option<StatusCode> {
        let usual = self.find([&in_error("code")]);
        let mut codes =
            self.codes().values.iter().map(|it| &**it).chain(usual.values.iter().map(|it| &**it));
        codes.find_map(|code| {
            StatusCode::from_bytes(code).ok().filter(|it| matches!(it.as_u16(), 400..600))
        })
    }

    pub fn find<'s>(&self, selectors: impl IntoIterator<Item = &'s Selector>) -> Found<'_> {
        let mut found = Found::default();
        let mut keep = |value| {
            if found.values.len() < MAX_VALUES {
                found.values.push(value);
            }
        };
        let mut partial = false;
        for selector in selectors {
            match selector {
                Selector::Header(name) => {
                    self.headers.get_all(name).iter().for_each(|it| keep(it.as_bytes().into()));
                }
                Selector::Body => keep(self.text().into()),
                Selector::Json(_) if self.is_xml() => {}
                Selector::Json(path) => partial |= !json::find(self.json(path), path, &mut keep),
                Selector::Xml(path) if self.is_xml() => {
                    partial |= !xml::find(self.text(), path, &mut keep);
                }
                _ => {}
            }
        }
        found.partial = partial || found.values.len() == MAX_VALUES;
        found
    }

    fn codes(&self) -> &Found<'static> {
        self.codes.get_or_init(|| self.find(&self.dialect.code_from).into_owned())
    }

    fn messages(&self) -> &Found<'static> {
        self.messages.get_or_init(|| self.find(&self.dialect.message_from).into_owned())
    }

    fn text(&self) -> &[u8] {
        self.text.get_or_init(|| {
            let text = decode::body(self.headers, self.received);
            // A call for a stream may be refused in the form of one.
            match is_event_stream(self.headers).then(|| Event::parse(&text)).flatten() {
                Some(event) => event.data.into_owned().into(),
                None => text,
            }
        })
    }

    /// Content types are not to be trusted on errors, so the text itself decides.
    fn is_xml(&self) -> bool {
        super::without_mark(self.text()).trim_ascii_start().starts_with(b"<")
    }

    /// Some providers wrap an error in an array of one, which a path that starts with a name skips.
    fn json(&self, path: &[Step]) -> &[u8] {
        match path.first() {
            Some(Step::Key(name)) if name.parse::<usize>().is_err() => {
                json::only_item(self.text()).unwrap_or(self.text())
            }
            _ => self.text(),
        }
    }
}

impl Found<'_> {
    fn first(&self) -> Option<String> {
        Some(String::from_utf8_lossy(self.values.first()?).chars().take(MAX_MESSAGE).collect())
    }

    /// A negative test passes only if the body was not cut short, since the value may be in the
    /// missing part.
    fn passes(&self, test: &Test) -> bool {
        let any_is = |texts: &[String]| {
            self.values.iter().any(|value| texts.iter().any(|text| **value == *text.as_bytes()))
        };
        match test {
            Test::Is(texts) => any_is(texts),
            Test::Contains(parts) => self.values.iter().any(|value| {
                let value = String::from_utf8_lossy(value).to_lowercase();
                parts.iter().any(|part| value.contains(part))
            }),
            Test::Not(texts) => !self.partial && !self.values.is_empty() && !any_is(texts),
            Test::Present(true) => !self.values.is_empty(),
            Test::Present(false) => !self.partial && self.values.is_empty(),
        }
    }

    fn into_owned(self) -> Found<'static> {
        let values = self.values.into_iter().map(|value| value.into_owned().into()).collect();
        Found { values, partial: self.partial }
    }
}
