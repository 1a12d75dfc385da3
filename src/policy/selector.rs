//! The one small language that names a part of a request or of an answer.

use http::HeaderName;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    /// `credential`: a hash of everything that `identity` names.
    Credential,
    /// `method`
    Method,
    /// `path`
    Path,
    /// `path.team`: what `{team}` took in the route's pattern.
    PathPart(String),
    /// `query`: the whole query string.
    WholeQuery,
    /// `query.X`
    Query(String),
    /// `header.X`
    Header(HeaderName),
    /// `body`: the whole body.
    Body,
    /// `form.X`
    Form(String),
    /// `json.a.b`
    Json(Vec<Step>),
    /// `xml.Root.Child`, in answers only.
    Xml(Vec<Step>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// A key of an object, or an index of an array when it is a number.
    Key(String),
    /// `*`: every item.
    Each,
}
