//! Puts a marker in a request's body, and leaves every other value as it was written.

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use indexmap::IndexMap;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{RequestView, TemplateValues, is_type};
use crate::policy::{Marker, MarkerPlace, Selector};

/// `None` if the body has no room for the marker: the provider might then refuse the request.
pub fn marked(request: &RequestView, marker: &Marker, text: &str) -> Option<Vec<u8>> {
    let body = request.body.filter(|_| !request.headers.contains_key(CONTENT_ENCODING))?;
    let value = TemplateValues { marker: Some(text), ..TemplateValues::of(request) };
    let value = value.json(&marker.value);
    let is_form = request.headers.get(CONTENT_TYPE).is_some_and(|kind| {
        is_type(kind.as_bytes(), "application/x-www-form-urlencoded") && !body.starts_with(b"{")
    });
    marker.places.iter().find_map(|place| match place {
        MarkerPlace::Json(path) => {
            let marked = in_object(str::from_utf8(body).ok()?, path, &value, marker)?;
            Some(marked.get().into())
        }
        MarkerPlace::Form(name) => {
            (is_form && request.get(&Selector::Form(name.clone())).is_none()).then_some(())?;
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let pair = serde_urlencoded::to_string([(name, value)]).ok()?;
            Some([body, b"&", pair.as_bytes()].concat())
        }
    })
}

fn in_object(
    object: &str,
    path: &[String],
    value: &Value,
    marker: &Marker,
) -> Option<Box<RawValue>> {
    let mut members: IndexMap<String, Box<RawValue>> = serde_json::from_str(object).ok()?;
    let (name, rest) = path.split_first()?;
    // Some providers read keys in any letter case, and would drop one of two that differ only so.
    let name = members.keys().find(|key| key.eq_ignore_ascii_case(name)).unwrap_or(name).clone();
    let old = members.get(&name).map(|old| old.get()).filter(|old| *old != "null");
    let new = if !rest.is_empty() {
        in_object(old.unwrap_or("{}"), rest, value, marker)?
    } else if marker.appends {
        let text = serde_json::from_str::<String>(old.unwrap_or("\"\"")).ok()? + value.as_str()?;
        (text.chars().count() <= marker.limit).then(|| to_raw_value(&text))?.ok()?
    } else {
        (old.is_none() && members.len() < marker.limit).then(|| to_raw_value(value))?.ok()?
    };
    members.insert(name, new);
    to_raw_value(&members).ok()
}
