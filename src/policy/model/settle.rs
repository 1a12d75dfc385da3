//! How a write whose reply was lost is looked for at its provider.

use std::{sync::Arc, time::Duration};

use http::StatusCode;

use super::selector::{Selector, Step};

pub type JsonPath = Vec<Step>;

#[derive(Clone, Debug)]
pub struct SettlePolicy {
    pub within: Duration,
    /// The longest that a caller is kept waiting for it.
    pub wait: Duration,
    /// Whether requests may be given the lookup's marker.
    pub marks: bool,
    pub lookup: Arc<Lookup>,
}

#[derive(Clone, Debug)]
pub struct Lookup {
    /// Empty, it is for every write of its route.
    pub only_for: Vec<String>,
    /// The first that can be filled in is used.
    pub lists: Vec<TargetTemplate>,
    pub items: JsonPath,
    pub content: Option<ContentMatch>,
    pub marker: Option<Marker>,
    /// Where the whole record is, if the list has only part of it.
    pub fetch: Option<TargetTemplate>,
    pub status: StatusCode,
    /// Unset, the record is the answer.
    pub answer: Option<JsonTemplate>,
}

#[derive(Clone, Debug)]
pub struct ContentMatch {
    pub id: JsonPath,
    pub created: JsonPath,
    pub conditions: Vec<Condition>,
}

/// Holds if one of the record's `fields` equals one of the `values`.
#[derive(Clone, Debug)]
pub struct Condition {
    pub fields: Vec<JsonPath>,
    pub values: Vec<Template>,
}

#[derive(Clone, Debug)]
pub struct Marker {
    /// The first that suits the request's body is used.
    pub places: Vec<MarkerPlace>,
    pub value: JsonTemplate,
    /// The value is added to the end of the text that is there.
    pub appends: bool,
    /// The most keys that the object may have with it, or characters that the text may.
    pub limit: usize,
    pub found_in: JsonPath,
}

#[derive(Clone, Debug)]
pub enum MarkerPlace {
    Json(Vec<String>),
    Form(String),
}

/// Text with `{fields}` in it.
#[derive(Clone, Debug)]
pub struct Template(pub Vec<TemplatePart>);

#[derive(Clone, Debug)]
pub enum TemplatePart {
    Text(String),
    /// The first of the fields that has a value.
    Hole {
        fields: Vec<Field>,
        is_optional: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    Request(Selector),
    Record(JsonPath),
    Marker,
    /// A little before the send, in RFC 3339.
    Since,
    SinceUnix,
}

#[derive(Clone, Debug)]
pub struct TargetTemplate {
    pub path: Template,
    pub parameters: Vec<Template>,
}

#[derive(Clone, Debug)]
pub enum JsonTemplate {
    Fixed(serde_json::Value),
    Text(Template),
    List(Vec<Self>),
    Object(Vec<(String, Self)>),
}

impl ContentMatch {
    pub const MAX_CONDITIONS: usize = 7;
}

impl Template {
    pub fn of(field: Field) -> Self {
        Self(vec![TemplatePart::Hole { fields: vec![field], is_optional: false }])
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.0.iter().flat_map(|part| match part {
            TemplatePart::Text(_) => &[][..],
            TemplatePart::Hole { fields, .. } => fields,
        })
    }
}

impl JsonTemplate {
    pub fn has_field(&self, wanted: &impl Fn(&Field) -> bool) -> bool {
        match self {
            Self::Fixed(_) => false,
            Self::Text(template) => template.fields().any(wanted),
            Self::List(items) => items.iter().any(|item| item.has_field(wanted)),
            Self::Object(members) => members.iter().any(|(_, value)| value.has_field(wanted)),
        }
    }
}
