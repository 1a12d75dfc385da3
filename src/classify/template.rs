//! Fills in a lookup's templates from a request, and from the record that it made.

use std::{borrow::Cow, str};

use http::uri::PathAndQuery;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{RequestView, json};
use crate::policy::{Field, JsonTemplate, Selector, Step, TargetTemplate, Template, TemplatePart};

/// All but the unreserved characters of RFC 3986.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What templates are filled from.
#[derive(Clone, Copy)]
pub struct TemplateValues<'a, 'r> {
    pub request: &'a RequestView<'r>,
    pub marker: Option<&'a str>,
    pub since: Timestamp,
    /// JSON.
    pub record: &'a [u8],
}

/// A hole had no value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unfilled {
    /// What the template stands for is left out.
    Optional,
    Required,
}

impl<'a, 'r> TemplateValues<'a, 'r> {
    pub fn of(request: &'a RequestView<'r>) -> Self {
        Self { request, marker: None, since: Timestamp::UNIX_EPOCH, record: &[] }
    }

    /// The target carries on the credentials that the request had in its query.
    pub fn target(&self, template: &TargetTemplate) -> Option<PathAndQuery> {
        let encode = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
        let escape = |field: &Field, value: &str| match field {
            Field::Request(Selector::Path) => value.to_owned(),
            _ => encode(value),
        };
        let mut query = Vec::new();
        for parameter in &template.parameters {
            query.extend(unless_required(self.fill(parameter, escape))?);
        }
        for part in self.request.route.identity.iter() {
            if let Selector::Query(name) = part
                && let Some(value) = self.get(&Field::Request(part.clone()))
            {
                query.push(format!("{}={}", encode(name), encode(&value)));
            }
        }
        let path = self.fill(&template.path, escape).ok()?;
        if query.is_empty() { path } else { format!("{path}?{}", query.join("&")) }.parse().ok()
    }

    pub(super) fn text(&self, template: &Template) -> Result<String, Unfilled> {
        self.fill(template, |_, value| value.to_owned())
    }

    /// Text that is only `{record.FIELD}` keeps that field's type. What has no value is null.
    pub(super) fn json(&self, template: &JsonTemplate) -> Value {
        match template {
            JsonTemplate::Fixed(value) => value.clone(),
            JsonTemplate::List(items) => items.iter().map(|item| self.json(item)).collect(),
            JsonTemplate::Object(members) => {
                members.iter().map(|(name, value)| (name.clone(), self.json(value))).collect()
            }
            JsonTemplate::Text(text) => match (&text.0[..], text.fields().next()) {
                ([_], Some(Field::Record(path))) => {
                    let mut value = None;
                    json::find_strictly(self.record, path, &mut |written| {
                        value = serde_json::from_slice(written).ok();
                        None
                    });
                    value.unwrap_or_default()
                }
                _ => self.text(text).ok().into(),
            },
        }
    }

    /// `None` for a value that is absent, empty or not text.
    pub(super) fn get(&self, field: &Field) -> Option<Cow<'a, str>> {
        let value = match field {
            Field::Request(selector) => self.request.get(selector)?,
            Field::Record(path) => first(self.record, path)?,
            Field::Marker => return self.marker.map(Cow::from),
            Field::Since => return Some(format!("{:.0}", self.since).into()),
            Field::SinceUnix => return Some(self.since.as_second().to_string().into()),
        };
        let text = match value {
            Cow::Borrowed(bytes) => Cow::from(str::from_utf8(bytes).ok()?),
            Cow::Owned(bytes) => String::from_utf8(bytes).ok()?.into(),
        };
        Some(text).filter(|text| !text.is_empty())
    }

    fn fill(
        &self,
        template: &Template,
        escape: impl Fn(&Field, &str) -> String,
    ) -> Result<String, Unfilled> {
        let filled = template.0.iter().map(|part| match part {
            TemplatePart::Text(text) => Ok(text.clone()),
            TemplatePart::Hole { fields, is_optional } => fields
                .iter()
                .find_map(|field| Some(escape(field, &self.get(field)?)))
                .ok_or(if *is_optional { Unfilled::Optional } else { Unfilled::Required }),
        });
        filled.collect()
    }
}

/// `None` if a value that is required is missing, and `Some(None)` if an optional one is.
pub(super) fn unless_required<T>(filled: Result<T, Unfilled>) -> Option<Option<T>> {
    (filled.as_ref().err() != Some(&Unfilled::Required)).then(|| filled.ok())
}

/// The first value at `path`, decoded.
pub(super) fn first<'t>(text: &'t [u8], path: &[Step]) -> Option<Cow<'t, [u8]>> {
    let mut first = None;
    json::find(text, path, &mut |value| _ = first.get_or_insert(value));
    first
}
