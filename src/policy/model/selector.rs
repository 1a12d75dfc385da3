//! Selectors, such as `header.x-tenant`, which name a part of a request or of a response.

use std::{fmt, str::FromStr};

use http::HeaderName;

use crate::policy::problem::suggest;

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

const KINDS: [&str; 9] =
    ["credential", "method", "path", "query", "header", "body", "form", "json", "xml"];

impl FromStr for Selector {
    /// The reason. It does not quote the text, which may have come from a secret variable.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(", ") || text.contains(char::is_control) {
            return Err("write several selectors as a list: [header.a, json.b]".into());
        }
        let (kind, name) = text.split_once('.').map_or((text, None), |(k, name)| (k, Some(name)));
        Ok(match (kind.to_ascii_lowercase().as_str(), name) {
            (_, Some("")) => return Err("a name must follow the dot".into()),
            ("credential", None) => Self::Credential,
            ("method", None) => Self::Method,
            ("path", None) => Self::Path,
            ("query", None) => Self::WholeQuery,
            ("body", None) => Self::Body,
            ("path", Some(name)) => Self::PathPart(name.into()),
            ("query", Some(name)) => Self::Query(name.into()),
            ("form", Some(name)) => Self::Form(name.into()),
            ("header", Some(name)) => {
                Self::Header(name.parse().map_err(|_| "that is not the name of a header")?)
            }
            ("json", Some(path)) => Self::Json(steps(path)?),
            ("xml", Some(path)) => Self::Xml(steps(path)?),
            ("body", Some(_)) => return Err("a body's field is json.NAME or form.NAME".into()),
            (kind @ ("credential" | "method"), _) => return Err(format!("{kind} has no parts")),
            (kind @ ("header" | "form" | "json" | "xml"), None) => {
                return Err(format!("name the field, as in {kind}.NAME"));
            }
            (kind, _) => {
                let advice = suggest(kind, KINDS);
                return Err(format!("begin with its kind, as in json.error.code; {advice}"));
            }
        })
    }
}

/// Dots separate the keys, and `a[0]` is `a.0`. A backslash escapes the next character.
fn steps(path: &str) -> Result<Vec<Step>, String> {
    const MAX_STEPS: usize = 32;
    let (mut steps, mut key, mut escaped) = (Vec::new(), String::new(), false);
    let mut chars = path.strip_prefix('[').unwrap_or(path).chars();
    loop {
        let next = chars.next();
        match next {
            Some('\\') => {
                key.push(chars.next().ok_or("a character must follow the backslash")?);
                escaped = true;
            }
            Some(']') => {}
            None | Some('.' | '[') if key.is_empty() => return Err("a key is empty".into()),
            None | Some('.' | '[') => {
                let key = std::mem::take(&mut key);
                steps.push(if key == "*" && !escaped { Step::Each } else { Step::Key(key) });
                escaped = false;
            }
            Some(c) => key.push(c),
        }
        if steps.len() > MAX_STEPS {
            return Err(format!("it goes deeper than {MAX_STEPS} keys"));
        }
        if next.is_none() {
            return Ok(steps);
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, steps) = match self {
            Self::Credential => return f.write_str("credential"),
            Self::Method => return f.write_str("method"),
            Self::Path => return f.write_str("path"),
            Self::WholeQuery => return f.write_str("query"),
            Self::Body => return f.write_str("body"),
            Self::PathPart(name) => return write!(f, "path.{name}"),
            Self::Query(name) => return write!(f, "query.{name}"),
            Self::Header(name) => return write!(f, "header.{name}"),
            Self::Form(name) => return write!(f, "form.{name}"),
            Self::Json(steps) => ("json", steps),
            Self::Xml(steps) => ("xml", steps),
        };
        f.write_str(kind)?;
        steps.iter().try_for_each(|step| match step {
            Step::Each => f.write_str(".*"),
            Step::Key(key) => {
                f.write_str(".")?;
                key.chars().try_for_each(|c| {
                    write!(f, "{}{c}", if r".[]*\".contains(c) { r"\" } else { "" })
                })
            }
        })
    }
}
