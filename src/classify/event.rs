//! One event of a stream, and what it means there.

use std::{borrow::Cow, sync::LazyLock};

use memchr::{
    memchr2_iter,
    memmem::{self, Finder},
};

use super::{json, without_mark};
use crate::policy::{Step, StreamRules};

static ERROR_KEY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(b"\"error\""));
static TYPE_KEY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(b"\"type\""));

pub(super) struct Event<'a> {
    pub name: Option<&'a [u8]>,
    pub data: Cow<'a, [u8]>,
}

impl<'a> Event<'a> {
    pub fn of_data(data: &'a [u8]) -> Self {
        Self { name: None, data: data.into() }
    }

    /// Reads a server-sent event. `None` if there is neither a name nor data, as in a lone `retry:` line.
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let text = without_mark(text).trim_ascii_start();
        // A server that fails part-way may write its usual JSON error with no framing.
        if text.starts_with(b"{") {
            return Some(Self::of_data(text));
        }
        let (mut name, mut data) = (None, None::<Cow<[u8]>>);
        let mut start = 0;
        for end in memchr2_iter(b'\r', b'\n', text).chain([text.len()]) {
            let line = &text[start..end];
            start = end + 1;
            if let Some(value) = field(line, b"data") {
                match &mut data {
                    Some(data) => data.to_mut().extend(b"\n".iter().chain(value)),
                    None => data = Some(value.into()),
                }
            } else if let Some(value) = field(line, b"event") {
                name = Some(value.trim_ascii_end());
            } else if let Some(value) = field(line, b"error") {
                // No standard has this field, but some servers write it in place of `data`.
                (name, data) = (Some(&b"error"[..]), data.or(Some(value.into())));
            }
        }
        (name.is_some() || data.is_some()).then(|| Self { name, data: data.unwrap_or_default() })
    }

    pub fn is_error(&self, stream: &StreamRules) -> bool {
        self.is_named(&stream.error_events) || self.has_error_key()
    }

    pub fn has_error_key(&self) -> bool {
        let is_set = |error: Cow<[u8]>| !matches!(&*error, b"" | b"false" | b"{}" | b"[]");
        ERROR_KEY.find(&self.data).is_some()
            && json::member(&self.data, "error").is_some_and(is_set)
    }

    pub fn has_any(&self, fields: &[Vec<Step>]) -> bool {
        let mut found = false;
        for path in fields {
            json::find(&self.data, path, &mut |_| found = true);
        }
        found
    }

    /// Whether the data is whole JSON or one of `words`, so that its end cannot be missing.
    pub fn is_whole(&self, words: &[String]) -> bool {
        json::is_whole(&self.data) || words.iter().any(|word| *word.as_bytes() == *self.data)
    }

    /// The name is the `event` field, else the `type` in the data, else the data itself.
    pub fn is_named(&self, names: &[String]) -> bool {
        let data = self.data.trim_ascii();
        names.iter().map(String::as_bytes).any(|wanted| match self.name {
            Some(name) if name != b"message" || wanted == b"message" => name == wanted,
            _ if data.starts_with(b"{") => {
                TYPE_KEY.find(data).is_some()
                    && memmem::find(data, wanted).is_some()
                    && json::member(data, "type").is_some_and(|name| *name == *wanted)
            }
            _ => data == wanted,
        })
    }
}

fn field<'l>(line: &'l [u8], name: &[u8]) -> Option<&'l [u8]> {
    match line.strip_prefix(name)? {
        [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
        _ => None,
    }
}
